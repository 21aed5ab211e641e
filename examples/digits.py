"""Read handwritten digits: train on scikit-learn's 8 by 8 images, and test on a quarter kept back."""

import argparse
import sys
from pathlib import Path

import tinygrad_bp as bp


def options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="picks the test images and weights (default: 0)")
    parser.add_argument("--out", type=Path, default="out", help="the folder for the results (default: out)")
    args = parser.parse_args()
    if not 0 <= args.seed < 2**32:
        parser.error("--seed must be from 0 to 4294967295")
    return args


def print_confusion(counts):
    print("\nRows are the true digits, columns the predicted ones.\n")
    print("   " + "".join(f"{digit:4}" for digit in range(10)))
    for digit, row in enumerate(counts):
        print(f"{digit:3}" + "".join(f"{count or '.':>4}" for count in row))


def main():
    args = options()
    try:
        from tinygrad_bp.sklearn import BPClassifier
    except ImportError as error:
        sys.exit(str(error))
    from sklearn.datasets import load_digits
    from sklearn.metrics import confusion_matrix
    from sklearn.model_selection import train_test_split

    X, y = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=args.seed)
    classifier = BPClassifier(random_state=args.seed).fit(X_train, y_train)
    predicted = classifier.predict(X_test)
    counts = confusion_matrix(y_test, predicted)
    print(f"Accuracy: {counts.trace() / counts.sum():.1%}, {counts.trace()} of {counts.sum()} test images")
    print_confusion(counts)

    try:
        args.out.mkdir(parents=True, exist_ok=True)
        bp.save(classifier.model_, args.out / "digits.npz")
        print(f"\nThe network is in {(args.out / 'digits.npz').resolve()}")
        bp.plot_confusion_matrix(y_test, predicted).figure.savefig(args.out / "digits.png")
        print("The matrix is beside it, in digits.png")
    except ImportError:
        print('A picture of the matrix needs matplotlib: pip install ".[plot]"')
    except OSError as error:
        sys.exit(f"Cannot write the results ({error}). Choose another folder with --out.")


if __name__ == "__main__":
    main()
