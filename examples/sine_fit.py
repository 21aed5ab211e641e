"""Fit a 1-5-1 network to 21 points of a wavy curve, in three ways from the same starting weights."""

import argparse
import sys
from pathlib import Path

import numpy as np

import tinygrad_bp as bp
from tinygrad_bp import nn, optim

X = np.linspace(-1, 1, 21)
# fmt: off
Y = np.array([-0.9602, -0.5770, -0.0729, 0.3771, 0.6405, 0.6600, 0.4609, 0.1336, -0.2013, -0.4344, -0.5000,
              -0.3930, -0.1647, 0.0988, 0.3072, 0.3960, 0.3449, 0.1816, -0.0312, -0.2189, -0.3201])
# fmt: on
GOAL = 1e-4  # for the sum of squared errors (SSE) over all the points
EPOCHS = 2000  # the textbook's limit
MOMENTUM_EPOCHS, MOMENTUM_SECONDS = 1_000_000, 1.5
INTRODUCTION = f"""\
Fitting a 1-5-1 network (1 input, 5 hidden tanh neurons, 1 output) to 21 points of a wavy curve.
The goal is a sum of squared errors (SSE) below {GOAL:g}. An epoch is one pass over the points.
A neuron subtracts its threshold from its weighted sum, so a threshold is minus a bias.
"""


def network(rng):
    start = nn.init.uniform(-1, 1)
    return nn.Sequential(
        nn.Linear(1, 5, init=start, rng=rng),
        nn.Tanh(),
        nn.Linear(5, 1, init=start, rng=rng),
    )


def classic_rule(seed, epochs, rate):
    """After each point in turn, step down the gradient of ½·error². Our loss has no ½, so halve the rate."""
    model = network(np.random.default_rng(seed))
    rule = optim.SGD(model.parameters(), lr=rate / 2)
    return model, bp.fit(model, X, Y, rule, nn.sse_loss, epochs, GOAL, batch_size=1, shuffle=False)


def with_momentum(seed, epochs, seconds=None):
    """Step down the gradient of all the points together, keeping 98% of the step before."""
    model = network(np.random.default_rng(seed))
    rule = optim.SGD(model.parameters(), lr=0.005, momentum=0.98)
    return model, bp.fit(model, X, Y, rule, nn.sse_loss, epochs, GOAL, time_limit=seconds)


def levenberg_marquardt(seed, epochs, starts=10):
    """Solve for all the weights at once. A rare start stalls in a local minimum."""
    rng = np.random.default_rng(seed)
    runs = []
    for _ in range(starts):
        model = network(rng)
        history = bp.fit(model, X, Y, optim.LevenbergMarquardt(model.parameters()), nn.sse_loss, epochs, GOAL)
        runs.append((model, history))
        # Within a short epoch limit, slow progress is no sign of a local minimum.
        if history.stop_reason == "goal" or (history.stop_reason == "epochs" and epochs < 1000):
            break
        print(f"Levenberg-Marquardt stalled at SSE {history.final_loss:.3g}. Trying new starting weights.")
    return min(runs, key=lambda run: run[1].final_loss)


def report(runs, limits):
    """One column for each run. A threshold is subtracted where a bias is added."""
    columns = []
    for method, (model, history) in runs.items():
        column = {}
        for name, layer in (("hidden", model[0]), ("output", model[2])):
            for kind, numbers in (("weight", layer.weight.data.ravel()), ("threshold", -layer.bias.data)):
                column |= {f"{name} {kind} {i}": f"{number:.4f}" for i, number in enumerate(numbers, 1)}
        column |= {"epoch limit": limits[method], "epochs used": history.epochs}
        column |= {"goal (SSE)": f"{GOAL:g}", "error (SSE)": f"{history.final_loss:.6g}"}
        columns.append(column)
    print(" " * 18 + "".join(f"{name:>22}" for name in runs))
    for label in columns[0]:
        print(f"{label:18}" + "".join(f"{column[label]:>22}" for column in columns))


