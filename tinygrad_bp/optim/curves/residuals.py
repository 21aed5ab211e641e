"""Three ways to the residuals and their Jacobian, from the quickest to the one that always works."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...autograd import Value
from ...autograd.internals.storage import array_of
from ...autograd.value import leaf
from ...graph.nodes import Graph
from ...graph.trace import trace
from ..damping import EPS
from ..jacobian import Jacobian, Recording, check_size
from .differences import Difference, differences, norm
from .function import Function
from .local import Blocks
from .runners import runner_for
from .tape import Tape


class Residuals:
    """By differences. `why` says what rules out exact derivatives."""

    precision = 1e-8  # of the Jacobian's columns
    is_slow = False  # whether differences would take less time

    def __init__(self, function: Function, why: str | None = None) -> None:
        self.function, self.why = function, why
        self._last: tuple[bytes, Any] = b"", None

    def values(self, x: np.ndarray) -> np.ndarray:
        if x.tobytes() != self._last[0]:
            self._last = x.tobytes(), self.function.numbers(x)
        return self._last[1]

    def blocks(self, x: np.ndarray) -> Blocks:
        middle = self.values(x)
        check_size(len(middle), len(x))
        return [np.array([*(d.slopes for d in self.differences(x)), middle])]

    def differences(self, x: np.ndarray) -> list[Difference]:
        bounds = self.function.parameters.bounds
        return differences(self.values, x, self.values(x), bounds, self.function.rounding)

    def take_care(self) -> bool:
        """Count 0 × ∞ as 0 from now on. False if that changes nothing."""
        return False

    def fault(self, x: np.ndarray, true: np.ndarray, signal: float) -> str | None:
        """How this way misrepresents the function, which gives `true` at `x`. `signal` is its terms' size."""
        if not _agree(self.function.numbers(x), true, signal):
            raise ValueError(
                "The function gives other numbers each time for the same parameters, so they have no best "
                "values. Draw any random numbers once, outside it."
            )
        return None


class Traced(Residuals):
    """From one trace, whose graph serves for all parameters."""

    precision = 8 * EPS

    def __init__(self, function: Function, graph: Graph, passes: int) -> None:
        super().__init__(function)
        self.graph, self.passes, self.nan_safe = graph, passes, False
        self.runner = runner_for(graph, passes, nan_safe=False)
        self.is_slow = _is_long_and_thin(graph)

    def values(self, x: np.ndarray) -> np.ndarray:
        return self.runner.values(x)

    def blocks(self, x: np.ndarray) -> Blocks:
        return self.runner.blocks(x)

    def take_care(self) -> bool:
        if self.nan_safe:
            return False
        self.nan_safe, self.runner = True, runner_for(self.graph, self.passes, nan_safe=True)
        return True

    def fault(self, x: np.ndarray, true: np.ndarray, signal: float) -> str | None:
        return None if _agree(self.values(x), true, signal) else "it gives other numbers when it is traced"


class Recorded(Residuals):
    """Recorded anew at each point, so that Python may branch on the parameters."""

    precision = 8 * EPS
    last_fault: str | None = None

    def blocks(self, x: np.ndarray) -> Blocks:
        try:
            return [self._block(x)]
        except Exception:  # A branch may not take Values. If the fit ends in it, `fault` says so.
            return super().blocks(x)

    def _block(self, x: np.ndarray) -> np.ndarray:
        variable = leaf(x, True)
        result = self.function(variable)
        check_size(result.size, len(x))
        block = np.zeros((len(x) + 1, result.size))
        block[-1] = np.ravel(array_of(result))
        if isinstance(result, Value):
            recording = Recording(result, [variable])
            self.is_slow = _is_long_and_thin(recording.graph)
            if recording.is_all_ours and len(x) * result.size < len(recording.results) * 2**12:
                tape = Tape(recording.graph, nan_safe=True)
                (slopes,) = tape.tangents(tape.given(recording.numbers, recording.results), [np.eye(len(x))])
                block[:-1] = slopes.reshape(len(x), -1)
            else:
                block[:-1] = Jacobian([variable]).matrix(result).T
        return block

    def fault(self, x: np.ndarray, true: np.ndarray, signal: float) -> str | None:
        try:
            block = self._block(x)
        except Exception as error:
            self.last_fault = f"it cannot take Values ({type(error).__name__})"
        else:
            self.last_fault = self._disagreement(x, block, true, signal)
        return self.last_fault

    def _disagreement(self, x: np.ndarray, block: np.ndarray, true: np.ndarray, signal: float) -> str | None:
        signal = max(signal, np.nan_to_num(norm(block[:-1], axis=1)) @ abs(x))
        if not _agree(block[-1], true, signal):
            return "it gives other numbers on Values than on arrays, as when pandas pairs rows by label"
        rounding, bounds = self.function.rounding, self.function.parameters.bounds
        for i, (exact, d) in enumerate(zip(block, self.differences(x))):
            allowed = 1e-3 * norm(d.slopes) + d.bend + 100 * rounding * (signal + norm(true)) / d.step
            is_fixed = bounds and bounds[0][i] == bounds[1][i]
            if not is_fixed and norm(np.where(np.isfinite(exact), exact - d.slopes, 0)) > allowed:
                name = self.function.parameters.names[i]
                return f"its derivative by {name} disagrees with differences, as after .data or .item()"
        return None


def ways_for(function: Function, x: np.ndarray, passes: int) -> Iterator[Residuals]:
    """The ways that seem to work at `x`. Ask for the next if one has a `fault` later on.

    `passes` is about how many Jacobians will be wanted.
    """
    try:
        graph = trace(lambda x: [function(x).astype(float)], [x], nan_safe=True)
        traced = None if graph.assigned else Traced(function, graph, passes)
    except Exception:  # A real fault in the function shows below, on real numbers.
        traced = None
    if traced:
        function.shape = graph.outputs[0].shape
        yield traced
    recorded = Recorded(function)
    if not recorded.fault(x, function.numbers(x), 0.0):
        yield recorded
    yield Residuals(function, recorded.last_fault)


def _is_long_and_thin(graph: Graph) -> bool:
    """Whether it is like a simulation in a Python loop: many steps on single numbers, and few parameters.

    A tangent then costs more than calling the function twice for each parameter.
    """
    return graph.arguments[0].shape[0] <= 10 and sum(not node.shape for node in graph.steps) > 500


def _agree(found: np.ndarray, true: np.ndarray, signal: float) -> bool:
    if found.shape != true.shape:
        return False
    if not np.isfinite(size := norm(true)):
        return np.allclose(found, true, rtol=1e-7, atol=1e-10 * signal, equal_nan=True)
    return bool(norm(found - true) <= 1e-7 * size + 1e-10 * signal)
