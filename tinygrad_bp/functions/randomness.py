"""Random numbers as a pure function of a counter, so that eager and compiled code draw the same ones."""

import numpy as np

from ..autograd.base.types import Operand
from ..autograd.op import Op

ONE = 0x3FF0000000000000  # the bits of 1.0


def scrambled(bits: Operand) -> Operand:
    """From any 64-bit integer, the bits of a float in [1, 2). The steps are those of SplitMix64."""

    def folded(z: Operand, shift: int) -> Operand:
        return z ^ ((z >> shift) & (2 ** (64 - shift) - 1))

    z = bits * (0x9E3779B97F4A7C15 - 2**64)
    z = folded(z, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    z = folded(z, 27) * (0x94D049BB133111EB - 2**64)
    return ((folded(z, 31) >> 12) & (2**52 - 1)) | ONE


@np.errstate(over="ignore")
def _uniform(counter: Operand) -> Operand:
    return scrambled(np.asarray(counter, np.float64).view(np.int64)).view(np.float64) - 1


uniform = Op("uniform", _uniform, None)
