"""NumPy's sums of products: `einsum`, `dot`, `kron` and so on. Most are einsum under another name."""

import math
from collections.abc import Callable, Sequence
from string import ascii_letters as LETTERS
from typing import Any

import numpy as np

from ..autograd import array_ops
from ..autograd.base.types import Operand
from ..autograd.numpy_api.dispatch import Unsupported, add_handlers, axes, handles
from ..autograd.op import Op
from .common import operand, operand_as, reshaped, traced_as

WORTH_PLANNING = 20_000  # multiplications; past this, einsum's search for a BLAS route pays for itself


def _terms(subscripts: str) -> tuple[list[str], str]:
    inputs, output = subscripts.split("->")
    return inputs.split(","), output


def _lengths(terms: list[str], factors: Sequence[Operand]) -> dict[str, int]:
    """Each letter's length. An axis of length 1 is broadcast."""
    pairs = [pair for term, x in zip(terms, factors) for pair in zip(term, x.shape)]
    return dict(pairs) | {letter: n for letter, n in pairs if n != 1}


def _einsum(*factors: Operand, subscripts: str) -> Operand:
    work = math.prod(_lengths(_terms(subscripts)[0], factors).values())
    return np.einsum(subscripts, *factors, optimize=len(factors) > 1 and work > WORTH_PLANNING)


def _einsum_by_matmul(*factors: Operand, subscripts: str) -> Operand:
    terms, output = _terms(subscripts)
    length = _lengths(terms, factors)
    term, largest = max(zip(terms, factors), key=lambda pair: pair[1].size)
    if type(largest) is np.ndarray:  # Grouping axes in their order in memory saves a copy.
        in_memory = sorted(term, key=lambda letter: -largest.strides[term.index(letter)])
        length = dict.fromkeys(in_memory, 0) | length

    def grouped(x: Operand, term: str, *groups: str) -> Operand:
        """`x` with one axis for each group of letters, and its other letters summed."""
        while twice := next((letter for letter in term if term.count(letter) > 1), ""):
            first, last = term.index(twice), term.rindex(twice)
            x = np.diagonal(x, 0, first, last)
            term = term[:first] + term[first + 1 : last] + term[last + 1 :] + twice
        kept = "".join(groups)
        x = np.broadcast_to(x, [length[letter] for letter in term])
        x = x.transpose([term.index(c) for c in kept] + [i for i, c in enumerate(term) if c not in kept])
        x = x.sum(tuple(range(len(kept), x.ndim))) if len(kept) < x.ndim else x
        return x.reshape([math.prod(length[letter] for letter in group) for group in groups])

    a, left = factors[0], terms[0]
    for i, (b, right) in enumerate(zip(factors[1:], terms[1:])):
        later = output + "".join(terms[i + 2 :])
        batch = "".join(c for c in length if c in left and c in right and c in later)
        inner = "".join(c for c in length if c in left and c in right and c not in later)
        rows = "".join(c for c in length if c in left and c not in right and c in later)
        columns = "".join(c for c in length if c not in left and c in right and c in later)
        a = grouped(a, left, batch, rows, inner) @ grouped(b, right, batch, inner, columns)
        left = batch + rows + columns
        a = a.reshape([length[letter] for letter in left])
    return grouped(a, left, *output)


def _factor_grad(
    i: int, g: Operand, factors: Sequence[Operand], subscripts: str, op: Op | None = None
) -> Operand:
    """Factor `i`'s gradient is the same sum, with `g` in its place."""
    terms, output = _terms(subscripts)
    wanted, shape = terms[i], factors[i].shape
    terms[i], factors = output, [*factors[:i], g, *factors[i + 1 :]]
    length, unused = _lengths(terms, factors), (c for c in LETTERS if c not in subscripts)
    result = ""
    for letter, n in zip(wanted, shape):
        if letter in result:  # Only the diagonal was read.
            result += next(unused)
            terms.append(letter + result[-1])
            factors.append(np.eye(n, dtype=g.dtype))
            continue
        if letter not in length or (length[letter] == 1 and n != 1):  # It was summed on its own.
            terms.append(letter)
            factors.append(np.ones(n, g.dtype))
        result += letter
    return (op or einsum)(*factors, subscripts=f"{','.join(terms)}->{result}")


_forward = traced_as(_einsum, _einsum_by_matmul)
einsum: Op = Op(
    "einsum",
    _forward,
    lambda g, y, *factors, subscripts: [_factor_grad(i, g, factors, subscripts) for i in range(len(factors))],
    kind="product",
    variadic=True,
)
dot, inner, outer, tensordot = (
    Op(
        name,
        _forward,
        lambda g, y, a, b, subscripts: _factor_grad(0, g, (a, b), subscripts),
        lambda g, y, a, b, subscripts: _factor_grad(1, g, (a, b), subscripts),
        kind="product",
    )
    for name in ("dot", "inner", "outer", "tensordot")
)
# Convolution's product, with each letter in at least two of the three terms. It compiles as it stands.
contract: Op = Op(
    "contract",
    _einsum_by_matmul,
    lambda g, y, a, b, subscripts: _factor_grad(0, g, (a, b), subscripts, contract),
    lambda g, y, a, b, subscripts: _factor_grad(1, g, (a, b), subscripts, contract),
    kind="product",
)


