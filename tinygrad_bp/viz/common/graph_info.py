"""`GraphInfo`: the nodes of a recorded graph, with their names, values, gradients and uses.

Every tool in `viz` starts by making one. Each fact is computed when it is first asked for.
"""

import itertools
from collections import defaultdict
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from ...autograd import Value
from ...autograd.base.mode import Scope
from ...autograd.base.types import Operand
from ...autograd.internals.nan_safe import contributions, propagate_nan_safe
from ...autograd.internals.storage import array_of
from ...graph.transforms.scan import steps_ending_in
from ...nn import GRU, LSTM, RNN, Module
from ...nn.fusing import unfused
from ...nn.module import is_parameter
from . import text
from .nodes import Edge, is_built_in, is_in_built_in, is_loss, location, module_calls, module_of
from .variable_names import variable_names

DEFAULT_NAMES = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "/": "div",
    "**": "pow",
    "@": "matmul",
    "fixed": "constant",
}


class ChainStep(NamedTuple):
    """One step of the chain rule: a node's gradient × the local slope = the contribution to one input."""

    gradient: Operand
    slope: Operand | None  # the local derivative; None between arrays, where it is a whole Jacobian
    contribution: Operand
    slope_formula: str | None
    formula: list[str]  # of the contribution, for arrays

    @property
    def note(self) -> str:
        return f", slope {self.slope_formula}" if self.slope_formula and self.slope is not None else ""

    def __str__(self) -> str:
        result = text.brief(self.contribution)
        if self.slope is not None:
            return f"{text.brief(self.gradient)} × {text.brief(self.slope)} = {result}"
        return f"{', '.join(self.formula)} = {result}" if self.formula else result


