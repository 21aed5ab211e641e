"""An operation, declared once: its forward, its derivative rules and how to print them."""

import importlib
import inspect
import pickle
import sys
from collections.abc import Callable
from typing import Any, Literal, get_args
from weakref import WeakValueDictionary

from .base import user_ops
from .base.types import GraphArray, Operand

Rule = Callable[..., Operand]
Kind = Literal["elementwise", "move", "axis", "product", "other"]

_declared: "WeakValueDictionary[tuple[str, str], Op]" = WeakValueDictionary()


class Op:
    """A differentiable operation: `Op(name, forward, rule_for_input_0, rule_for_input_1, ...)`.

    A rule is a vector-Jacobian product (VJP). It is called as `rule(g, y, *inputs, **options)`, where `g` is
    the gradient of the result `y`, and returns the gradient of its input. Write rules with arithmetic and
    `np.*` calls: the same rule then runs on arrays, on Values (higher derivatives) and under the compiler.
    `jit` and the exports trace the forward too, so write it in the same way if it is to compile.
    Rules never undo broadcasting; the backward pass does. `None` marks an input with no derivative.

    >>> cube = Op("cube", lambda x: x**3, lambda g, y, x: g * 3 * x**2, slope="3·{x}²")
    >>> cube(2.0)
    8.0

    `formula` and `slope` are for display, and refer to the inputs by their names in the rules; a `slope`
    that contains `{g}` is the input's whole gradient, as in `"{g} @ {b}ᵀ"`. `{n}` counts the terms along
    `axis`. `kind` says which inputs an element of the result depends on:

    - `"elementwise"`, the default: those at the same position, after broadcasting
    - `"move"`: one; the op only copies elements, and its rules look at shapes alone
    - `"axis"`: those along the option `axis`
    - `"product"`: it is a sum of products of the inputs
    - `"other"`: any of them

    A `variadic` op takes any number of inputs and has one rule, which returns all their gradients.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[..., Operand],
        *rules: Rule | None,
        formula: str | None = None,
        slope: str | tuple[str | None, ...] = (),
        kind: Kind = "elementwise",
        variadic: bool = False,
    ) -> None:
        if not (isinstance(name, str) and callable(forward) and all(r is None or callable(r) for r in rules)):
            raise TypeError("Op takes a name, a forward function, then one rule(g, y, *inputs) per input.")
        if kind not in get_args(Kind):
            raise ValueError(f"Op {name!r} has kind={kind!r}. Choose from {', '.join(get_args(Kind))}.")
        if not rules:
            raise TypeError(
                f"Op {name!r} needs one rule(g, y, *inputs) per input, or None for no derivative."
            )
        self.name = name
        self.forward = forward
        self.rules: tuple[Any, ...] = rules
        self.formula = formula
        self.slopes = (slope,) if isinstance(slope, str) else slope
        self.kind = kind
        self.variadic = variadic
        self.arity = len(rules)
        self.with_rules = tuple(i for i, rule in enumerate(rules) if rule)
        self.without_rules = tuple(i for i, rule in enumerate(rules) if not rule)
        self.module: str = sys._getframe(1).f_globals.get("__name__", "__main__")
        # Our own ops are trusted: their arrays are not copied, their forward must return a NumPy array or
        # scalar, and `vmap` believes their `kind`. A user's are checked.
        self.built_in = self.module.startswith("tinygrad_bp.")
        if not self.built_in:
            user_ops.check_signatures(name, () if variadic else rules)
            self.forward = user_ops.checked_forward(name, forward, is_differentiable=any(rules))
            self.rules = tuple(rule and user_ops.checked_rule(name, rule, variadic) for rule in rules)
        _declared[self.module, name] = self

    def __call__(self, /, *inputs: Any, **options: Any) -> Operand:
        """Record the op if any input is a Value; on plain arrays, just compute it."""
        for x in inputs:
            if isinstance(x, GraphArray):
                if len(inputs) != self.arity and not self.variadic:
                    raise TypeError(
                        f"{self.name} has {self.arity} rule(s) but got {len(inputs)} input(s). "
                        "Give one rule per input, and pass settings by keyword."
                    )
                if options and not self.built_in:  # The caller may change an array before backward runs.
                    options = {key: user_ops.copy_arrays(option) for key, option in options.items()}
                return x.__apply__(self, *inputs, **options)
        return self.forward(*inputs, **options)

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names by which `formula` and `slope` refer to the inputs."""
        rule = next(filter(None, self.rules), None)
        names = list(inspect.signature(rule).parameters)[2:] if rule else ["a", "b"]
        return tuple(names[: len(self.rules)])

    def __repr__(self) -> str:
        return f"Op({self.name!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Op":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # By reference, as functions are: rules are often lambdas, which pickle refuses.
        if _declared.get((self.module, self.name)) is not self:
            raise pickle.PicklingError(f"{self.module} has two ops named {self.name!r}. Rename one.")
        return _find, (self.module, self.name)


def _find(module: str, name: str) -> Op:
    """The op that a pickle names."""
    module = module.replace(".autograd.functions.", ".functions.")  # as 0.1.0 named it
    module = module.replace("tinygrad_bp.graph.batching", "tinygrad_bp.graph.transforms.batching")  # 0.2.0
    name = "with_data" if (module, name) == ("tinygrad_bp.autograd.ops", "refilled") else name
    importlib.import_module(module)
    return _declared[module, name]


def op_table() -> list[Op]:
    """Every op that this package declares."""
    return [op for op in _declared.values() if op.built_in]
