"""Tell two species of midge, Apf and Af, apart by wing and antenna length, with a 2-2-1 network."""

import argparse
import sys
from pathlib import Path

import numpy as np

import tinygrad_bp as bp
from tinygrad_bp import nn, optim

# Wing and antenna in mm, measured by Grogan and Wirth (1981).
# fmt: off
SPECIMENS = [
    (1.78, 1.14, "Apf"), (1.96, 1.18, "Apf"), (1.86, 1.20, "Apf"), (1.72, 1.24, "Af"), (2.00, 1.26, "Apf"),
    (2.00, 1.28, "Apf"), (1.96, 1.30, "Apf"), (1.74, 1.36, "Af"), (1.64, 1.38, "Af"), (1.82, 1.38, "Af"),
    (1.90, 1.38, "Af"), (1.70, 1.40, "Af"), (1.82, 1.48, "Af"), (1.82, 1.54, "Af"), (2.08, 1.56, "Af"),
]
# fmt: on
X = np.array([(wing, antenna) for wing, antenna, _ in SPECIMENS])
Y = np.array([0.9 if species == "Apf" else 0.1 for *_, species in SPECIMENS])
NEW = [(1.80, 1.24), (1.84, 1.28), (2.04, 1.40)]  # The exercise asks about these; nobody knows the answer.

INTRODUCTION = """\
Training a 2-2-1 network (2 inputs, 2 hidden sigmoid neurons, 1 output) to tell two species of midge,
Apf and Af, apart by their wing and antenna lengths in mm. It learns from 15 specimens.
The target is 0.9 for Apf and 0.1 for Af, so an output above 0.5 predicts Apf.
"""

# The final weights from a lecture that sets this exercise, with thresholds last.
# Our copy had lost its minus signs: they are inferred.
LECTURE = [[-5.5921, 7.5976, -0.5765], [-0.5787, -0.2875, -0.2764]], [[-8.4075, 0.4838, -3.9829]]


def network(rng=None):
    start = nn.init.uniform(0, 1)
    model = nn.Sequential(
        nn.Linear(2, 2, init=start, rng=rng),
        nn.Sigmoid(),
        nn.Linear(2, 1, init=start, rng=rng),
        nn.Sigmoid(),
    )
    for layer in model[::2]:
        layer.bias.data *= -1  # It is the threshold that starts in (0, 1), and threshold = -bias.
    return model


def from_textbook(W1, W2):
    """The network for matrices whose last column is the thresholds: weights on a fixed input of -1."""
    model = network()
    for layer, W in zip(model[::2], (np.array(W1), np.array(W2))):
        layer.weight.data, layer.bias.data = W[:, :-1], -W[:, -1]
    return model


def train(model, x, y, epochs, rate):
    """After each specimen, step down the gradient of ½·error². Our loss has no ½, so halve the rate."""
    rule = optim.SGD(model.parameters(), lr=rate / 2)
    settled = min(rate, 1) / 1000  # The error first crawls over a plateau, where a looser rule would stop.
    # With a goal, even of 0, the history holds the SSE after each epoch, not a running total during it.
    return bp.fit(
        model, x, y, rule, nn.sse_loss, epochs, goal=0, batch_size=1, shuffle=False, min_change=settled
    )


def correct(model, x, y):
    return int(np.sum((model(x).data.ravel() > 0.5) == (y > 0.5)))


def leave_one_out(rng, epochs, rate):
    """How many specimens are classified rightly by a new network that was trained on the other 14 alone."""
    right = 0
    for left_out in np.eye(len(X), dtype=bool):
        model = network(rng)
        train(model, X[~left_out], Y[~left_out], epochs, rate)
        right += correct(model, X[left_out], Y[left_out])
    return right


def classify(model, wing, antenna):
    output = model([wing, antenna]).item()
    return f"{wing:5.2f} {antenna:8.2f} {output:7.3f}  {'Apf' if output > 0.5 else 'Af':9}"


def unlike_any(specimen):
    return (specimen < 0.8 * X.min(0)).any() or (specimen > 1.2 * X.max(0)).any()


