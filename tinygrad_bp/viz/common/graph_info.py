"""What every tool here wants to know about a graph: its nodes, their names, values and gradients."""

import itertools
from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...autograd import Value
from ...autograd.internals.nan_safe import contributions, gradients_of
from ...autograd.internals.storage import array_of
from ...autograd.internals.traversal import ancestors
from ...nn import Module
from . import text
from .variable_names import variable_names

WORDS = {"+": "add", "-": "sub", "*": "mul", "/": "div", "**": "pow", "@": "matmul", "fixed": "constant"}


class ChainStep(NamedTuple):
    """One step of the chain rule: a node's gradient × the local slope = the share sent to one input."""

    gradient: Any
    slope: Any  # a number, or None between arrays
    share: Any
    rule: str | None  # the slope as a formula
    formula: list[str]  # the share as a formula, for arrays

    @property
    def note(self) -> str:
        return f", slope {self.rule}" if self.rule and self.slope is not None else ""

    def __str__(self) -> str:
        if self.slope is None:
            return " = ".join(filter(None, (", ".join(self.formula), text.brief(self.share))))
        return f"{text.brief(self.gradient)} × {text.brief(self.slope)} = {text.brief(self.share)}"


def is_loss(node: Value) -> bool:
    return node.op is not None and node.op.module == "tinygrad_bp.nn.losses"


def module_calls(scope: Any) -> list[Any]:
    """The module calls that a scope lies in, outermost first."""
    chain = []
    while scope:
        chain.append(scope)
        scope = scope[1]
    return chain[::-1]


