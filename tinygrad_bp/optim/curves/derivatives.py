"""Three methods of computing a function's residuals and their Jacobian, which `methods_for` tries in turn.

`TracedDerivatives` is the quickest. `RecordedDerivatives` lets Python branch on the parameters. Their base,
`Derivatives`, takes finite differences, and so works on any code.
"""

from collections.abc import Iterator

import numpy as np
from numpy.linalg import norm

from ...autograd import Value
from ...autograd.internals.storage import array_of
from ...autograd.value import leaf
from ...graph.guards.watch import gc_paused
from ...graph.nodes import Graph
from ...graph.trace import trace
from ..damping import EPS
from ..jacobian import Jacobian, Recording, check_size
from .differences import Difference, central_differences
from .function import ResidualFunction
from .local import Blocks
from .runners import runner_for
from .tape import Tape


class Derivatives:
    """By finite differences. `why_inexact` says what rules out exact derivatives."""

    precision = 1e-8  # the relative error of the Jacobian's columns
    is_slow = False  # whether differences would take less time

    def __init__(self, function: ResidualFunction, why_inexact: str | None = None) -> None:
        self.function, self.why_inexact = function, why_inexact
        self._last = b"", np.empty(0)  # the last parameters, and their residuals

    def residuals(self, x: np.ndarray) -> np.ndarray:
        if x.tobytes() != self._last[0]:
            self._last = x.tobytes(), self.function.evaluate(x)
        return self._last[1]

    def blocks(self, x: np.ndarray) -> Blocks:
        middle = self.residuals(x)
        check_size(len(middle), len(x))
        return [np.array([*(d.derivative for d in self.differences(x)), middle])]

    def differences(self, x: np.ndarray) -> list[Difference]:
        bounds = self.function.parameters.bounds
        return central_differences(self.residuals, x, bounds, self.function.rounding)

    def make_nan_safe(self) -> bool:
        """Count 0 × ∞ as 0 from now on. False if that changes nothing."""
        return False

    def discrepancy(self, x: np.ndarray, expected: np.ndarray, term_size: float) -> str | None:
        """How this method misrepresents the function, which gives `expected` at `x`; or None."""
        if not agree(self.function.evaluate(x), expected, term_size):
            raise ValueError(
                "The function gives other numbers each time for the same parameters, so they have no best "
                "values. Draw any random numbers once, outside it."
            )
        return None


class TracedDerivatives(Derivatives):
    """From one trace, whose graph serves for all parameters."""

    precision = 8 * EPS

    def __init__(self, function: ResidualFunction, graph: Graph, passes: int) -> None:
        super().__init__(function)
        self.graph, self.passes, self.nan_safe = graph, passes, False
        self.runner = runner_for(graph, passes, nan_safe=False)
        self.is_slow = _is_scalar_simulation(graph)

    def residuals(self, x: np.ndarray) -> np.ndarray:
        return self.runner.residuals(x)

    def blocks(self, x: np.ndarray) -> Blocks:
        return self.runner.blocks(x)

    def make_nan_safe(self) -> bool:
        if self.nan_safe:
            return False
        self.nan_safe, self.runner = True, runner_for(self.graph, self.passes, nan_safe=True)
        return True

    def discrepancy(self, x: np.ndarray, expected: np.ndarray, term_size: float) -> str | None:
        if agree(self.residuals(x), expected, term_size):
            return None
        return "it gives other numbers when it is traced"


