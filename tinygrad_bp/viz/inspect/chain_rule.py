"""`explain`: the chain rule between two Values, as text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...autograd import Value, array_ops
from ..common import text
from ..common.graph_info import ChainStep, GraphInfo, place
from ..diagnose.non_finite import faults
from .elements import Elements

WHOLE = 200  # With up to this many edges between the two Values, nothing is left out.
STEPS, TERMS = 12, 4  # Beyond that, the most nodes, and the most terms of one sum, that are spelt out.
VIEWS = (array_ops.index, array_ops.transpose, array_ops.reshape)

Users = dict[Value, list[tuple[Value, int]]]  # for each node, who sends it a gradient and from which slot


@np.errstate(all="ignore")
def explain(y: Value, x: Value | Sequence[Value]) -> str:
    """The chain rule from `y` back to `x`, step by step; or the reason why `x` gets no gradient.

    >>> x = Value(3.0, name="x")
    >>> explain(Value(x * x, name="y"), x).splitlines()[0]
    'dy/dx = 6, the sum over 2 paths.'

    `x` may be a list of Values, or a part of one. For one element, such as `weight[0, 1]`, a small network
    is worked through number by number. Each node is listed once, however many paths run through it. It
    needs no `backward()` and changes nothing. A `y` of several numbers is taken as their sum.
    """
    info = GraphInfo(y, "explain")
    info.seed = np.ones(y.shape, y.dtype)[()]
    each = x if isinstance(x, list | tuple) and any(isinstance(item, Value) for item in x) else [x]
    return text.Text("\n\n".join(_explained(info, item) for item in each))


def _explained(info: GraphInfo, asked: Any) -> str:
    if isinstance(asked, int | float | list | tuple | np.generic | np.ndarray):
        return (
            f"There is no gradient: this {type(asked).__name__} is a constant, not a Value. "
            "Wrap it in Value(...) before computing with it."
        )
    if not isinstance(asked, Value):
        raise TypeError(
            f"explain needs a Value, or a list such as model.parameters(), not {type(asked).__name__}."
        )
    y, (x, views) = info.root, _viewed(info, asked)
    if x not in info.gradients:
        swapped = GraphInfo(asked, "explain")
        if (source := _viewed(swapped, y)[0]) in swapped.uses:
            return (
                f"There is no gradient: {swapped.name(asked)} is computed from {swapped.name(source)}. "
                "Swap the arguments: the result goes first."
            )
        cause, remedy = info.why_no_gradient(x)
        return f"There is no gradient for {info.name(x)}: it {cause}. {remedy}"

    paths, users = _paths(info, x)
    top = _d(info.name(y) if y.size == 1 else f"sum of {info.name(y)}")
    gradient = _picked(info.gradients[x], views)
    count, steps = _by_elements(info, top, x, views, users) or (
        paths[y],
        _by_arrays(info, top, x, views, users),
    )
    total = f"{count:,.0f}" if count < 1e15 else f"at least {text.number(min(count, 1e308))}"
    lines = [
        f"{top}/{_d(_subscripted(info.name(x), views))} = {text.summary(gradient)}, "
        + ("along 1 path." if count == 1 else f"the sum over {total} paths."),
        "Each step is: incoming gradient × local slope = contribution.",
        "",
    ]
    return "\n".join(lines + steps + _verdict(info, x, gradient, users)).rstrip()


def _by_arrays(info: GraphInfo, top: str, x: Value, views: list[Value], users: Users) -> list[str]:
    between, lines = list(users)[-2::-1], []
    half, terms = (WHOLE, WHOLE) if sum(map(len, users.values())) <= WHOLE else (STEPS // 2, TERMS)
    for n, node in enumerate(between):
        if n < half or n >= len(between) - half:
            lines += _step(info, top, node, users[node], terms, views if node is x else [])
        elif n == half:
            lines.append(f"… {text.count(len(between) - STEPS, 'node')} left out …")
    return lines


def _by_elements(
    info: GraphInfo, top: str, x: Value, views: list[Value], users: Users
) -> tuple[float, list[str]] | None:
    """For one element of an array, if it takes few terms: the number of paths, and the steps in numbers."""
    position = _picked(np.arange(x.size).reshape(x.shape), views)
    if not views or np.size(position) != 1:
        return None
    elements = Elements(info, (x, position.item()))
    if not (count := elements.follow(users)):
        return None
    lines = []
    for element in elements.newest_first():
        shares, steps = [], []
        for term in sorted(elements.terms[element], key=lambda term: -term.sender[0].serial):
            incoming = elements.gradient(term.sender)
            shares.append(incoming * term.slope if incoming else 0.0)
            link = ChainStep(incoming, term.slope, shares[-1], None, [])
            steps.append(f"    {link!s:<30}  through {elements.through(term, element[1])}")
        head = f"{top}/{_d(elements.name(element))}"
        gradient = text.number(elements.gradient(element))
        lines += [_sum(head, list(map(text.term, shares)), gradient, len(shares)), *steps]
    return count, lines


def _sum(head: str, terms: list[str], gradient: str, paths: int) -> str:
    if paths == 1:
        return f"{head} = {gradient}"
    return f"{head} = {' + '.join(terms)} = {gradient}, where {paths:,} paths meet"


def _viewed(info: GraphInfo, x: Any) -> tuple[Value, list[Value]]:
    """`w[0, 1]`, written to ask about it, is a new Value outside the graph. This gives `w` and the steps."""
    views: list[Value] = []
    while x not in info.uses and x is not info.root and x.inputs and x.op in VIEWS:
        x, views = x.inputs[0], [x, *views]
    return x, views


def _picked(array: Any, views: list[Any]) -> Any:
    for view in views:
        array = view.op.forward(array, **view.options)
    return array


def _subscripted(name: str, views: list[Value]) -> str:
    for view in views:
        name = text.formula(view, [name])
    return name


def _d(name: str) -> str:
    return f"d{name}" if len(name) < 3 else f"d({name})"


def _paths(info: GraphInfo, x: Value) -> tuple[dict[Value, float], Users]:
    """For the nodes from `x` up to the root: how many paths lead to `x`, and who sends them a gradient."""
    paths = {x: 1.0}
    users: Users = {x: []}
    for node in info.nodes:
        for slot, parent in enumerate(node.inputs if node in info.gradients else ()):
            assert node.op is not None
            if isinstance(parent, Value) and parent in paths and (node.op.variadic or node.op.rules[slot]):
                paths[node] = paths.get(node, 0) + paths[parent]
                users[parent].append((node, slot))
                users.setdefault(node, [])
    return paths, users


def _step(
    info: GraphInfo, top: str, node: Value, users: list[Any], most: int, views: list[Value]
) -> list[str]:
    gradient, lines, terms = text.summary(_picked(info.gradients[node], views)), [], []
    for user, slot in users[::-1][:most]:
        link = info.chain_steps(user)[slot]
        if views:
            formula = [_subscripted(f"({', '.join(link.formula)})", views)] if link.formula else []
            link = link._replace(share=_picked(link.share, views), formula=formula)
        terms.append(text.term(link.share))
        repeats = len(users) == 1 and link.share.size > 1  # The line above has these numbers.
        step = ", ".join(link.formula) if repeats and link.formula else str(link)
        lines.append(f"    {step:<24}  through {info.name(user)} = {info.formula(user)}{link.note}")
    terms += [f"… {len(users) - most:,} more"] * (len(users) > most)
    return [_sum(f"{top}/{_d(_subscripted(info.name(node), views))}", terms, gradient, len(users)), *lines]


def _verdict(info: GraphInfo, x: Value, gradient: Any, users: Users) -> list[str]:
    """Where a gradient that is zero or not finite became so."""
    if not np.isfinite(gradient).all():
        return [f"\n{fault}" for fault in faults(info)[:1]]
    if np.any(info.gradients[x]) or not users[x]:
        return []
    node = x
    while True:  # Climb until a gradient is met. The root's is 1.
        user, slot = next((use for use in users[node] if np.any(info.gradients[use[0]])), users[node][0])
        if np.any(info.gradients[user]) or user is info.root:
            break
        node = user
    if np.any(info.chain_steps(user)[slot].share):
        return ["", f"It is zero because the contributions to {info.name(node)} cancel."]
    return ["", f"It becomes zero in {info.name(user)} = {info.formula(user)}, at {place(user)}."]
