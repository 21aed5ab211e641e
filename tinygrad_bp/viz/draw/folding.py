"""Folds: groups of nodes that `draw` shows as one box, so that a large graph fits.

A fold is a call of a Module, a time step, all the iterations of a loop but the first, or a formula.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import product

import numpy as np

from ...autograd import Value
from ...autograd.internals.traversal import parents
from ..common import text
from ..common.graph_info import GraphInfo
from ..common.nodes import has_inputs, is_trainable_leaf, module_calls, op_of
from .parts import Part, call_at, whole

LONGEST_FORMULA = 80  # characters


@dataclass(eq=False)
class Fold:
    """Nodes that are drawn as one box, oldest first. The last stands for them all."""

    title: str
    level: int  # how many module calls it lies in
    members: list[Value]
    parts: list[Part] = field(default_factory=list)  # what it opens into
    weights: set[Value] = field(default_factory=set)  # those that it uses, which get no arrows
    note: str = ""
    formula: str = ""


class Folder:
    """The ways to fold one graph."""

    def __init__(self, info: GraphInfo) -> None:
        self.info, self.whole = info, whole(info)

    @cached_property
    def _deepest(self) -> int:
        return max(len(module_calls(node.scope)) for node in self.info.nodes)

    def to_depth(self, depth: int | None) -> list[Fold]:
        """Fold the calls that lie `depth` calls deep."""
        return [] if depth is None else self._fold(lambda part: bool(part.call) and part.level == depth)

    def for_a_slide(self, max_nodes: int) -> Iterator[list[Fold]]:
        """Ways to fold, from none to the one that hides whole models."""
        yield []
        for depth, loops in product(range(self._deepest, -1, -1), (False, True)):
            folds = self._fold(partial(_is_box_on_a_slide, depth), loops)
            folded = {node for fold in folds for node in fold.members}
            ops = [node for node in self.whole.nodes if node not in folded]
            yield folds + self._formulas(ops) if len(ops) <= max_nodes else folds

    def for_the_page(self) -> Iterator[list[Fold]]:
        """Ways to fold, from just the built-in layers to whole models."""
        for depth in range(self._deepest, -1, -1):
            yield self._fold(partial(_is_box_on_the_page, depth, False))
            yield self._fold(partial(_is_box_on_the_page, depth, True))
            yield self._fold(partial(_is_box_on_the_page, depth, False), loops=True)

    def inside(self, fold: Fold) -> list[Fold]:
        """What stays folded when a fold is opened: its own calls and time steps."""
        kinds = ("call", "time step")
        return list(self._folds(fold.parts, lambda part: part.kind in kinds and len(part.nodes) > 1, False))

    def _fold(self, is_one_box: Callable[[Part], bool], loops: bool = False) -> list[Fold]:
        return list(self._folds([self.whole], is_one_box, loops))

    def _folds(
        self, parts: list[Part], is_one_box: Callable[[Part], bool], loops: bool, time: str = ""
    ) -> Iterator[Fold]:
        for part in parts:
            if is_one_box(part):
                title = self.info.title(part.call[0]) if part.call else f"time step {part.time}"
                fold = self._fold_of(title, part.level, part.parts)
                lengths = {len(inner.parts) for inner in part.parts if inner.kind == "recurrence"}
                fold.note = text.count(lengths.pop(), "time step") if len(lengths) == 1 else time
                yield fold
            elif loops and _is_foldable_loop(part):
                yield from self._folds(part.parts[:1], is_one_box, loops, time)
                yield self._later_iterations(part)
            elif any(node.scope for node in part.nodes) or (_is_of_arrays(part) and (loops or not part.time)):
                now = f"time step {part.time}" if part.kind == "time step" else time
                yield from self._folds(part.parts, is_one_box, loops, now)

    def _fold_of(self, title: str, level: int, parts: list[Part]) -> Fold:
        """A fold of these parts, with the leaves that they make and the weights that they use first."""
        ops = [node for part in parts for node in part.nodes]
        state, own = set(), set()
        for node in ops:
            for x in parents(node):
                if self.info.is_module_state(x):
                    state.add(x)
                elif not x.inputs and (call := call_at(x, level)) and call is call_at(node, level):
                    own.add(x)
        own |= {x for x in state if ops[0].serial <= self.info.anchor(x).serial <= ops[-1].serial}
        return Fold(title, level, sorted([*own, *ops], key=lambda node: node.serial), parts, state)

    def _later_iterations(self, loop: Part) -> Fold:
        later = loop.parts[1:]
        statements = [statement for iteration in later for statement in iteration.grouped]
        modules = [type(statement.call[0]).__name__ for statement in statements if statement.call]
        if loop.kind == "recurrence":
            title = text.count(len(later), "more time step")
        elif len(modules) == len(statements):
            title = f"{len(later):,} more × {', '.join(dict.fromkeys(modules))}"
        else:
            title = text.count(len(later), "more step")
        fold = self._fold_of(title, loop.level, later)
        # The user's own list of weights goes with the layers that use it.
        inside = set(fold.members)
        leaves = {x for node in inside for x in parents(node) if x.op is None} - inside
        own = [x for x in leaves if all(user in inside for user, _ in self.info.uses[x])]
        fold.members = sorted([*own, *inside], key=lambda node: node.serial)
        first = {x for node in loop.parts[0].nodes for x in parents(node) if is_trainable_leaf(x)}
        fold.weights |= first & leaves
        return fold

    def _formulas(self, ops: list[Value]) -> list[Fold]:
        """Write each result that has no name and one use into the formula of that use, as the code does."""
        info = self.info
        found: dict[Value, Fold] = {}
        for node in ops:
            fold, operands = Fold(info.name(node), len(module_calls(node.scope)), []), info.operands(node)
            for argnum, x in enumerate(node.inputs[: text.LISTED - 1]):
                if has_inputs(x) and x in found and self._is_temporary(x, node) and _has_arrays(found[x]):
                    longer = [*operands[:argnum], _as_operand(found[x], node), *operands[argnum + 1 :]]
                    if len(text.formula(node, longer)) <= LONGEST_FORMULA:
                        operands = longer
                        fold.members += found.pop(x).members
            fold.members.append(node)
            fold.formula, found[node] = text.formula(node, operands), fold
        return [fold for fold in found.values() if len(fold.members) > 1]

    def _is_temporary(self, x: Value, user: Value) -> bool:
        is_named = x.name or x in self.info.variables
        is_from_other_function = x.origin[0] is not user.origin[0] and op_of(x).kind != "move"
        if is_named or is_from_other_function:
            return False
        return len(self.info.uses[x]) == 1 and x.scope is user.scope


def _is_box_on_a_slide(depth: int, part: Part) -> bool:
    return part.call is not None and (part.level == depth or part.info.is_built_in_layer(part.call))


def _is_box_on_the_page(depth: int, time_steps: bool, part: Part) -> bool:
    """A single op is one step already, and says more as itself."""
    is_foldable = _is_box_on_a_slide(depth, part) or (time_steps and part.kind == "time step")
    return is_foldable and len(part.nodes) > 1


def _is_foldable_loop(part: Part) -> bool:
    return part.kind in ("loop", "recurrence") and len(part.parts) > 2 and _is_of_arrays(part)


def _has_arrays(formula: Fold) -> bool:
    """Between scalars, the edges carry the chain rule in numbers, which is worth their room."""
    return any(np.ndim(x) for node in formula.members for x in node.saved)


def _is_of_arrays(part: Part) -> bool:
    """A loop over scalars is mostly a sum of terms, of which the first tells little."""
    return 2 * sum(bool(node.scope or node.ndim) for node in part.nodes) > len(part.nodes)


def _as_operand(inner: Fold, user: Value) -> str:
    """A formula, in brackets unless the op that uses it binds less tightly."""
    own, outer = op_of(inner.members[-1]), op_of(user)
    is_term = own.name in ("*", "/", "@", "**") and outer.name in ("+", "-")
    starts_a_sum = {own.name, outer.name} <= {"+", "-"} and user.inputs[0] is inner.members[-1]
    is_call = not own.formula or own.formula.startswith(f"{own.name}(")
    is_argument = outer.name != "index" and (not outer.formula or outer.formula.startswith(f"{outer.name}("))
    return inner.formula if is_term or starts_a_sum or is_call or is_argument else f"({inner.formula})"
