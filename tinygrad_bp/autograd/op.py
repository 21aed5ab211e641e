"""An operation, declared once: its forward, its derivative rules and how to print them."""

import functools
import importlib
import inspect
import pickle
import sys
from collections.abc import Callable
from typing import Any, Literal, get_args
from weakref import WeakValueDictionary

import numpy as np

from .convert import StandIn, as_numbers

Rule = Callable[..., Any]
Kind = Literal["elementwise", "move", "axis", "product", "other"]

_declared: "WeakValueDictionary[tuple[str, str], Op]" = WeakValueDictionary()


class Operand:
    """A Value, or a trace's stand-in for an array: something that records the ops that it is given to."""

    __slots__ = ()
    requires_grad: bool
    shape: Any
    dtype: Any
    __record_op__: Callable[..., Any]  # (op, *inputs, **options) -> the result
    __numbers__: Callable[..., Any]  # the numbers inside, for plain NumPy; a trace has none, and raises


class Op:
    """A differentiable operation: `Op(name, forward, rule_for_input_0, rule_for_input_1, ...)`.

    A rule is called as `rule(g, y, *inputs, **options)`, where `g` is the gradient arriving at the
    result `y`, and returns that input's share of it. Write rules with arithmetic and `np.*` calls:
    the same rule then runs on arrays, on Values (higher derivatives) and under the compiler.
    Rules never undo broadcasting; the backward pass does. `None` marks an input with no derivative.

    >>> cube = Op("cube", lambda x: x**3, lambda g, y, x: g * 3 * x**2, slope="3·{x}²")
    >>> cube(2.0)
    8.0

    `formula` and `slope` are for display, and refer to the inputs by their names in the rules; a `slope`
    that contains `{g}` is the input's whole share, as in `"{g} @ {b}ᵀ"`. `{n}` counts the terms along `axis`.
    `kind` says which inputs an element of the result depends on:

    - `"elementwise"`: those at the same position, after broadcasting
    - `"move"`: one; the op only copies elements, and its rules look at shapes alone
    - `"axis"`: those along the option `axis`
    - `"product"`: it is a sum of products of the inputs
    - `"other"`: any of them

    A `variadic` op takes any number of inputs and has one rule, which returns all their shares.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[..., Any],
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
        self.rules = rules
        self.formula = formula
        self.slopes = (slope,) if isinstance(slope, str) else slope
        self.kind = kind
        self.variadic = variadic
        self.arity = len(rules)
        self.with_rules = tuple(i for i, rule in enumerate(rules) if rule)
        self.module: str = sys._getframe(1).f_globals.get("__name__", "__main__")
        self.built_in = self.module.startswith("tinygrad_bp.")
        if not self.built_in:
            _check_rules(name, () if variadic else rules)
            self.forward = _users_forward(name, forward, any(rules))
            self.rules = tuple(rule and _users_rule(name, rule, variadic) for rule in rules)
        _declared[self.module, name] = self

    def __call__(self, /, *inputs: Any, **options: Any) -> Any:
        """Record the op if any input is a Value; on plain arrays, just compute it."""
        for x in inputs:
            if isinstance(x, Operand):
                if options and not self.built_in:  # The caller may change an array before backward runs.
                    options = {key: _private(option) for key, option in options.items()}
                return x.__record_op__(self, *inputs, **options)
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


def _check_rules(name: str, rules: tuple[Rule | None, ...]) -> None:
    for code in (rule.__code__ for rule in rules if inspect.isfunction(rule)):
        if code.co_argcount < 2 + len(rules) and not code.co_flags & inspect.CO_VARARGS:
            raise TypeError(
                f"Each rule of Op {name!r} must take the gradient, the result and all {len(rules)} input(s), "
                f"as in lambda g, y, x: ..., but one takes {code.co_argcount} argument(s)."
            )


def _private(item: Any) -> Any:
    """A copy of an array, or of a list or tuple with any in it. The graph shares none with users' code."""
    if type(item) in (list, tuple):
        return type(item)(map(_private, item))
    return item.copy() if type(item) is np.ndarray or isinstance(item, StandIn) else item


def _numbers_from(answer: Any, what: str) -> Any:
    """What a user's forward or rule returned for plain arrays, as an array of our own."""
    if isinstance(answer, Operand) and not (answer.requires_grad or isinstance(answer, StandIn)):
        answer = answer.data  # type: ignore[attr-defined]
    elif type(answer) in (list, tuple) and any(isinstance(item, StandIn) for item in answer):
        answer = np.stack(answer)
    return _private(as_numbers(answer, what))


def _users_forward(name: str, forward: Callable[..., Any], has_rules: bool) -> Callable[..., Any]:
    @functools.wraps(forward)
    def guarded(*operands: Any, **options: Any) -> Any:
        answer = forward(*_private(operands), **options)
        if type(answer) is float and not any(hasattr(x, "dtype") for x in operands):
            return answer
        y = _numbers_from(answer, f"The result of {name}")
        if has_rules and y.dtype.kind in "iub":  # Only floats can carry a gradient.
            y = y.astype(np.result_type(1.0, *(x.dtype for x in operands if hasattr(x, "dtype"))))
        return y[()] if type(y) is np.ndarray else y

    return guarded


class _NoShare:
    """What a rule's None becomes. It is an error only if that input wants a gradient."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def shape(self) -> Any:
        raise TypeError(f"A rule of {self.name} returned None, not a gradient.")


def _users_rule(name: str, rule: Rule, variadic: bool) -> Rule:
    @functools.wraps(rule)
    def guarded(*given: Any, **options: Any) -> Any:
        def checked(share: Any) -> Any:
            if share is None:
                return _NoShare(name)
            if isinstance(share, Operand) and any(isinstance(x, Operand) for x in given):
                return share
            share = share.detach() if isinstance(share, Operand) else share  # type: ignore[attr-defined]
            return _numbers_from(share, f"The gradient from {name}")

        answer = rule(*_private(given), **options)
        return list(map(checked, answer)) if variadic else checked(answer)

    return guarded


def _find(module: str, name: str) -> Op:
    module = module.replace(".autograd.functions.", ".functions.")  # as older pickles name it
    importlib.import_module(module)
    return _declared[module, name]


def op_table() -> list[Op]:
    """Every op that this package declares."""
    return [op for op in _declared.values() if op.built_in]
