"""Read handwritten digits with a convolutional network, and look at the filters that it learned."""

import argparse
import sys
from pathlib import Path

import numpy as np

import tinygrad_bp as bp
from tinygrad_bp import nn, optim

BATCH = 32


def network():
    return nn.Sequential(
        # A filter is 3 by 3 weights. It slides over the image, so it finds its pattern wherever that is.
        nn.Conv2d(1, 16, 3, padding=1),  # 1 channel of 8 by 8 pixels becomes 16, one for each filter
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),  # These see all 16 channels: they find patterns of patterns.
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(2),  # 32 channels of 4 by 4: what was found is kept, and roughly where
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(32 * 4 * 4, 10),  # a score for each digit
    ).astype(np.float32)


def digits(seed):
    """Training and test images, then their labels. A quarter is kept back, and training never sees it."""
    try:
        from sklearn.datasets import load_digits
        from sklearn.model_selection import train_test_split
    except ImportError:
        sys.exit('The digits come with scikit-learn: pip install ".[sklearn]"')
    data = load_digits()
    images = data.images[:, None] / 16  # (images, channels, height, width), from 0 to 1
    return train_test_split(images, data.target, stratify=data.target, random_state=seed)


def loss(scores, labels):
    return nn.cross_entropy(scores, labels, label_smoothing=0.1)  # It does not pay to be too sure.


def train(model, images, labels, epochs):
    rate = optim.cosine(0.01, steps=epochs * np.ceil(len(images) / BATCH))  # long steps first, then short
    adamw = optim.AdamW(model.parameters(), lr=rate, weight_decay=0.1)
    return bp.fit(model, images, labels, adamw, loss, epochs, batch_size=BATCH)


def plot_filters(model, image, path):
    from matplotlib.figure import Figure

    filters = model[0].weight.data[:, 0]
    found = model[:3](image[None]).data[0]  # The first three layers are a network too.
    figure = Figure(figsize=(12, 2), layout="constrained")
    top, bottom = figure.subplots(2, 1 + len(filters), subplot_kw={"xticks": [], "yticks": []})
    top[0].set_visible(False)
    bottom[0].imshow(image[0], cmap="gray_r")
    for above, below, weights, channel in zip(top[1:], bottom[1:], filters, found):
        above.imshow(weights, cmap="RdBu_r", vmin=-abs(weights).max(), vmax=abs(weights).max())
        below.imshow(channel, cmap="Purples", vmin=0, vmax=found.max())
    figure.suptitle(
        "The first layer's filters (red is positive, blue negative), and what each finds in a digit"
    )
    figure.savefig(path)


def plot_results(history, actual, predicted, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.4), layout="constrained")
    *curves, matrix = figure.subplots(1, 3)
    bp.plot_history(history, ax=curves)
    bp.plot_confusion_matrix(actual, predicted, ax=matrix)
    figure.savefig(path)


def options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="picks the test images and weights (default: 0)")
    parser.add_argument("--epochs", type=int, default=20, help="passes over the images (default: 20)")
    parser.add_argument("--out", type=Path, default="out", help="the folder for the pictures (default: out)")
    args = parser.parse_args()
    if not 0 <= args.seed < 2**32 or args.epochs < 1:
        parser.error("--seed must be from 0 to 4294967295, and --epochs 1 or more")
    return args


def main():
    args = options()
    bp.manual_seed(args.seed)
    images, test_images, labels, test_labels = digits(args.seed)
    model = network()
    history = train(model, images, labels, args.epochs)
    print(history)

    # `fit` leaves the model in evaluation mode: no dropout, and BatchNorm uses its running statistics.
    predicted = model(test_images).data.argmax(axis=1)
    right = predicted == test_labels
    print(f"\nAccuracy: {right.mean():.1%}, {right.sum()} of {len(right)} test images")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        plot_filters(model, test_images[0], args.out / "convnet_filters.png")
        plot_results(history, test_labels, predicted, args.out / "convnet.png")
        print(f"The filters, the learning curves and the mistakes are drawn in {args.out.resolve()}")
    except ImportError:
        print('The pictures need matplotlib: pip install ".[plot]"')
    except OSError as error:
        sys.exit(f"Cannot write the pictures ({error}). Choose another folder with --out.")


if __name__ == "__main__":
    main()
