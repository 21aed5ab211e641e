"""Learn to predict a text's next character, with a recurrent network and with attention. Then write more."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import tinygrad_bp as bp
from tinygrad_bp import nn, optim

MANUAL = Path(__file__).resolve().parents[1] / "docs" / "reference" / "debugging.md"
CONTEXT, WIDTH, HEADS, BATCH = 24, 48, 4, 16  # A model reads 24 characters, and holds each as 48 numbers.


class Recurrent(nn.Module):
    """Reads one character at a time. All that it remembers must fit in one vector, the state."""

    def __init__(self):
        self.read, self.remember = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):  # (batch, time, WIDTH), in and out
        def step(state, character):
            state = np.tanh(character + self.remember(state))
            return state, state

        inputs = self.read(x).swapaxes(0, 1)  # scan walks along the first axis
        _, states = bp.scan(step, np.zeros(inputs.shape[1:], x.dtype), inputs)
        return states.swapaxes(0, 1)


class Attention(nn.Module):
    """One transformer block. Each character looks back at all before it, and takes what it needs."""

    def __init__(self):
        self.position = nn.Embedding(CONTEXT, WIDTH)  # Attention alone knows nothing of order.
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm = nn.LayerNorm(WIDTH)
        self.think = nn.Sequential(nn.LayerNorm(WIDTH), nn.MLP([WIDTH, 2 * WIDTH, WIDTH], "relu"))

    def forward(self, x):
        batch, time, _ = x.shape
        x = x + self.position(np.arange(time))
        normed = self.norm(x)
        q, k, v = (  # Each head gets its own part of the vector: (batch, HEADS, time, WIDTH / HEADS).
            layer(normed).reshape(batch, time, HEADS, -1).swapaxes(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        match = q @ k.swapaxes(2, 3) / (WIDTH / HEADS) ** 0.5  # of each query with each key
        shares = bp.softmax(np.where(np.tri(time, dtype=bool), match, -np.inf))  # The future gets none.
        x = x + self.mix((shares @ v).swapaxes(1, 2).reshape(x.shape))
        return x + self.think(x)


MIDDLES = {"rnn": Recurrent, "attention": Attention}


def network(kind, letters):
    """From character numbers to a score for each letter that may come next, at every position."""
    layers = nn.Embedding(letters, WIDTH), MIDDLES[kind](), nn.LayerNorm(WIDTH), nn.Dropout(0.1)
    return nn.Sequential(*layers, nn.Linear(WIDTH, letters)).astype(np.float32)


def passages(ids, count, rng):
    """Passages from random places, and their targets: the same passages, one character on."""
    places = rng.integers(len(ids) - CONTEXT, size=(count, 1)) + np.arange(CONTEXT)
    return ids[places], ids[places + 1]


def train(model, ids, steps, rng):
    rate = optim.warm_up(optim.cosine(0.01, steps), 20)
    adamw = optim.AdamW(model.parameters(), lr=rate, weight_decay=0.1, max_grad_norm=1)

    def step(x, y):
        adamw.zero_grad()
        loss = nn.cross_entropy(model(x), y)
        loss.backward()
        adamw.step()
        return loss

    run = bp.jit(step) if find_spec("llvmlite") else step  # the same step, as machine code
    losses = [run(*passages(ids, BATCH, rng)).item() for _ in range(steps)]
    model.eval()  # Dropout is for training only.
    return losses


def write(model, start, length, temperature, rng):
    """Draw a character from the model's probabilities, add it to the text, and ask again."""
    ids = list(start)
    for _ in range(length):
        scores = model([ids[-CONTEXT:]]).data[0, -1].astype(float)
        ids.append(rng.choice(len(scores), p=bp.softmax(scores / temperature)))
    return ids


def read(path, encoding):
    try:
        text = path.read_text(encoding)
    except OSError as error:
        sys.exit(f"Cannot read the text ({error}).")
    except (UnicodeError, LookupError) as error:
        sys.exit(f"Cannot read {path} ({error}). Name its encoding: --encoding utf-16, or cp1252, say.")
    if len(text) < (least := 10 * (CONTEXT + 1)) or len(set(text)) < 2:
        sys.exit(f"{path} has too little to learn from. Give {least} characters or more, not all alike.")
    return text


def options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", nargs="?", type=Path, default=MANUAL, help="a text file (default: a page of the manual)")
    add("--model", choices=MIDDLES, help="train only this one (default: both)")
    add("--steps", type=int, default=1000, help="the number of training steps (default: 1000)")
    add("--temperature", type=float, default=0.7, help="lower writes more cautiously (default: 0.7)")
    add("--encoding", default="utf-8-sig", help="the file's encoding (default: UTF-8)")
    add("--seed", type=int, default=0, help="picks the weights, passages and samples (default: 0)")
    add("--out", type=Path, default="out", help="the folder for the picture (default: out)")
    args = parser.parse_args()
    if args.seed < 0 or args.steps < 1 or not args.temperature > 0:
        parser.error("--seed must be 0 or more, --steps 1 or more, and --temperature above 0")
    return args


def main():
    args = options()
    text = read(args.text, args.encoding)
    alphabet = sorted(set(text))
    number = {letter: n for n, letter in enumerate(alphabet)}
    ids = np.array([number[letter] for letter in text])
    seen, unseen = np.split(ids, [len(ids) * 9 // 10])
    print(f"{args.text.name}: {len(text):,} characters of {len(alphabet)} kinds. A tenth is kept back.")
    print(f"Blind guessing has a loss of {np.log(len(alphabet)):.2f}.")

    runs = {}
    for kind in [args.model] if args.model else MIDDLES:
        bp.manual_seed(args.seed)
        rng = np.random.default_rng(args.seed)
        model = network(kind, len(alphabet))
        runs[kind] = train(model, seen, args.steps, rng)
        tests = passages(seen, 200, rng), passages(unseen, 200, rng)
        known, new = (nn.cross_entropy(model(x), y).item() for x, y in tests)
        print(f"\n{kind}: loss {known:.2f} on the training text, {new:.2f} on the rest. It writes:\n")
        print("".join(alphabet[n] for n in write(model, ids[:1], 300, args.temperature, rng)))

    try:
        ax = bp.plot_history(runs)
        args.out.mkdir(parents=True, exist_ok=True)
        ax.figure.savefig(args.out / "char_model.png")
        print(f"\nThe picture is in {args.out.resolve()}")
    except ImportError:
        print('\nThe picture needs matplotlib: pip install ".[plot]"')
    except OSError as error:
        sys.exit(f"Cannot write the picture ({error}). Choose another folder with --out.")


if __name__ == "__main__":
    main()
