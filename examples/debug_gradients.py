"""Find and fix classic faults: a NaN in the gradient, a gradient that vanishes, and slips in a loop."""

import argparse
import sys
from pathlib import Path

import numpy as np

import tinygrad_bp as bp
from tinygrad_bp import Value, nn, optim

TOWNS = np.array([[0.0, 0.0], [4.0, 0.0], [0.0, 3.0]])
X = np.linspace(-1, 1, 41)
Y = np.sin(3 * X)


def travel(depot, margin):
    """The total distance from a depot to the towns."""
    squares = ((depot - TOWNS) ** 2).sum(axis=1)
    return np.sqrt(squares + margin).sum()


def a_nan():
    print("1. Where should a depot go? We start it in the first town.\n")
    depot = Value([0.0, 0.0], name="depot")
    broken = travel(depot, margin=0)
    broken.backward()
    print(f"The distance is fine, {broken.item():g}, but its gradient is {depot.grad}.\n")
    print(bp.diagnose(broken), end="\n\n")

    depot = Value([0.0, 0.0], name="depot")
    mended = travel(depot, margin=1e-12)
    mended.backward()
    print(f"With 1e-12 under the root, the gradient is {depot.grad}. Findings: {len(bp.diagnose(mended))}.\n")
    return broken


def train(model):
    rule = optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    return bp.fit(model, X, Y, rule, epochs=500).final_loss


def a_vanishing_gradient():
    print("2. Why does a network of eight sigmoid layers not learn sin(3x)?\n")
    sizes = [1, *[12] * 8, 1]
    model = nn.MLP(sizes, "sigmoid", init=nn.init.fan_in, rng=0)
    print(f"After training, its error is still {train(model):.3g}.\n")
    broken = nn.mse_loss(model(X), Y)
    print(bp.diagnose(broken, model), end="\n\n")

    model = nn.MLP(sizes, "relu", rng=0)
    error = train(model)
    report = bp.diagnose(nn.mse_loss(model(X), Y), model)
    print(f"With ReLU layers, the error is {error:.3g}. Findings: {len(report)}.\n")
    return broken


def three_slips():
    print("3. This training loop runs without an error. What is wrong with it?\n")
    model = nn.MLP([1, 8, 1], rng=0)
    optimizer = optim.SGD(model.parameters(), lr=1e-7)
    for _ in range(300):
        loss = ((model(X) - Y) ** 2).mean()
        loss.backward()
        optimizer.step()
    print(bp.diagnose(loss, model, optimizer), end="\n\n")

    optimizer.lr = 0.05
    for _ in range(300):
        optimizer.zero_grad()
        loss = ((model(X).ravel() - Y) ** 2).mean()
        loss.backward()
        optimizer.step()
    print(f"With all three mended, the error is {loss.item():.3g}. {bp.diagnose(loss, model, optimizer)}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="out", help="the folder for the pictures (default: out)")
    out = parser.parse_args().out
    nan, vanishing = a_nan(), a_vanishing_gradient()
    three_slips()
    try:
        out.mkdir(parents=True, exist_ok=True)
        bp.draw(nan, out / "nan.svg")
        bp.draw(nan, out / "nan.html")
        bp.draw(vanishing, out / "vanishing.html")
        bp.plot_histograms(vanishing).savefig(out / "vanishing.png")
        print(f"The pictures are in {out.resolve()}. Open nan.html and step through both passes.")
    except ImportError as error:
        print(error)
    except OSError as error:
        sys.exit(f"Cannot write the pictures ({error}). Choose another folder with --out.")


if __name__ == "__main__":
    main()
