"""The colours that show the size of a gradient."""

import math

import numpy as np

from ...autograd import Value
from ...autograd.base.types import Operand
from ..common import text
from ..common.graph_info import GraphInfo
from ..common.nodes import op_of
from .render import GREY, INK, RED

# One hue from light to dark, so that the order survives colour blindness and grey printing.
SHADES = ("#e8f1fa", "#c3dbf1", "#8dbce4", "#3f7fbf", "#174a85")
INKS = (INK, INK, INK, "white", "white")  # for text on each
NO_SHADE, ALARM = "#eef0f2", "#fde3d3"
ROUND_OFF = 100  # machine epsilons


class ShadeScale:
    """Shades that span the gradients of these nodes, but for those that are mere round-off."""

    def __init__(self, info: GraphInfo, gradients: dict[Value, Operand], nodes: list[Value]) -> None:
        round_off = _round_off(info, gradients)
        sizes = [text.magnitude(gradients[x]) for x in nodes if x in gradients and x not in round_off]
        decades = [math.floor(math.log10(size)) for size in sizes if 0 < size < math.inf] or [0]
        needed = max(decades) - min(decades) + 1
        self._decades_per_shade = math.ceil(needed / len(SHADES))
        spare = len(SHADES) * self._decades_per_shade - needed
        self._lowest = min(decades) - spare // 2

    def start(self, level: int) -> float:
        """The size from which a shade is used."""
        return float(f"1e{self._lowest + level * self._decades_per_shade}")

    def colours(self, gradient: Operand) -> tuple[str, str]:
        """The fill and the ink. What lies below the scale looks like zero."""
        size = text.magnitude(gradient)
        if not 0 < size < math.inf:
            return (ALARM, RED) if size else (NO_SHADE, GREY)
        level = (math.floor(math.log10(size)) - self._lowest) // self._decades_per_shade
        if level < 0:
            return NO_SHADE, GREY
        level = min(level, len(SHADES) - 1)
        return SHADES[level], INKS[level]


def _round_off(info: GraphInfo, gradients: dict[Value, Operand]) -> set[Value]:
    """The nodes whose gradient is lost in the last digits of those that it came from."""
    sizes = {node: text.magnitude(gradient) for node, gradient in gradients.items()}
    found: set[Value] = set()
    for node in reversed(info.nodes):
        users = [user for user, _ in info.uses.get(node, ()) if user in sizes]
        if node in sizes and users:
            noise = ROUND_OFF * np.finfo(node.dtype).eps * max(sizes[user] for user in users)
            is_passed_on = all(user in found and op_of(user).kind == "move" for user in users)
            if sizes[node] < noise < math.inf or is_passed_on:
                found.add(node)
    return found