def verdict(name, history):
    outcome = "met" if history.stop_reason == "goal" else "missed"
    lines = [f"{name}: goal {outcome}, with SSE {history.final_loss:.6g} at epoch {history.epochs}."]
    if outcome == "missed" and name == "classic rule":
        lines.append("It is slow to cross plateaus of the error, where a small gradient gives a small step.")
    if history.stop_reason == "time":
        lines.append(f"It had {MOMENTUM_SECONDS} s. To let it go on, pass --epochs {MOMENTUM_EPOCHS}.")
        if not history.compiled:
            lines.append('After pip install ".[fast]" it is compiled, and hundreds of times as fast.')
    return "\n  ".join(lines)


def plot(runs, out):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    curves, errors = figure.subplots(1, 2)
    fine = np.linspace(-1, 1, 201)
    for name, (model, history) in runs.items():
        curves.plot(
            fine, model(fine).data, label=name, linestyle="--" if name == "Levenberg-Marquardt" else "-"
        )
        errors.loglog(range(1, history.epochs + 1), history.loss)
    curves.plot(X, Y, "k.", label="targets")
    curves.set(title="The fitted curve", xlabel="x", ylabel="y", xticks=X[::5])
    curves.legend(loc="lower right")
    errors.axhline(GOAL, color="black", linestyle=":", label="goal")
    errors.set(title="The error", xlabel="epoch", ylabel="SSE")
    errors.minorticks_off()
    errors.legend(loc="upper right")
    figure.savefig(out / "sine_fit.png")


def draw(model, out):
    bp.draw_network(model, out / "sine_fit_network.svg", inputs=["x"], outputs=["y"])
    # The gradients that one point sends back through the trained network.
    loss = nn.sse_loss(model(bp.Value(X[:1], name="x", requires_grad=False)), Y[:1])
    loss.backward()
    bp.draw(loss, out / "sine_fit_graph.svg")


def save_pictures(out, *drawings):
    """Draw whatever the installed packages allow."""
    note = f"The pictures are in {out.resolve()}"
    for drawing in drawings:
        try:
            out.mkdir(parents=True, exist_ok=True)
            drawing()
        except ImportError:
            note = 'The pictures need matplotlib and Graphviz: pip install ".[plot]"'
        except OSError as error:
            sys.exit(f"Cannot write the pictures ({error}). Choose another folder with --out.")
    print(f"\n{note}\n")


def options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--optimizer",
        choices=["classic", "momentum", "lm", "both", "all"],
        default="all",
        help="what to run; both is classic and lm",
    )
    parser.add_argument("--seed", type=int, default=0, help="picks the starting weights")
    parser.add_argument(
        "--epochs",
        type=int,
        default=argparse.SUPPRESS,
        help=f"the epoch limit (default: {EPOCHS}; momentum: {MOMENTUM_EPOCHS} or {MOMENTUM_SECONDS} s)",
    )
    parser.add_argument("--rate", type=float, default=0.01, help="the classic rule's learning rate")
    parser.add_argument("--out", type=Path, default="out", help="the folder for the pictures")
    args = parser.parse_args(namespace=argparse.Namespace(epochs=None))
    if args.seed < 0:
        parser.error("--seed must be 0 or more")
    if args.epochs is not None and args.epochs < 1:
        parser.error("--epochs must be 1 or more")
    if not 0 < args.rate < np.inf:
        parser.error("--rate must be a finite number above 0")
    return args


def main():
    args, runs = options(), {}
    print(INTRODUCTION)
    epochs, momentum_epochs = args.epochs or EPOCHS, args.epochs or MOMENTUM_EPOCHS
    if args.optimizer in ("classic", "both", "all"):
        try:
            runs["classic rule"] = classic_rule(args.seed, epochs, args.rate)
        except bp.DivergenceError as error:
            sys.exit(f"The classic rule diverged in epoch {error.history.epochs + 1}. Try a lower --rate.")
    if args.optimizer in ("momentum", "all"):
        seconds = None if args.epochs else MOMENTUM_SECONDS
        runs["SGD with momentum"] = with_momentum(args.seed, momentum_epochs, seconds)
    if args.optimizer in ("lm", "both", "all"):
        runs["Levenberg-Marquardt"] = levenberg_marquardt(args.seed, epochs)
    report(runs, dict.fromkeys(runs, epochs) | {"SGD with momentum": momentum_epochs})

    last_model, _ = list(runs.values())[-1]
    save_pictures(args.out, lambda: plot(runs, args.out), lambda: draw(last_model, args.out))
    for name, (_, history) in runs.items():
        print(verdict(name, history))


if __name__ == "__main__":
    main()
