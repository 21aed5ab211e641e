"""What a whole process costs: importing, the textbook examples, and memory over a long run."""

import compileall
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Row, seconds_for

import tinygrad_bp

EXAMPLES = Path(__file__).parent.parent / "examples"

# Prints the peak memory, in MB, after 50,000 steps and after 300,000 more.
LONG_RUN = """
import resource, sys, numpy as np, tinygrad_bp as bp
x = np.linspace(-1, 1, 500)[:, None]
model = bp.nn.MLP([1, 5, 1])
sgd = bp.optim.SGD(model.parameters(), lr=0.01)
for epochs in (100, 600):
    if sys.argv[1] == "plain loop":
        for _ in range(epochs):
            for sample in x[:, None]:
                sgd.zero_grad(); bp.nn.mse_loss(model(sample), sample**2).backward(); sgd.step()
    else:
        bp.fit(model, x, x**2, sgd, epochs=epochs, batch_size=1, compile=sys.argv[1] == "compiled fit")
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True).stdout


def best_seconds(*commands, turns):
    timings = [[seconds_for(lambda c=command: python(*c)) for command in commands] for _ in range(turns)]
    return map(min, zip(*timings))


def peak_memory(paths):
    """These run at once, untimed. A process inherits its parent's peak, so a bare one starts each."""
    start = "import subprocess, sys; subprocess.run([sys.executable, '-c', *sys.argv[1:]], check=True)"
    with ThreadPoolExecutor() as threads:
        return list(threads.map(lambda path: python("-c", start, LONG_RUN, path).split(), paths))


def rows():
    compileall.compile_dir(Path(tinygrad_bp.__file__).parent, quiet=1)  # as pip has done for NumPy
    for statement, target in (
        ("import tinygrad_bp", 1 / 1.5),
        ("from tinygrad_bp import Value, nn, optim", 1 / 1.5),
        ("from tinygrad_bp import *", None),
    ):
        seconds, theirs = best_seconds(["-c", statement], ["-c", "import numpy"], turns=9)
        yield Row(f"python -c '{statement}'", seconds, "import numpy", theirs, target=target)
    with tempfile.TemporaryDirectory() as out:
        for name in ("sine_fit.py", "mosquito.py"):
            (seconds,) = best_seconds([EXAMPLES / name, "--out", out], turns=3)
            yield Row(f"{name}, with its pictures", seconds, "the limit", 3, target=1)
    paths = "plain loop", "eager fit", "compiled fit"
    for path, peaks in zip(paths, peak_memory(paths)):
        before, after = map(float, peaks)
        yield Row(f"Peak memory after 300,000 steps: {path}", after, "ours before them", before, "MB", 0.95)