class GraphInfo:
    """Facts about the graph that computed `root`. `tool` names the public function, for error messages.

    The gradients come from a separate backward pass, so no `.grad` is needed or changed.
    """

    def __init__(self, root: Value, tool: str, model: Module | None = None) -> None:
        if not isinstance(root, Value):
            remedy = "Pass the Value itself, not its .data or .item()."
            if isinstance(root, Module):
                remedy = "For a model, pass its output, or use draw_network."
            raise TypeError(f"{tool} needs a Value, such as a loss, but got {type(root).__name__}. {remedy}")
        if model is not None and not isinstance(model, Module):
            raise TypeError(f"{tool} needs an nn.Module as the model, but got {type(model).__name__}.")
        self.root, self.model = root, model
        self.nodes: list[Value] = unfused(root)  # oldest first
        # Each row of a long sequence sends an array as large as all of it, so few can be kept.
        self.chain_steps = lru_cache(8)(self._chain_steps)
        self.running_sums = cache(self._running_sums)
        given = root.grad if root.inputs and root.size > 1 else None  # left by backward(seed)
        self.has_seed = given is not None or root.size == 1
        # Without a seed, use uneven weights: equal ones would cancel, as after a softmax.
        uneven = np.cos(np.arange(root.size)) / 2 + 1 if root.size > 1 else np.ones(root.size)
        self.seed = uneven.astype(root.dtype).reshape(root.shape)[()] if given is None else given

    @cached_property
    def gradients(self) -> dict[Value, Operand]:
        return propagate_nan_safe(self.root, self.seed) if self.root.requires_grad else {}

    @cached_property
    def uses(self) -> dict[Value, list[Edge]]:
        """For each node, the nodes that take it as an input, and in which argnum."""
        uses = defaultdict(list)
        for node in self.nodes:
            for argnum, x in enumerate(node.inputs):
                if isinstance(x, Value):
                    uses[x].append((node, argnum))
        return uses

    @cached_property
    def module_paths(self) -> dict[int, str]:
        """By id, the names such as "0.weight" of the Modules that were called and the Values they hold."""
        scopes = {id(node.scope): node.scope for node in self.nodes if node.scope}
        outermost = [self.model] if self.model is not None else []
        outermost += [module_calls(scope)[0][0] for scope in scopes.values()]
        owners = [module for module in {id(m): m for m in outermost}.values() if module.named_values()]
        module_paths: dict[int, str] = {}
        for n, owner in enumerate(owners, 1):
            prefix = "" if len(owners) == 1 or owner is self.model else f"{type(owner).__name__}{n}."
            for name, item in (*owner.named_modules(), *owner.named_values()):
                module_paths.setdefault(id(item), (prefix + name).rstrip("."))
        return module_paths

    @cached_property
    def variables(self) -> dict[Value, str]:
        """The variable that a node went into, or else the attribute that holds the module that gave it."""
        results = {
            id(call): (call[0], node) for node in self.nodes if node.op for call in module_calls(node.scope)
        }
        attributes = [(node, self.module_paths.get(id(m), "").split(".")[-1]) for m, node in results.values()]
        named = {node: name for node, name in reversed(attributes) if name.isidentifier()}
        for node in self.nodes:
            steps = steps_ending_in(node)
            if steps and type(module_of(node)) in (RNN, GRU, LSTM):
                named[node] = "hc"[steps[0].result]  # the layer's state
        return named | variable_names(self.nodes)

    @cached_property
    def _generated_names(self) -> dict[Value, str]:
        groups = defaultdict(list)
        for node in self.nodes:
            if not node.name and id(node) not in self.module_paths:
                kind = node.op.name if node.op else self.role(node)
                groups[self.variables.get(node) or DEFAULT_NAMES.get(kind, kind)].append(node)
        given = {node.name or self.module_paths.get(id(node)) for node in self.nodes}
        names = {}
        for stem, group in groups.items():
            # The result of `loss += term` is the loss, however many came before it.
            if stem not in given and (len(group) == 1 or self.variables.get(self.root) == stem):
                names[group.pop()] = stem
            # What the user wrote gets the low numbers.
            group.sort(key=lambda node: is_in_built_in(node) and node not in self.variables)
            numbered = (f"{stem}_{n}" for n in itertools.count(1))
            names.update(zip(group, (name for name in numbered if name not in given and name not in groups)))
        return names

    def name(self, node: Value) -> str:
        """The user's name for a node, its place in a module, its variable or its op; numbered if need be."""
        known = node.name or self.module_paths.get(id(node)) or self._generated_names.get(node)
        return known or variable_names([node]).get(node, "the Value")

    def role(self, node: Value) -> str:
        """Outside a Module, nothing tells a weight from an input: a leaf is just variable or fixed."""
        if node.inputs:
            return "op"
        if not node.requires_grad:
            return "fixed"
        return "parameter" if id(node) in self.module_paths else "variable"

    def is_module_state(self, node: Value) -> bool:
        """Whether a node is a module's parameter or buffer."""
        return node.op is None and id(node) in self.module_paths

    @cached_property
    def _callers(self) -> set[int]:
        return {id(call[1]) for node in self.nodes for call in module_calls(node.scope)}

    def is_layer(self, call: Scope) -> bool:
        """Whether a module call made no others, or is ours and has weights of its own, like attention."""
        if id(call) not in self._callers:
            return True
        return is_built_in(call[0]) and any(isinstance(x, Value) for x in vars(call[0]).values())

    def is_built_in_layer(self, call: Scope | None) -> bool:
        return call is not None and is_built_in(call[0]) and self.is_layer(call)

    def anchor(self, node: Value) -> Value:
        """The node whose modules this one is drawn in: what a module holds goes with its first use."""
        uses = self.uses.get(node, ()) if self.is_module_state(node) else ()
        return next((user for user, _ in uses if user.scope), node)

    def module(self, node: Value) -> str:
        """The innermost module that made a node, such as "1: Tanh"."""
        return self.title(node.scope[0]) if node.scope else ""

    def title(self, module: Module) -> str:
        path, kind = self.module_paths.get(id(module)), type(module).__name__
        return f"{path}: {kind}" if path else kind

    def name_with_module(self, node: Value) -> str:
        return f"{self.name(node)} (module {self.module(node)})" if node.scope else self.name(node)

    def value(self, node: Value) -> Operand:
        """The numbers as the forward pass saw them: weights may have been stepped since."""
        if node.inputs:
            return node.saved[0]
        return next((user.saved[argnum + 1] for user, argnum in self.uses.get(node, ())), array_of(node))

    def operand(self, node: Value, argnum: int) -> str:
        """What to call one of a node's inputs, which may be a plain constant."""
        x = node.inputs[argnum]
        if isinstance(x, Value):
            return text.shortened(self.name(x))
        if is_loss(node) and argnum == 1:
            return "target"
        if is_loss(node) and isinstance(x, float) and 0 < x < 1 and 1 / round(1 / x) == x:
            return f"(1/{round(1 / x)})"  # the factor of a mean
        if np.ndim(x) and np.asarray(x).dtype == bool:
            return "mask"
        if np.size(x) == 1:
            return text.term(x)
        return "data" if argnum == 0 and node.scope else "array"

    def operands(self, node: Value) -> list[str]:
        listed = text.LISTED + 1 if node.op and node.op.variadic else None
        return [self.operand(node, argnum) for argnum in range(len(node.inputs[:listed]))]

    def formula(self, node: Value) -> str:
        if node.detached_by:
            return f"detached by {node.detached_by}"
        return text.formula(node, self.operands(node)) if node.inputs else ""

    def _running_sums(self, x: Value) -> dict[Edge, str]:
        """The uses that send `x` a gradient, as the backward pass meets them, each with the sum so far."""
        sums, total = {}, 0
        for user, argnum in sorted(self.uses.get(x, ()), key=lambda edge: -edge[0].serial):
            if step := self.chain_steps(user).get(argnum):
                total = total + step.contribution
                sums[user, argnum] = text.brief(total)
        return sums

    def _chain_steps(self, node: Value) -> dict[int, ChainStep]:
        """The chain rule at `node`, for each argnum that is sent a gradient."""
        g = self.gradients.get(node)
        if g is None or not node.inputs:
            return {}
        slopes = contributions(node, np.ones_like(g)[()]) if g.size == 1 else None
        name, operands = text.shortened(self.name(node)), self.operands(node)
        return {
            argnum: ChainStep(
                g,
                slopes[argnum] if slopes and contribution.size == 1 else None,
                contribution,
                text.slope(node, argnum, name, operands),
                text.contribution(node, argnum, name, operands),
            )
            for argnum, contribution in enumerate(contributions(node, g))
            if contribution is not None
        }

    def other_grad(self, node: Value) -> Operand | None:
        """A leaf's `.grad` if it is not this graph's gradient, as after several passes; else None."""
        g = self.gradients.get(node)
        if node.inputs or node.grad is None or g is None or not self.has_seed:
            return None
        return None if np.allclose(node.grad, g, rtol=1e-6, atol=0, equal_nan=True) else node.grad

    def why_no_gradient(self, x: Value) -> tuple[str, str]:
        """Why the backward pass does not reach `x`, to follow the word "it"; and what to do about it."""
        if x.detached_by:
            return f"was {_how_detached(x)}", "Ask about the Value that it was made from."
        if is_parameter(x) and not x.requires_grad:
            return "is frozen", "Set its requires_grad = True to get a gradient."
        if not x.requires_grad:
            return "is a constant (requires_grad=False)", "Make it with Value(data) to get a gradient."
        if x in self.uses:
            user = self.uses[x][0][0]
            cause = f"is used only where there is no derivative: {self.formula(user)}, at {location(user)}"
            return cause, "Use a smooth function of it instead."
        for node in self.nodes:
            if node.detached_by and node.serial > x.serial:
                cause = f"is cut off by a Value {_how_detached(node)} (or else is never used)"
                return cause, f"Remove the {node.detached_by} if the gradient should pass."
        return (
            f"has no path to {self.name(self.root)}: the graph was cut on the way, or it is never used",
            "Check that each result is passed on to the next line, and as the Value itself: "
            "its .data, its .item() and comparisons carry no gradient.",
        )


def _how_detached(node: Value) -> str:
    how = "detached by detach()" if node.detached_by == "detach()" else f"made under {node.detached_by}"
    return f"{how}, at or before {location(node)}"
