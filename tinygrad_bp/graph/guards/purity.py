"""Tracing a function only if it is pure, and saying why it is not."""

from collections.abc import Callable, Sequence
from typing import Any

from ...autograd import TraceError
from ..nodes import Graph, are_alike
from ..trace import evaluated
from .state import Guards
from .watch import DRAWS, Watch


class Impure(TraceError):
    """A function does something besides computing its result, which its trace would not repeat."""


def pure_trace(make: Callable[[], Graph], roots: Sequence[Any], name: str) -> tuple[Graph, Guards]:
    """The graph that `make` traces from the `roots`, and the guards under which it holds; or an Impure error.

    A first call may do more than later ones, as when it fills a cache. A second trace then decides.
    """
    first = Watch(*roots)
    graph = _traced(first, make, name)
    if not (first.effects or first.unseen):
        return graph, first.guards.finish()
    second = Watch(*roots)
    again = _traced(second, make, name)
    if second.effects:
        raise _refusal(name, second.effects[0])
    # The first trace takes the weights of a layer that it made itself for constants, so there they differ.
    if second.guards.values.keys() <= first.guards.values.keys() and not are_alike(graph, again):
        raise Impure(
            f"{name} {first.unseen or first.effects[0]}, and does not compute the same at its next call. "
            "If only the first call differs, make that one in plain Python. Otherwise pass in what varies."
        )
    return again, second.guards.finish()


def _traced(watch: Watch, make: Callable[[], Graph], name: str) -> Graph:
    stored = None
    try:
        graph = watch.run(make)
    finally:
        # A tracer in the place of a running mean would lose it, so it gets the numbers that it stands for.
        for space, key in watch.guards.rebound():
            if (numbers := evaluated(space.get(key))) is not None:
                space[key], stored = numbers, key
    if stored:
        raise _refusal(name, watch.at_line_of(stored, f"changes `{stored}`"))
    return graph


def _refusal(name: str, effect: str) -> Impure:
    remedy = "Do that outside the function, and pass in or return what it needs."
    if effect.startswith(DRAWS):
        remedy = (
            "Draw with bp.rand, bp.randn or bp.randint, or pass the numbers as an argument. "
            "Make layers, such as nn.Dropout, beforehand."
        )
    elif effect.startswith("changes"):
        remedy += " Or keep it in a Value(..., requires_grad=False) made beforehand, and set its .data."
    return Impure(f"{name} {effect}, which would stop once it is compiled. {remedy}")
