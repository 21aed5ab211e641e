"""Drawing and diagnosing graphs of 100,000 nodes, against the time that a person will wait."""

import tempfile
from pathlib import Path

import numpy as np
from harness import Row, Task, ours, race

import tinygrad_bp as bp
from tinygrad_bp import Value

NODES = 100_000


def chain(start: Value) -> Value:
    w = Value(1.0, name="w")
    for _ in range(NODES // 2):
        start = np.tanh(start * w)
    return start


def fan(x: Value) -> Value:
    """One array, taken apart and joined again."""
    return np.stack([np.sqrt(item) for item in x]).sum()


def leaves() -> Value:
    return np.stack([Value(i / NODES) * 2 for i in range(NODES // 2)]).sum()


GRAPHS = {
    "deep chain": lambda: chain(Value(0.5)),
    "deep chain, NaN at its start": lambda: chain(np.log(Value(-1.0))),
    "deep chain, infinite slope at its end": lambda: np.sqrt((end := chain(Value(0.5))) - end.item()),
    "wide, one input": lambda: fan(Value(np.arange(NODES // 2) + 1.0)),
    "wide, one infinite slope": lambda: fan(Value(np.arange(NODES // 2))),
    "wide, many inputs": leaves,
}


def drawing(name, path):
    np.seterr(all="ignore")
    y = GRAPHS[name]()
    return Task(lambda: bp.draw(y, path))


def diagnosis(name):
    np.seterr(all="ignore")
    y = GRAPHS[name]()
    return Task(lambda: bp.diagnose(y))


def rows():
    with tempfile.TemporaryDirectory() as folder:
        for name in GRAPHS:
            contestants = ours(drawing, name, Path(folder, "y.svg")), ours(diagnosis, name)
            drawn, diagnosed = race(*contestants, cold=True, turns=1)
            yield Row(f"draw 100,000 nodes: {name}", drawn, "limit", 5.0, target=1)
            yield Row(f"diagnose 100,000 nodes: {name}", diagnosed, "limit", 2.0, target=1)
