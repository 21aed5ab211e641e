"""Recover the rates of the reactions A → B and 2 B → C from noisy measurements of all three."""

import argparse
import sys
from pathlib import Path

import numpy as np

import tinygrad_bp as bp

TRUTH = {"k1": 0.8, "k2": 0.45, "a0": 2.0}  # per minute; litres per mole and minute; moles per litre
END, STEPS = 10.0, 200


def slopes(amounts, p):
    forming, pairing = p["k1"] * amounts[0], p["k2"] * amounts[1] ** 2
    return np.stack([-forming, forming - 2 * pairing, pairing])


def concentrations(p, times):
    """A row of A, B and C for each time, by the classic Runge-Kutta method."""
    h = END / STEPS

    def step(amounts, _):
        first = slopes(amounts, p)
        second = slopes(amounts + h / 2 * first, p)
        third = slopes(amounts + h / 2 * second, p)
        fourth = slopes(amounts + h * third, p)
        return amounts + h / 6 * (first + 2 * second + 2 * third + fourth), amounts

    _, path = bp.scan(step, p["a0"] * np.array([1.0, 0, 0]), None, length=STEPS + 1)
    grid = np.linspace(0, END, STEPS + 1)
    return np.stack([np.interp(times, grid, path[:, i]) for i in range(3)], axis=1)


def plot(result, times, measured, noise, out):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 5.5), layout="constrained")
    top = bp.plot_fit(result, concentrations, times, measured, noise, figure.subplots(), labels="ABC")
    top.set(title="A → B,  2 B → C", ylabel="moles per litre")
    figure.axes[1].set_xlabel("minutes")
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "fit_ode.png")


def options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0, help="picks the noise")
    parser.add_argument("--noise", type=float, default=0.08, help="its standard deviation")
    parser.add_argument("--out", type=Path, default="out", help="the folder for the picture")
    args = parser.parse_args()
    if args.seed < 0 or not 0 < args.noise <= 1:
        parser.error("--seed must be 0 or more, and --noise above 0 and at most 1")
    return args


def main():
    args = options()
    times = np.linspace(0, END, 15)
    measured = np.random.default_rng(args.seed).normal(concentrations(TRUTH, times), args.noise)

    start = {"k1": 0.2, "k2": 1.0, "a0": 1.0}
    result = bp.least_squares(
        lambda p: concentrations(p, times) - measured, start, sigma=args.noise, bounds=(0, np.inf)
    )
    print(result)
    print("The true values:", ", ".join(f"{name} = {value:g}" for name, value in TRUTH.items()))
    print(
        "Half of A is gone after {:.3f} ± {:.3f} minutes.".format(
            *result.derived(lambda p: np.log(2) / p["k1"])
        )
    )
    try:
        plot(result, times, measured, args.noise, args.out)
        print(f"The picture is in {args.out.resolve()}")
    except ImportError:
        print('The picture needs matplotlib: pip install ".[plot]"')
    except OSError as error:
        sys.exit(f"Cannot write the picture ({error}). Choose another folder with --out.")


if __name__ == "__main__":
    main()
