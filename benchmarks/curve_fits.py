"""`least_squares` beside SciPy and optimistix. The NIST rows need the reference data in TINYGRAD_BP_DATA."""

import runpy
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from harness import Contestant, Row, Task, compare, ours, race, seconds_for
from textbook_curves import FIRST_DOZEN, SECOND_DOZEN, samples, starts

NIST = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "optim" / "nist.py"))
TIGHT = {"jac": "cs", "max_nfev": 10_000, "ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
SCIPY_SETTINGS = {
    "SciPy": {},
    "SciPy, tuned": TIGHT,
    "SciPy, tuned, x_scale": TIGHT | {"x_scale": "jac"},
    "SciPy, tuned, MINPACK": TIGHT | {"method": "lm", "x_scale": "jac"},
}


def gaussian(x, height, centre, width, floor, xp=np):
    return height * xp.exp(-0.5 * ((x - centre) / width) ** 2) + floor


def peak(points, xp=np, scan=None):
    x = np.linspace(-5, 5, points)
    y = np.random.default_rng(0).normal(gaussian(x, 3, 0.5, 1.2, 0.3), 0.1)
    return (lambda p, data: gaussian(data[0], *p, xp=xp) - data[1]), np.array([2.0, 0, 1, 0]), (x, y)


def in_python(step, state, _, length):
    """`scan` for a pair of numbers, as one would write it for SciPy."""
    rows = []
    for _ in range(length):
        state = step(state, None)[0]
        rows.append(state)
    return state, [np.stack(column) for column in zip(*rows)]


def populations(p, steps, xp, scan):
    """Lotka and Volterra's prey and predators, by the classic Runge-Kutta method."""
    h = 10 / steps

    def slopes(x, y):
        return p[0] * x - p[1] * x * y, p[2] * x * y - p[3] * y

    def step(state, _):
        x, y = state
        x1, y1 = slopes(x, y)
        x2, y2 = slopes(x + h / 2 * x1, y + h / 2 * y1)
        x3, y3 = slopes(x + h / 2 * x2, y + h / 2 * y2)
        x4, y4 = slopes(x + h * x3, y + h * y3)
        state = x + h / 6 * (x1 + 2 * x2 + 2 * x3 + x4), y + h / 6 * (y1 + 2 * y2 + 2 * y3 + y4)
        return state, state

    return xp.concatenate(scan(step, (10.0, 5.0), None, length=steps)[1])


def ode(steps, xp=np, scan=in_python):
    seen = np.random.default_rng(0).normal(populations([1.1, 0.4, 0.1, 0.4], steps, np, in_python), 0.1)
    return (lambda p, seen: populations(p, steps, xp, scan) - seen), np.array([1, 0.5, 0.12, 0.35]), seen


def recurrence(steps):
    pushes, noise = np.random.default_rng(0).normal(size=(2, steps))

    def simulated(p):
        y = [0.0]
        for u in pushes:
            y.append(p[0] * y[-1] + p[1] * u)
        return np.stack(y[1:])

    return (lambda p, seen: simulated(p) - seen), np.array([0.5, 0.5]), simulated([0.9, 0.3]) + 0.01 * noise


def task(fit):
    """The peers stop sooner than we do, so the answers that must agree are rounded."""
    return Task(fit, lambda: np.round(np.asarray(fit()), 3))


def our_fit(problem, size, scanned=False):
    from tinygrad_bp import least_squares, scan

    residuals, start, data = problem(size, scan=scan) if scanned else problem(size)
    return task(lambda: least_squares(lambda p: residuals(p, data), start).x)


def scipy_fit(problem, size, method):
    from scipy import optimize

    residuals, start, data = problem(size)
    if method == "curve_fit":
        return task(lambda: optimize.curve_fit(gaussian, *data, start)[0])
    if method == "leastsq":
        return task(lambda: optimize.leastsq(residuals, start, (data,))[0])
    return task(lambda: optimize.least_squares(residuals, start, args=(data,)).x)


def optimistix_fit(problem, size):
    import jax
    import optimistix

    jax.config.update("jax_enable_x64", True)
    residuals, start, data = problem(size, jax.numpy, jax.lax.scan)
    solver = optimistix.LevenbergMarquardt(rtol=1e-8, atol=1e-8)
    return task(lambda: np.asarray(optimistix.least_squares(residuals, solver, start, data).value))


def scipy(problem, size):
    return [Contestant("SciPy", scipy_fit, problem, size, "least_squares")] + [
        Contestant("SciPy, leastsq", scipy_fit, problem, size, "leastsq", one_thread=one)
        for one in (False, True)
    ]


def first_calls(job, problem, size):
    us = ours(our_fit, problem, size, True)
    yield compare(job, us, *scipy(problem, size), target=2, cold=True, turns=1)
    peer = Contestant("JAX, optimistix", optimistix_fit, problem, size)
    yield compare(job, us, peer, target=5, cold=True)


def nist_fits(solver):
    """How many of the 54 fits the solver misses at 6 digits, and its best seconds for them all."""
    runs = [(problem, start) for problem in map(NIST["load"], NIST["MODELS"]) for start in problem.starts]

    @np.errstate(all="ignore")
    def missed():
        answers = ((solver(problem.residuals, start).x, problem.certified) for problem, start in runs)
        return sum(not np.allclose(found, certified, rtol=1e-6, atol=0) for found, certified in answers)

    return missed(), min(seconds_for(missed) for _ in range(3))


def our_nist_fits():
    from tinygrad_bp import least_squares

    return nist_fits(least_squares)


def scipy_nist_fits(settings):
    from scipy.optimize import least_squares

    return nist_fits(partial(least_squares, **settings))


def nist_rows():
    missed, seconds = ours(our_nist_fits).result()
    for name, settings in SCIPY_SETTINGS.items():  # A row each, since they trade digits for time.
        they_missed, theirs = Contestant(name, scipy_nist_fits, settings).result()
        job = f"54 NIST fits, {54 - missed} to 6 digits (the peer: {54 - they_missed})"
        yield Row(job, seconds, name, theirs, target=1 if settings else None)


def decay(x, height, rate, floor):
    return height * np.exp(-rate * x) + floor


def many(formula):
    """20,000 noisy curves of 40 points, and a start for them all."""
    low, high, start = {
        decay: ([2, 0.5, 0], [8, 2, 1], [1, 1, 1]),
        gaussian: ([2, 1.5, 0.3, 0], [8, 3.5, 0.8, 1], [4, 2.5, 1, 0]),
    }[formula]
    x, rng = np.linspace(0, 5, 40), np.random.default_rng(0)
    truths = rng.uniform(low, high, (20_000, len(start)))
    return x, rng.normal(formula(x, *truths.T[..., None]), 0.1), start


def our_many_fits(formula):
    from tinygrad_bp import least_squares

    x, curves, start = many(formula)
    return Task(lambda: least_squares(lambda p, y: formula(x, *p) - y, start, each=curves))


def scipy_many_fits(formula):
    from scipy.optimize import curve_fit

    x, curves, start = many(formula)
    return Task(lambda: [curve_fit(formula, x, y, start) for y in curves])


def our_answer(formula, x, y, start, bounds):
    from tinygrad_bp import least_squares

    return least_squares(lambda p: formula(x, *p) - y, start, bounds=bounds).x


def scipy_answer(formula, x, y, start, bounds):
    from scipy.optimize import curve_fit

    return curve_fit(formula, x, y, start, bounds=bounds)[0]


def textbook_costs(answer, name):
    """The costs reached, by sample, by bounds and by start. The last start is the typical parameters."""
    curve, rng = (FIRST_DOZEN | SECOND_DOZEN)[name], np.random.default_rng(0)

    def cost(x, y, start, bounds):
        try:
            return ((curve.formula(x, *answer(curve.formula, x, y, start, bounds)) - y) ** 2).sum()
        except (RuntimeError, ValueError):  # It gave up, or could not start.
            return np.inf

    with warnings.catch_warnings(action="ignore"):
        trials = [(x, y, starts(curve, rng)) for x, y in samples(curve, rng)]
        costs = [[[cost(x, y, s, bounds) for s in some] for bounds in curve.bounds] for x, y, some in trials]
    return np.nan_to_num(costs, nan=np.inf)


def success_rows():
    """How often each solver reaches the least cost that either finds from any start."""
    for name in FIRST_DOZEN | SECOND_DOZEN:
        peer = Contestant("SciPy, curve_fit", textbook_costs, scipy_answer, name)
        costs = np.array([ours(textbook_costs, our_answer, name).result(), peer.result()])
        is_best = (costs <= 1.0001 * costs.min((0, 3), keepdims=True))[..., :-1]
        reached, they_reached = is_best.sum((1, 2, 3))
        tries = is_best[0].size
        job = f"{name}: tries for each best fit ({reached} of {tries}; the peer: {they_reached})"
        yield Row(job, tries / reached, peer.name, tries / they_reached, "", target=1)


def rows():
    peer = Contestant("SciPy, curve_fit", scipy_fit, peak, 100, "curve_fit")
    yield compare("Gaussian, 100 points", ours(our_fit, peak, 100), peer, target=1 / 4)
    yield from first_calls("Gaussian, 1,000,000 points, first call", peak, 1_000_000)
    yield from first_calls("Lotka-Volterra by `scan`, 1,000 steps, first call", ode, 1000)
    for job, problem, size in (("Lotka-Volterra", ode, 200), ("A recurrence", recurrence, 500)):
        us = ours(our_fit, problem, size)
        yield compare(f"{job} in a Python loop, {size} steps", us, *scipy(problem, size), target=1 / 10)
    long, short = race(ours(our_fit, recurrence, 5000), ours(our_fit, recurrence, 500), turns=1)
    yield Row("A recurrence in a Python loop, 5,000 steps", long, "10 × 500 steps", 10 * short, target=2 / 3)
    for formula, job in ((decay, "decays"), (gaussian, "Gaussians")):
        peer = Contestant("SciPy, a loop over curve_fit", scipy_many_fits, formula)
        us = ours(our_many_fits, formula)
        yield compare(f"20,000 {job} of 40 points, first call", us, peer, target=10, cold=True)
    yield from success_rows()
    if NIST["FOLDER"]:
        yield from nist_rows()