@handles("einsum")
def _einsum_handler(subscripts: str, *operands: Operand, optimize: object = False) -> Operand:
    """Give `...` letters of its own, and write the output that NumPy would infer."""
    if not isinstance(subscripts, str):
        raise Unsupported("subscripts", "Write them as text, such as 'ij,jk->ik'.")
    factors = [operand(x) for x in operands]
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(factors):
        raise ValueError(f"np.einsum got {len(factors)} operand(s) for the subscripts {subscripts!r}.")
    hidden = [x.ndim - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, factors)]
    spare = "".join(c for c in LETTERS if c not in subscripts)[: max(hidden)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    elif spare and "..." not in output:
        raise ValueError(f"np.einsum needs '...' in the output of {subscripts!r} too.")
    terms = [term.replace("...", spare[len(spare) - n :]) for term, n in zip(terms, hidden)]
    return einsum(*factors, subscripts=f"{','.join(terms)}->{output.replace('...', spare)}")


def _contract(
    op: Op, a: Operand, b: Operand, a_axes: int | Sequence[int], b_axes: int | Sequence[int]
) -> Operand:
    """Sum the products over pairs of axes, and keep the other axes of `a`, then those of `b`."""
    a_axes, b_axes = axes(a_axes, a.ndim), axes(b_axes, b.ndim)
    if [a.shape[i] for i in a_axes] != [b.shape[i] for i in b_axes]:
        raise ValueError(
            f"np.{op.name} sums over axes {a_axes} of shape {a.shape} and {b_axes} of shape {b.shape}, "
            "so their lengths must match."
        )
    left = LETTERS[: a.ndim]
    right = "".join(
        left[a_axes[b_axes.index(i)]] if i in b_axes else LETTERS[a.ndim + i] for i in range(b.ndim)
    )
    output = "".join(letter for letter in left + right if (letter in left) != (letter in right))
    return op(a, b, subscripts=f"{left},{right}->{output}")


@handles("dot")
def _dot(a: Operand, b: Operand, out: None = None) -> Operand:
    a, b = operand_as(a, out=out), operand(b)
    if not (a.ndim and b.ndim):
        return a * b
    return a @ b if b.ndim <= 2 else _contract(dot, a, b, -1, -2)


@handles("inner")
def _inner(a: Operand, b: Operand) -> Operand:
    a, b = operand(a), operand(b)
    return _contract(inner, a, b, -1, -1) if a.ndim and b.ndim else a * b


@handles("tensordot")
def _tensordot(a: Operand, b: Operand, axes: Any = 2) -> Operand:
    pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    return _contract(tensordot, operand(a), operand(b), *pairs)


def _vector(x: Operand) -> Operand:
    x = operand(x)
    return reshaped(x, (x.size,))


def _vdot(a: Operand, b: Operand) -> Operand:
    a, b = operand(a), operand(b)
    return (a * b).sum() if a.shape == b.shape else _vector(a) @ _vector(b)


def _ufunc_outer(ufunc: np.ufunc) -> Callable[..., Operand]:
    def handler(a: Operand, b: Operand) -> Operand:
        a, b = operand(a), operand(b)
        return ufunc(reshaped(a, a.shape + (1,) * b.ndim), b)

    return handler


add_handlers(
    {
        "matmul": array_ops.matmul,
        "vdot": _vdot,
        "outer": lambda a, b: _contract(outer, _vector(a), _vector(b), (), ()),
    }
)
add_handlers({f"{ufunc.__name__}.outer": _ufunc_outer(ufunc) for ufunc in (np.add, np.subtract, np.multiply)})


@handles("kron")
def _kron(a: Operand, b: Operand) -> Operand:
    a, b = operand(a), operand(b)
    pairs = list(zip((1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape))
    a = a.reshape([k for n, _ in pairs for k in (n, 1)])
    b = b.reshape([k for _, m in pairs for k in (1, m)])
    return (a * b).reshape([n * m for n, m in pairs])


@handles("cross")
def _cross(
    a: Operand, b: Operand, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Operand:
    if axis is not None:
        axisa = axisb = axisc = axis
    if (axisa, axisb, axisc) != (-1, -1, -1):
        last = _cross(np.moveaxis(operand(a), axisa, -1), np.moveaxis(operand(b), axisb, -1))
        return np.moveaxis(last, -1, axisc)
    a, b = operand(a), operand(b)
    if a.shape[-1:] != (3,) or b.shape[-1:] != (3,):
        raise ValueError(f"np.cross needs vectors of length 3, but got shapes {a.shape} and {b.shape}.")
    return a[..., [1, 2, 0]] * b[..., [2, 0, 1]] - a[..., [2, 0, 1]] * b[..., [1, 2, 0]]


@handles("cov")
def _cov(
    m: Operand, y: Operand = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> Operand:
    tables = [operand(table) for table in (m, y) if table is not None]
    rows = np.vstack([table if rowvar else table.T for table in tables])
    centred = rows - rows.mean(1, keepdims=True)
    if ddof is None:
        ddof = 0 if bias else 1
    return np.squeeze(centred @ centred.T / max(rows.shape[1] - ddof, 0))
