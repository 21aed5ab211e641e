"""`explain`: the chain rule between two Values, written out step by step as text."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from ...autograd import Value, array_ops
from ...autograd.base.types import Operand
from ..common import text
from ..common.graph_info import ChainStep, GraphInfo
from ..common.nodes import Edge, location, op_of
from ..diagnose.non_finite import non_finite_findings
from .elements import ElementPaths

MAX_EDGES = 200  # With up to this many edges between the two Values, nothing is left out.
MAX_STEPS, MAX_TERMS = 12, 4  # With more, only so many nodes are shown, and so many terms of each sum.
VIEWS = (array_ops.index, array_ops.transpose, array_ops.reshape)

Users = dict[Value, list[Edge]]  # for each node, who sends it a gradient and from which argnum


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


def _explained(info: GraphInfo, asked: object) -> str:
    if isinstance(asked, int | float | list | tuple | np.generic | np.ndarray):
        return (
            f"There is no gradient: this {type(asked).__name__} is a constant, not a Value. "
            "Wrap it in Value(...) before computing with it."
        )
    if not isinstance(asked, Value):
        raise TypeError(
            f"explain needs a Value, or a list such as model.parameters(), not {type(asked).__name__}."
        )
    y = info.root
    x, views = _base_and_views(info, asked)
    if x not in info.gradients:
        swapped = GraphInfo(asked, "explain")
        source, _ = _base_and_views(swapped, y)
        if source in swapped.uses:
            return (
                f"There is no gradient: {swapped.name(asked)} is computed from {swapped.name(source)}. "
                "Swap the arguments: the result goes first."
            )
        cause, remedy = info.why_no_gradient(x)
        return f"There is no gradient for {info.name(x)}: it {cause}. {remedy}"

    paths, users = _paths(info, x)
    numerator = _d(info.name(y) if y.size == 1 else f"sum of {info.name(y)}")
    gradient = _picked(info.gradients[x], views)
    if by_elements := _by_elements(info, numerator, x, views, users):
        count, steps = by_elements
    else:
        count, steps = paths[y], _by_arrays(info, numerator, x, views, users)
    total = f"{count:,.0f}" if count < 1e15 else f"at least {text.number(min(count, 1e308))}"
    lines = [
        f"{numerator}/{_d(_subscripted(info.name(x), views))} = {text.summary(gradient)}, "
        + ("along 1 path." if count == 1 else f"the sum over {total} paths."),
        "Each step is: incoming gradient × local slope = contribution.",
        "",
    ]
    return "\n".join(lines + steps + _why_zero_or_not_finite(info, x, gradient, users)).rstrip()


def _by_arrays(info: GraphInfo, numerator: str, x: Value, views: list[Value], users: Users) -> list[str]:
    between = [node for node in reversed(users) if node is not info.root]
    lines = []
    half, terms = MAX_STEPS // 2, MAX_TERMS
    if sum(map(len, users.values())) <= MAX_EDGES:
        half = terms = MAX_EDGES
    for n, node in enumerate(between):
        if n < half or n >= len(between) - half:
            lines += _step(info, numerator, node, users[node], terms, views if node is x else [])
        elif n == half:
            lines.append(f"… {text.count(len(between) - MAX_STEPS, 'node')} left out …")
    return lines


def _by_elements(
    info: GraphInfo, numerator: str, x: Value, views: list[Value], users: Users
) -> tuple[float, list[str]] | None:
    """For one element of an array, if it takes few terms: the number of paths, and the steps in numbers."""
    position = _picked(np.arange(x.size).reshape(x.shape), views)
    if not views or np.size(position) != 1:
        return None
    elements = ElementPaths(info, (x, position.item()))
    if not (count := elements.follow(users)):
        return None
    lines = []
    for element in elements.newest_first():
        contributions, steps = [], []
        for term in sorted(elements.terms[element], key=lambda term: -term.sender[0].serial):
            incoming = elements.gradient(term.sender)
            contributions.append(incoming * term.slope if incoming else 0.0)
            step = ChainStep(incoming, term.slope, contributions[-1], None, [])
            steps.append(f"    {step!s:<30}  through {elements.through(term, element[1])}")
        head = f"{numerator}/{_d(elements.name(element))}"
        gradient = text.number(elements.gradient(element))
        lines += [_sum(head, list(map(text.term, contributions)), gradient, len(contributions)), *steps]
    return count, lines


def _sum(head: str, terms: list[str], gradient: str, paths: int) -> str:
    if paths == 1:
        return f"{head} = {gradient}"
    return f"{head} = {' + '.join(terms)} = {gradient}, where {paths:,} paths meet"


def _base_and_views(info: GraphInfo, x: Value) -> tuple[Value, list[Value]]:
    """`w[0, 1]`, written to ask about it, is a new Value outside the graph. This gives `w` and the steps."""
    views: list[Value] = []
    while x not in info.uses and x is not info.root and x.inputs and x.op in VIEWS:
        x, views = x.inputs[0], [x, *views]
    return x, views


def _picked(array: Operand, views: list[Value]) -> Operand:
    for view in views:
        array = op_of(view).forward(array, **view.options)
    return array


def _subscripted(name: str, views: list[Value]) -> str:
    for view in views:
        name = text.formula(view, [name])
    return name


def _d(name: str) -> str:
    """One half of "dy/dx"."""
    return f"d{name}" if len(name) < 3 else f"d({name})"


def _paths(info: GraphInfo, x: Value) -> tuple[dict[Value, float], Users]:
    """For the nodes from `x` up to the root: how many paths lead to `x`, and who sends them a gradient."""
    paths = {x: 1.0}
    users: Users = {x: []}
    for node in info.nodes:
        if node not in info.gradients:
            continue
        for argnum, needed in enumerate(node.needs_input_grad):
            parent = node.inputs[argnum]
            if needed and parent in paths:
                paths[node] = paths.get(node, 0) + paths[parent]
                users[parent].append((node, argnum))
                users.setdefault(node, [])
    return paths, users


def _step(
    info: GraphInfo, numerator: str, node: Value, uses: list[Edge], max_terms: int, views: list[Value]
) -> list[str]:
    """One node's gradient as a sum, with a line for each of its uses."""
    lines, terms = [], []
    for user, argnum in islice(reversed(uses), max_terms):
        step = info.chain_steps(user)[argnum]
        if views:
            formula = [_subscripted(f"({', '.join(step.formula)})", views)] if step.formula else []
            step = step._replace(contribution=_picked(step.contribution, views), formula=formula)
        terms.append(text.term(step.contribution))
        repeats = len(uses) == 1 and step.contribution.size > 1  # The line above has these numbers.
        shown = ", ".join(step.formula) if repeats and step.formula else str(step)
        lines.append(f"    {shown:<24}  through {info.name(user)} = {info.formula(user)}{step.note}")
    if len(uses) > max_terms:
        terms.append(f"… {len(uses) - max_terms:,} more")
    head = f"{numerator}/{_d(_subscripted(info.name(node), views))}"
    gradient = text.summary(_picked(info.gradients[node], views))
    return [_sum(head, terms, gradient, len(uses)), *lines]


def _why_zero_or_not_finite(info: GraphInfo, x: Value, gradient: Operand, users: Users) -> list[str]:
    """Where a gradient that is zero or not finite became so."""
    if not np.isfinite(gradient).all():
        return [f"\n{finding}" for finding in non_finite_findings(info)[:1]]
    if np.any(info.gradients[x]) or not users[x]:
        return []
    node = x
    while True:  # Climb until a gradient is met. The root's is 1.
        user, argnum = next((use for use in users[node] if np.any(info.gradients[use[0]])), users[node][0])
        if np.any(info.gradients[user]) or user is info.root:
            break
        node = user
    if np.any(info.chain_steps(user)[argnum].contribution):
        return ["", f"It is zero because the contributions to {info.name(node)} cancel."]
    return ["", f"It becomes zero in {info.name(user)} = {info.formula(user)}, at {location(user)}."]
