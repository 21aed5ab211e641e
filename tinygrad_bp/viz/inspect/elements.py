"""For `explain`: the chain rule for one element of an array, number by number, as in a textbook."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...autograd import Value, array_ops
from ...autograd.backward import like_input
from ...autograd.base.types import Operand, Shape
from ...autograd.internals.nan_safe import contributions
from ..common import text
from ..common.graph_info import GraphInfo
from ..common.nodes import Edge, op_of

MAX_TERMS = 64  # With more, whole arrays say it better.
MAX_SIZE = 256  # elements in an array on the way

Element = tuple[Value, int]  # a node, and a position in its flattened array


class ElementTerm(NamedTuple):
    """What one element of a node sends back to one element of an input."""

    sender: Element
    argnum: int
    slope: float


class ElementPaths:
    """The elements through which one number reaches the root, with the terms of each one's gradient."""

    def __init__(self, info: GraphInfo, start: Element) -> None:
        self.info = info
        self.terms: dict[Element, list[ElementTerm]] = defaultdict(list)
        self.paths: dict[Element, int] = {start: 1}

    def follow(self, users: dict[Value, list[Edge]]) -> int:
        """Go up through the nodes, given oldest first. Returns the paths found, or 0 for too many terms."""
        for node, uses in users.items():
            reached = sorted(i for owner, i in self.paths if owner is node)
            if not reached:
                continue
            for user, argnum in uses:
                if user.size > MAX_SIZE or len(users) > MAX_TERMS:
                    return 0
                for j, (slopes, is_read) in enumerate(_slopes(user, argnum)):
                    for i in (i for i in reached if is_read.flat[i]):
                        self.terms[node, i].append(ElementTerm((user, j), argnum, slopes.flat[i]))
                        self.paths[user, j] = self.paths.get((user, j), 0) + self.paths[node, i]
                if sum(map(len, self.terms.values())) > MAX_TERMS:
                    return 0
        self._drop_dead_ends()
        return sum(count for (node, _), count in self.paths.items() if node is self.info.root)

    def _drop_dead_ends(self) -> None:
        for element in self.newest_first():
            self.terms[element] = [term for term in self.terms[element] if self._arrives(term.sender)]
            if not self.terms[element]:
                del self.terms[element]

    def _arrives(self, element: Element) -> bool:
        return element[0] is self.info.root or element in self.terms

    def newest_first(self) -> list[Element]:
        return sorted(self.terms, key=lambda element: (-element[0].serial, element[1]))

    def gradient(self, element: Element) -> float:
        return np.asarray(self.info.gradients[element[0]]).flat[element[1]]

    def name(self, element: Element) -> str:
        node, i = element
        return _at(text.shortened(self.info.name(node)), node.shape, i)

    def through(self, term: ElementTerm, i: int) -> str:
        """The element that sends a term to position `i` of its input, and the slope as a formula."""
        info, (user, j) = self.info, term.sender
        name, operands = self.name(term.sender), info.operands(user)
        shapes = [np.shape(x) for x in user.saved[1:]]
        slope = None
        if _is_built_in_elementwise(user):
            positions = [_positions(shape, user.shape).flat[j] for shape in shapes]
            operands = list(map(_at, operands, shapes, positions))
            source = f"{name} = {text.formula(user, operands)}"
            slope = text.slope(user, term.argnum, name, operands)
        else:
            source = f"{name} {'=' if user.size == 1 else 'of'} {info.formula(user)}"
            if user.op in (array_ops.linear, array_ops.matmul) and term.argnum < 2:
                other = 1 - term.argnum
                slope = _at(operands[other], shapes[other], _other_factor(user, term.argnum, j, i))
            elif user.size == 1:
                slope = text.slope(user, term.argnum, info.name(user), operands)
                if slope and any(operand in slope for operand in operands):  # It is an array.
                    slope = _at(f"({slope})", shapes[term.argnum], i)
        return f"{source}, slope {slope}" if slope else source


def _is_built_in_elementwise(node: Value) -> bool:
    """A user's op has that kind by default, whatever it does."""
    return op_of(node).kind == "elementwise" and op_of(node).built_in


def _at(name: str, shape: Shape, i: int) -> str:
    """An element's name. An array of one number goes by its own."""
    return f"{name}{[*map(int, np.unravel_index(i, shape))]}" if np.prod(shape) > 1 else name


def _positions(shape: Shape, broadcast: Shape | None = None) -> np.ndarray:
    return np.broadcast_to(np.arange(np.prod(shape, dtype=int)).reshape(shape), broadcast or shape)


def _one_hot(node: Value, j: int) -> Operand:
    """A gradient for one element of a node alone."""
    return np.asarray(_positions(node.shape) == j, node.dtype)[()]


def _slopes(user: Value, argnum: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each element of a node: its slopes by one input, and which of those it was computed from."""
    shape = np.shape(user.saved[argnum + 1])
    for j in range(user.size):
        g = _one_hot(user, j)
        slopes = np.asarray(contributions(user, g)[argnum])
        is_read = slopes != 0
        # A slope of zero, as of a ReLU that is off, is still a step of the working.
        if _is_built_in_elementwise(user):
            is_read = _positions(shape) == _positions(shape, user.shape).flat[j]
        elif user.op in (array_ops.linear, array_ops.matmul):
            is_read = _vjp(user, argnum, g, [np.ones(np.shape(x)) for x in user.saved[1:]]) != 0
        yield slopes, np.asarray(is_read)


def _vjp(user: Value, argnum: int, g: Operand, operands: list[Operand]) -> np.ndarray:
    grad = op_of(user).rules[argnum](g, user.saved[0], *operands)
    return np.asarray(like_input(np.asarray(grad), np.asarray(operands[argnum])))


def _other_factor(user: Value, argnum: int, j: int, i: int) -> int:
    """In element `j` of a matrix product, the position of what multiplies element `i` of one factor."""
    numbered = [_positions(np.shape(x)).astype(float) for x in user.saved[1:]]
    return round(_vjp(user, argnum, _one_hot(user, j), numbered).flat[i])