class GraphInfo:
    """A graph as it stands. Gradients come from a pass of its own, so no `.grad` is needed or changed."""

    def __init__(self, root: Value, tool: str, model: Module | None = None) -> None:
        if not isinstance(root, Value):
            hint = " For a model, pass its output, or use draw_network." * isinstance(root, Module)
            raise TypeError(
                f"{tool} needs a Value, such as a loss, but got {type(root).__name__}."
                + (hint or " Pass the Value itself, not its .data or .item().")
            )
        if model is not None and not isinstance(model, Module):
            raise TypeError(f"{tool} needs an nn.Module as the model, but got {type(model).__name__}.")
        self.root, self.model = root, model
        self.nodes = ancestors(root)
        self._chain_steps: dict[Value, dict[int, ChainStep]] = {}
        given = root.grad if root.inputs and root.size > 1 else None
        self.seeded = given is not None or root.size == 1
        # Without a seed, uneven weights stand in: equal ones would cancel, as after a softmax.
        uneven = np.cos(np.arange(root.size)) / 2 + 1 if root.size > 1 else np.ones(root.size)
        self.seed = uneven.astype(root.dtype).reshape(root.shape)[()] if given is None else given

    @cached_property
    def gradients(self) -> dict[Value, Any]:
        return gradients_of(self.root, self.seed) if self.root.requires_grad else {}

    @cached_property
    def uses(self) -> dict[Value, list[tuple[Value, int]]]:
        """For each node, the nodes that take it as an input, and in which slot."""
        uses = defaultdict(list)
        for node in self.nodes:
            for slot, x in enumerate(node.inputs):
                if isinstance(x, Value):
                    uses[x].append((node, slot))
        return uses

    @cached_property
    def paths(self) -> dict[int, str]:
        """By id, the names such as "0.weight" of the Modules that were called and the Values they hold."""
        scopes = {id(node.scope): node.scope for node in self.nodes if node.scope}
        outermost = [self.model] if self.model is not None else []
        outermost += [module_calls(scope)[0][0] for scope in scopes.values()]
        owners = [module for module in {id(m): m for m in outermost}.values() if module.named_values()]
        paths: dict[int, str] = {}
        for n, owner in enumerate(owners, 1):
            prefix = "" if len(owners) == 1 or owner is self.model else f"{type(owner).__name__}{n}."
            for name, item in (*owner.named_modules(), *owner.named_values()):
                paths.setdefault(id(item), (prefix + name).rstrip("."))
        return paths

    @cached_property
    def variables(self) -> dict[Value, str]:
        """The variable that a node went into, or else the attribute that holds the module that gave it."""
        results = {
            id(call): (call[0], node) for node in self.nodes if node.op for call in module_calls(node.scope)
        }
        attributes = [(node, self.paths.get(id(m), "").split(".")[-1]) for m, node in results.values()]
        named = {node: name for node, name in reversed(attributes) if name.isidentifier()}
        return named | variable_names(self.nodes)

    @cached_property
    def _made_up_names(self) -> dict[Value, str]:
        groups = defaultdict(list)
        for node in self.nodes:
            if not node.name and id(node) not in self.paths:
                kind = node.op.name if node.op else self.role(node)
                groups[self.variables.get(node) or WORDS.get(kind, kind)].append(node)
        given = {node.name or self.paths.get(id(node)) for node in self.nodes}
        names = {}
        for stem, group in groups.items():
            # The result of `loss += term` is the loss, however many came before it.
            if stem not in given and (len(group) == 1 or self.variables.get(self.root) == stem):
                names[group.pop()] = stem
            numbered = (f"{stem}_{n}" for n in itertools.count(1))
            names.update(zip(group, (name for name in numbered if name not in given and name not in groups)))
        return names

    def name(self, node: Value) -> str:
        """The user's name for a node, its place in a module, its variable or its op; numbered if shared."""
        known = node.name or self.paths.get(id(node)) or self._made_up_names.get(node)
        return known or variable_names([node]).get(node, "the Value")

    def role(self, node: Value) -> str:
        """Outside a Module, nothing tells a weight from an input: a leaf is just variable or fixed."""
        if not node.requires_grad and not node.inputs:
            return "fixed"
        return "op" if node.inputs else "parameter" if id(node) in self.paths else "variable"

    def is_module_state(self, node: Value) -> bool:
        """Whether a node is a module's parameter or buffer."""
        return node.op is None and id(node) in self.paths

    @cached_property
    def _callers(self) -> set[int]:
        return {id(call[1]) for node in self.nodes for call in module_calls(node.scope)}

    def is_layer(self, call: Any) -> bool:
        """Whether a module call made no others."""
        return id(call) not in self._callers

    def anchor(self, node: Value) -> Value:
        """The node whose modules this one is drawn in: what a module holds goes with its first use."""
        uses = self.uses.get(node, ()) if self.is_module_state(node) else ()
        return next((user for user, _ in uses if user.scope), node)

    def module(self, node: Value) -> str:
        """The innermost module that made a node, such as "1: Tanh"."""
        return self.title(node.scope[0]) if node.scope else ""

    def title(self, module: Module) -> str:
        return ": ".join(filter(None, (self.paths.get(id(module)), type(module).__name__)))

    def value(self, node: Value) -> Any:
        """The numbers as the forward pass saw them: weights may have been stepped since."""
        if node.inputs:
            return node.saved[0]
        return next((user.saved[slot + 1] for user, slot in self.uses.get(node, ())), array_of(node))

    def operand(self, node: Value, slot: int) -> str:
        """What to call one of a node's inputs, which may be a plain constant."""
        x = node.inputs[slot]
        if isinstance(x, Value):
            return text.shortened(self.name(x))
        if is_loss(node) and slot == 1:
            return "target"
        if is_loss(node) and isinstance(x, float) and 0 < x < 1 and 1 / round(1 / x) == x:
            return f"(1/{round(1 / x)})"
        if np.ndim(x) and np.asarray(x).dtype == bool:
            return "mask"
        return text.term(x) if np.size(x) == 1 else "data" if slot == 0 and node.scope else "array"

    def operands(self, node: Value) -> list[str]:
        listed = text.LISTED + 1 if node.op and node.op.variadic else None
        return [self.operand(node, slot) for slot in range(len(node.inputs[:listed]))]

    def formula(self, node: Value) -> str:
        if node.detached_by:
            return f"cut off by {node.detached_by}"
        return text.formula(node, self.operands(node)) if node.inputs else ""

    def chain_steps(self, node: Value) -> dict[int, ChainStep]:
        """The chain rule at `node`, for each slot that is sent a gradient."""
        if node not in self._chain_steps:
            self._chain_steps[node] = self._chain_rule(node, self.gradients.get(node))
        return self._chain_steps[node]

    def _chain_rule(self, node: Value, g: Any) -> dict[int, ChainStep]:
        if g is None or not node.inputs:
            return {}
        slopes = contributions(node, np.ones_like(g)[()]) if g.size == 1 else None
        name, operands = text.shortened(self.name(node)), self.operands(node)
        return {
            slot: ChainStep(
                g,
                slopes[slot] if slopes and share.size == 1 else None,
                share,
                text.slope(node, slot, name, operands),
                text.contribution(node, slot, name, operands),
            )
            for slot, share in enumerate(contributions(node, g))
            if share is not None
        }

    def other_grad(self, node: Value) -> Any:
        """A leaf's `.grad` if it is not this graph's gradient, as after several passes; else None."""
        g = self.gradients.get(node)
        if node.inputs or node.grad is None or g is None or not self.seeded:
            return None
        return None if np.allclose(node.grad, g, rtol=1e-6, atol=0, equal_nan=True) else node.grad

    def why_no_gradient(self, x: Value) -> tuple[str, str]:
        """Why the backward pass does not reach `x`, to follow the word "it"; and what to do about it."""
        root, cuts = self.name(self.root), [node for node in self.nodes if node.detached_by]
        if x.detached_by:
            return f"was {_cut(x)}", "Ask about the Value that it was made from."
        if not x.requires_grad:
            return "is a constant (requires_grad=False)", "Make it with Value(data) to get a gradient."
        if x in self.uses:
            user = self.uses[x][0][0]
            cause = f"is used only where there is no derivative: {self.formula(user)}, at {place(user)}"
            return cause, "Use a smooth function of it instead."
        for node in cuts:
            if node.serial > x.serial:
                cause = f"is either unused, or lies behind a Value {_cut(node)}"
                return cause, f"Remove the {node.detached_by} if the gradient should pass."
        return (
            f"is unused: {root} was not computed from it",
            "Compute with the Value itself: its .data, its .item() and comparisons carry no gradient.",
        )


def place(node: Value) -> str:
    return "{}:{}".format(*node.source)


def _cut(node: Any) -> str:
    how = "detached by detach()" if node.detached_by == "detach()" else f"made under {node.detached_by}"
    return f"{how}, at or before {place(node)}"