def report(model, new):
    print("\nA row for each neuron: its weights, then its threshold, which is minus its bias.")
    for name, layer in zip(("W1 (hidden layer)", "W2 (output layer)"), model[::2]):
        W = np.column_stack([layer.weight.data, -layer.bias.data])
        print(f"\n{name} =")
        print("\n".join("".join(f"{number:10.4f}" for number in row) for row in W))

    print("\n wing  antenna  output  predicted  actual")
    for wing, antenna, species in SPECIMENS:
        print(f"{classify(model, wing, antenna)}  {species}")
    lecture = from_textbook(*LECTURE)
    print("\nFor comparison, the reference network has the weights from a lecture that sets this exercise.")
    print("SSE is the sum of squared errors, (output - target)^2, over the specimens.")
    for name, net in (("Our network", model), ("The reference network", lecture)):
        print(f"{name}: {correct(net, X, Y)} of 15 correct, SSE {nn.sse_loss(net(X), Y).item():.4f}")

    print("\nNew specimens, of unknown species")
    print(" wing  antenna  output  predicted  reference output  note")
    for specimen in new:
        ours, theirs = model(specimen).item(), lecture(specimen).item()
        if unlike_any(specimen):
            note = "unlike any measured specimen: do not trust this"
        elif 0.4 < ours < 0.6:
            note = "borderline: too near 0.5 to be sure"
        elif (ours > 0.5) != (theirs > 0.5):
            note = "borderline: the two networks disagree"
        else:
            note = ""
        print(f"{classify(model, *specimen)}  {theirs:<16.3f}  {note}".rstrip())


def plot(model, history, new, out):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    plane, errors = figure.subplots(1, 2)
    new = [specimen for specimen in new if not unlike_any(specimen)]
    plane.plot(*np.transpose(new), "kx", label="new")
    bp.plot_decision_boundary(model, X, [species for *_, species in SPECIMENS], ax=plane, threshold=0.5)
    plane.set(title="The decision boundary", xlabel="wing (mm)", ylabel="antenna (mm)")
    bp.plot_history(history, ax=errors).set(title="The error", ylabel="SSE")
    figure.savefig(out / "mosquito.png")


def draw(model, out):
    bp.draw_network(model, out / "mosquito_network.svg", inputs=["wing", "antenna"], outputs=["Apf"])
    # The gradients that one specimen sends back through the trained network.
    loss = nn.sse_loss(model(bp.Value(X[0], name="specimen", requires_grad=False)), Y[:1])
    loss.backward()
    bp.draw(loss, out / "mosquito_graph.svg")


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
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("lengths", nargs="*", type=float, metavar="WING ANTENNA", help="more specimens to classify, in mm")
    add("--seed", type=int, default=0, help="picks the starting weights (default: 0)")
    add("--epochs", type=int, default=10_000, help="the epoch limit (default: 10000)")
    add("--rate", type=float, default=0.1, help="the learning rate (default: 0.1)")
    add("--out", type=Path, default="out", help="the folder for the pictures (default: out)")
    args = parser.parse_intermixed_args()
    if args.seed < 0 or args.epochs < 1 or not 0 < args.rate < np.inf:
        parser.error("--seed must be 0 or more, --epochs 1 or more, and --rate a finite number above 0")
    if len(args.lengths) % 2 or not all(0 < length < 100 for length in args.lengths):
        parser.error("give each specimen as a wing and an antenna length in mm, such as 1.80 1.24")
    return args


def main():
    args = options()
    print(INTRODUCTION)
    new = NEW + list(zip(args.lengths[::2], args.lengths[1::2]))
    rng = np.random.default_rng(args.seed)
    model = network(rng)
    history = train(model, X, Y, args.epochs, args.rate)
    ending = "The weights settled" if history.stop_reason == "settled" else "The weights had not yet settled"
    print(f"{ending} at epoch {history.epochs} (the limit is {args.epochs} passes over the specimens).")
    report(model, new)

    rate = max(args.rate, 0.5)  # To save time, these 15 networks take fewer, longer steps.
    epochs = min(args.epochs, 2000)
    print("\nAs a test on unseen data, each specimen is classified by a new network trained on the other 14.")
    print(f"Leave-one-out, at rate {rate:g} for up to {epochs} epochs: ", end="", flush=True)
    right = leave_one_out(rng, epochs, rate)
    print(f"{right} of 15 correct ({right / 15:.0%})")

    save_pictures(args.out, lambda: plot(model, history, new, args.out), lambda: draw(model, args.out))
    print("Our network as equations (u is a weighted sum, a an activation, and y the output):")
    print(bp.equations(model, inputs=["wing", "antenna"]))


if __name__ == "__main__":
    main()
