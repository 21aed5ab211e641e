"""One fit for each item: together in batches where the function can be traced, and otherwise in a loop."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...extras import is_interactive
from ...graph.nodes import Node
from ...graph.trace import trace
from . import steps as rules
from .convergence import MINIMUM, ZERO, Verdict, first_order_tests, last_step
from .derivatives import agree
from .function import MISSING_DATA, is_masked
from .items import Items
from .lockstep import Descent, Models, Objectives
from .losses import MOST_RESCALINGS, has_settled, noise_scale
from .one_fit import USUAL_PASSES, Progress, Settings, StartError, fit
from .runners import MappedRunner
from .solution import Solution, cost_and_variance, count_measurements
from .solutions import Solutions

BATCH = 2**19  # numbers in the residuals and JᵀJ of the items that step together

CANNOT_START = Verdict(
    "its residuals, sigma or start are not valid numbers, or all its points are left out",
    f"Keep sigma positive, and start within the bounds. {MISSING_DATA}",
)


def fit_each(items: Items, settings: Settings) -> tuple[Solutions, str | None]:
    """The solutions, and a warning if any needs one."""
    fits = _Fits(items, settings)
    if not fits.run_together():
        fits = _Fits(items, settings)
        for i in _with_progress_bar(items.count):
            fits.run_alone(i)
    return fits.solutions, fits.warning()


def _with_progress_bar(count: int) -> Iterator[int]:
    from tqdm import tqdm

    return iter(tqdm(range(count), unit="fit", delay=1, disable=not is_interactive()))


class _Fits:
    """Fills in the `solutions`. An item that is never filled in is one that cannot start."""

    def __init__(self, items: Items, settings: Settings) -> None:
        self.items, self.settings = items, settings
        self.solutions = Solutions(items.parameters, items.count, items.shape, items.sigma is not None)
        self.solutions.stop_reason.fill(CANNOT_START.reason)
        self.remedies = {CANNOT_START.reason: CANNOT_START.remedy}

    def run_alone(self, i: int, progress: Progress | None = None) -> Solution | None:
        if not self.items.can_start(np.array([i]))[0]:
            return None
        function = self.items.function(i)
        try:
            solution, verdict = fit(function, self.settings, progress)
        except (ValueError, ArithmeticError) as error:
            if function.has_succeeded and not isinstance(error, StartError):
                raise  # The fault is the function's, not this item's.
            return None
        if np.shape(solution.residuals) != self.items.shape:
            raise ValueError(
                f"Item {i} has residuals of shape {np.shape(solution.residuals)}, but an earlier one has "
                f"{self.items.shape}. To leave points out, mask them in the data with np.ma.masked_where."
            )
        self.solutions._put(i, solution)
        self.remedies[verdict.reason] = verdict.remedy
        return solution

    def run_together(self) -> bool:
        """False if the function cannot be traced, or gives other numbers when it is."""
        items, width = self.items, len(self.items.parameters.start)
        examples = [items.parameters.start, *(Node(t.shape[1:], _filled(t[:1]).dtype) for t in items.data)]
        try:
            graph = trace(items.unweighted, examples, nan_safe=True)
            runner = MappedRunner(graph, USUAL_PASSES * items.count)
        except Exception:  # A real error in the function shows in the loop, on real numbers.
            return False
        if graph.assigned:
            return False
        height = max(BATCH // (items.size + width**2), 1)
        for rows in np.array_split(np.arange(items.count), math.ceil(items.count / height)):
            rows = rows[items.can_start(rows)]
            if len(rows) and not self._run_batch(self._objectives(runner, rows), rows):
                return False
        return True

    def _objectives(self, runner: MappedRunner, rows: np.ndarray) -> Objectives:
        items, bounds = self.items, self.items.parameters.bounds
        data = [table[rows] for table in items.data]
        weights = None if items.sigma is None else 1 / items.sigma[rows].reshape(len(rows), -1)
        columns = (bounds[0][:, None], bounds[1][:, None]) if bounds else None
        objectives = Objectives(runner, columns, list(map(_filled, data)), weights, np.arange(len(rows)))
        if any(map(is_masked, data)):  # The residuals that masked numbers spoil are left out.
            filled = replace(objectives, data=[_filled(table, 1) for table in data])
            spoiled, whole = (np.isnan(o.evaluate(items.starts[rows].T)[1]) for o in (objectives, filled))
            objectives.weights = np.where(spoiled & ~whole, 0.0, 1 if weights is None else weights)
        return objectives

    def _trace_agrees(self, squares: Objectives, local: Models, rows: np.ndarray) -> bool:
        """Whether the trace gives what the function does on plain arrays.

        It tries the first item, the last, and the one with most masked points: to the trace those are NaN,
        which a comparison would lose.
        """
        masked = [table[rows].reshape(len(rows), -1) for table in self.items.data if is_masked(table)]
        most_masked = np.argmax(sum(np.ma.count_masked(table, axis=1) for table in masked))
        tried = np.array(sorted({0, len(rows) - 1, int(most_masked)}))
        for k, found in zip(tried, squares[tried].evaluate(local.x[:, tried])[1]):
            expected = self.items.function(rows[k]).evaluate(local.x[:, k])
            if not agree(found, expected, np.nan_to_num(local.term_size[k])):
                return False
        return True

    def _run_batch(self, squares: Objectives, rows: np.ndarray) -> bool:
        start = squares.linearise(self.items.starts[rows].T)
        if not self._trace_agrees(squares, start, rows):
            return False
        usable = np.flatnonzero(np.isfinite(start.cost))
        if not len(usable):
            return True
        squares, start, rows = squares[usable], start[usable], rows[usable]
        far = np.flatnonzero(rules.may_be_far_off(start))
        if len(far):
            rescaled = squares[far].linearise(rules.with_amplitudes_rescaled(squares[far], start[far]))
            finite = np.flatnonzero(rescaled.is_finite)
            start[far[finite]] = rescaled[finite]
        objectives, x, steps = self._search(squares, start)
        local = objectives.linearise(x)
        if not self._trace_agrees(squares, local, rows):
            return False
        is_done = self._finish(objectives, local, start, steps, rows)
        self._finish_alone(rows[~is_done], x.T[~is_done], steps[~is_done])
        return True

    def _search(self, squares: Objectives, start: Models) -> tuple[Objectives, np.ndarray, np.ndarray]:
        """As `one_fit._search`. Returns the objectives under their loss, the parameters and the steps."""
        settings, going = self.settings, np.arange(len(squares.rows))
        x, steps = start.x.copy(), np.zeros(len(going), int)
        is_linear = rules.small_amplitudes(squares, start)
        if settings.finds_scale:
            scale = self._scale_at(squares, x)
        else:
            scale = np.full(len(going), settings.f_scale or 1.0)
        for _ in range(MOST_RESCALINGS):
            objectives = replace(squares[going], loss=settings.robust_loss(scale[going]))
            local = objectives.linearise(x[:, going]) if objectives.loss else start
            descent = Descent(objectives, local, is_linear[:, going], settings.max_steps - steps[going])
            x[:, going], taken = descent.run()
            steps[going] += taken
            if not settings.finds_scale:
                break
            new_scale = self._scale_at(squares[going], x[:, going])
            is_moving = ~has_settled(new_scale, scale[going])
            going = going[is_moving]
            scale[going] = new_scale[is_moving]
            if not len(going):
                break
        return replace(squares, loss=settings.robust_loss(scale)), x, steps

    def _scale_at(self, squares: Objectives, x: np.ndarray) -> np.ndarray:
        residuals, counts = _measured(squares, x)
        degrees_of_freedom = counts - self.items.parameters.is_variable.sum()
        return noise_scale(residuals, degrees_of_freedom, squares.linearise(x).term_size)

    def _finish(
        self, objectives: Objectives, local: Models, start: Models, steps: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        """Fill in the fits that are plainly at a minimum, with every error finite. Returns which they are."""
        is_zero, _, is_minimum = first_order_tests(local, start)
        squares, x = replace(objectives, loss=None), last_step(local)
        is_variable, has_sigma = self.items.parameters.is_variable, self.items.sigma is not None
        plain = squares.linearise(x) if objectives.loss else local
        root = plain.inverse_root(is_variable[:, None]).transpose(2, 0, 1)
        has_effect = (plain.curvature[is_variable] > 0).all(0)
        is_done = (is_zero | is_minimum) & np.isfinite(root[:, 0, 0]) & has_effect
        residuals, counts = _measured(squares, x)
        degrees_of_freedom = counts - is_variable.sum()
        cost, variance = cost_and_variance(residuals, counts, degrees_of_freedom, objectives.loss, has_sigma)
        root = root[is_done] * np.sqrt(variance[is_done])[:, None, None]
        solutions, done = self.solutions, rows[is_done]
        solutions._vector[done], solutions._roots[done] = x.T[is_done], root
        solutions.covariance[done] = root @ root.transpose(0, 2, 1)
        solutions.residuals[done] = residuals[is_done].reshape(-1, *self.items.shape)
        solutions.cost[done], solutions.degrees_of_freedom[done] = cost[is_done], degrees_of_freedom[is_done]
        solutions.steps[done], solutions.converged[done] = steps[is_done], True
        solutions.stop_reason[done] = MINIMUM.reason
        solutions.stop_reason[rows[is_done & is_zero]] = ZERO.reason
        return is_done

    def _finish_alone(self, rows: np.ndarray, x: np.ndarray, steps: np.ndarray) -> None:
        items, seen = self.items, dict[bytes, Solution | None]()
        tables = [items.starts, *items.data, *([] if items.sigma is None else [items.sigma])]
        for i, progress in zip(rows, map(Progress, x, steps.tolist())):
            # The blank parts of an image are one problem, many times over.
            key = b"".join(_filled(table[i : i + 1]).tobytes() for table in tables)
            if key not in seen:
                seen[key] = self.run_alone(i, progress)
            elif solution := seen[key]:
                self.solutions._put(i, solution)

    def warning(self) -> str | None:
        solutions, sentences = self.solutions, []
        if len(failed := np.flatnonzero(~solutions.converged)):
            reason = Counter(solutions.stop_reason[failed]).most_common(1)[0][0]
            example = failed[np.argmax(solutions.stop_reason[failed] == reason)]
            sentences.append(
                f"{len(failed)} of {len(solutions)} fits have not converged; see .converged and "
                f".stop_reason. Item {example} stopped because {reason}. {self.remedies[reason]}"
            )
        undetermined = np.flatnonzero(solutions.converged & np.isinf(solutions.covariance).any((1, 2)))
        if len(undetermined):
            sentences.append(
                f"In {len(undetermined)} converged fit(s), such as item {undetermined[0]}, the data do not "
                "determine every parameter; see the .standard_errors of inf."
            )
        return f"least_squares: {' '.join(sentences)}" if sentences else None


def _measured(squares: Objectives, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each fit's residuals, and how many of them are measurements."""
    residuals = squares.evaluate(x)[1]
    counts, with_zeros = np.full(len(residuals), residuals.shape[1]), np.flatnonzero(~residuals.all(1))
    for fits, blocks in squares[with_zeros].blocks(x[:, with_zeros]):
        counts[with_zeros[fits]] = count_measurements(blocks)
    return residuals, counts


def _filled(table: np.ndarray, value: float = np.nan) -> np.ndarray:
    return np.ma.filled(table.astype(float), value) if is_masked(table) else table