class RecordedDerivatives(Derivatives):
    """Recorded anew at each point, so that Python may branch on the parameters."""

    precision = 8 * EPS
    last_discrepancy: str | None = None

    def blocks(self, x: np.ndarray) -> Blocks:
        try:
            return [self._block(x)]
        except Exception:  # A branch may not take Values. If the fit ends in it, `discrepancy` says so.
            return super().blocks(x)

    @gc_paused()  # as in `_traced`
    def _block(self, x: np.ndarray) -> np.ndarray:
        variable = leaf(x, True)
        result = self.function(variable)
        check_size(result.size, len(x))
        block = np.zeros((len(x) + 1, result.size))
        block[-1] = np.ravel(array_of(result))
        if isinstance(result, Value):
            recording = Recording(result, [variable])
            self.is_slow = _is_scalar_simulation(recording.graph)
            # On few numbers, forward mode costs less than tracing the Jacobian of each new graph.
            if recording.is_built_in and len(x) * result.size < len(recording.results) * 2**12:
                tape = Tape(recording.graph, nan_safe=True)
                results = tape.with_results(recording.inputs, recording.results)
                (tangents,) = tape.tangents(results, [np.eye(len(x))])
                block[:-1] = tangents.reshape(len(x), -1)
            else:
                block[:-1] = Jacobian([variable]).matrix(result).T
        return block

    def discrepancy(self, x: np.ndarray, expected: np.ndarray, term_size: float) -> str | None:
        try:
            block = self._block(x)
        except Exception as error:
            self.last_discrepancy = f"it cannot take Values ({type(error).__name__})"
        else:
            self.last_discrepancy = self._disagreement(x, block, expected, term_size)
        return self.last_discrepancy

    def _disagreement(
        self, x: np.ndarray, block: np.ndarray, expected: np.ndarray, term_size: float
    ) -> str | None:
        term_size = max(term_size, np.nan_to_num(norm(block[:-1], axis=1)) @ abs(x))
        if not agree(block[-1], expected, term_size):
            return "it gives other numbers on Values than on arrays, as when pandas pairs rows by label"
        rounding, bounds = self.function.rounding, self.function.parameters.bounds
        for i, (exact, d) in enumerate(zip(block, self.differences(x))):
            allowed = (
                1e-3 * norm(d.derivative)
                + d.mismatch
                + 100 * rounding * (term_size + norm(expected)) / d.step
            )
            is_fixed = bounds and bounds[0][i] == bounds[1][i]
            if not is_fixed and norm(np.where(np.isfinite(exact), exact - d.derivative, 0)) > allowed:
                name = self.function.parameters.names[i]
                return f"its derivative by {name} disagrees with differences, as after .data or .item()"
        return None


def methods_for(function: ResidualFunction, x: np.ndarray, passes: int) -> Iterator[Derivatives]:
    """The methods that seem to work at `x`. Ask for the next if one has a `discrepancy` later on.

    `passes` is about how many Jacobians will be wanted.
    """
    yield from _traced(function, x, passes)
    if function.mask is not None:  # Only a call on plain arrays shows it, so the first trace may lack it.
        yield from _traced(function, x, passes)
    recorded = RecordedDerivatives(function)
    if not recorded.discrepancy(x, function.evaluate(x), 0.0):
        yield recorded
    yield Derivatives(function, recorded.last_discrepancy)


@gc_paused()  # A long simulation makes many small objects here, none of them garbage.
def _traced(function: ResidualFunction, x: np.ndarray, passes: int) -> list[TracedDerivatives]:
    try:
        graph = trace(lambda x: [function(x).astype(float)], [x], nan_safe=True)
        traced = [] if graph.assigned else [TracedDerivatives(function, graph, passes)]
    except Exception:  # A real error in the function shows later, on real numbers.
        return []
    function.shape = graph.outputs[0].shape
    return traced


def _is_scalar_simulation(graph: Graph) -> bool:
    """Whether it is like a simulation in a Python loop: many steps on single numbers, and few parameters.

    A tangent then costs more than calling the function twice for each parameter.
    """
    return graph.arguments[0].shape[0] <= 10 and sum(not node.shape for node in graph.steps) > 500


def agree(found: np.ndarray, expected: np.ndarray, term_size: float) -> bool:
    if found.shape != expected.shape:
        return False
    if not np.isfinite(size := norm(expected)):
        return np.allclose(found, expected, rtol=1e-7, atol=1e-10 * term_size, equal_nan=True)
    return bool(norm(found - expected) <= 1e-7 * size + 1e-10 * term_size)
