"""Run the benchmarks, and write their tables and chart into docs/."""

import argparse
import importlib
import os
import platform
import re
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path

from harness import figure, report

DOCS = Path(__file__).parent.parent / "docs"
MARKER = "<!-- Everything below is written by benchmarks/run.py. -->"
SECTIONS = {
    "plain_loop": "The plain loop and prediction",
    "native": "Compiled training",
    "engine": "The engine",
    "second_order": "Levenberg-Marquardt and curve fitting",
    "estimators": "The estimators",
    "drawing": "Drawing and diagnosis",
    "saving": "Saving and loading",
    "whole_programs": "Whole programs",
}
PACKAGES = ("numpy", "llvmlite", "torch", "jax", "autograd", "micrograd", "scikit-learn", "scipy", "pyrenn")
PEERS = ("PyTorch", "JAX", "HIPS autograd", "micrograd", "pyrenn", "SciPy", "NumPy by hand", "MLP")


def measure(section):
    return report(importlib.import_module(section).rows())


def table(rows):
    lines = ["| Job | Ours | Peer | Theirs | Ratio | Target |", "|---|--:|---|--:|--:|--:|"]
    for row in rows:
        lost = row.missed or (row.ratio < 0.995 and row.peer.startswith(PEERS))
        ratio = f"{'**' * lost}{figure(row.ratio, '')}{'**' * lost}"
        target = "" if row.target is None else figure(row.target, "") + ", missed" * row.missed
        cells = row.job, figure(row.ours, row.unit), row.peer, figure(row.theirs, row.unit), ratio, target
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def machine():
    from tinygrad_bp.compiler.machine import host

    processor = f"{platform.machine()} ({host().cpu}, {8 * host().vector_bytes}-bit vectors)"
    versions = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    system = f"{platform.system()}. Python {platform.python_version()}"
    return f"{os.cpu_count()} cores, {processor}, {system}, {versions}."


def chart(page):
    """Every timing against another library, read back from the page so that the two cannot disagree."""
    from matplotlib.figure import Figure

    timings = re.findall(
        r"^\| (.+) \| [\d.]+ \w?s \| (.+) \| .+ \| \**([\d.]+)\** \|.*\|$", page, re.MULTILINE
    )
    by_peer = {peer: [float(r) for _, name, r in timings if name.startswith(peer)] for peer in PEERS}
    picture = Figure(figsize=(8, 3.6), dpi=150, layout="constrained")
    axes = picture.subplots()
    for i, ratios in enumerate(by_peer.values()):
        axes.scatter(
            ratios, [i] * len(ratios), c=["#1b5ea8" if r >= 1 else "#c8500a" for r in ratios], alpha=0.7
        )
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(PEERS)), [peer.replace("MLP", "scikit-learn") for peer in PEERS])
    axes.set(xlabel="our speed over theirs: one dot for each timing below", ylim=(len(PEERS) - 0.5, -0.5))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    picture.savefig(DOCS / "pictures" / "benchmarks.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    chosen = parser.parse_args().sections or list(SECTIONS)
    if unknown := set(chosen) - set(SECTIONS):
        parser.error(f"no section named {', '.join(unknown)}")
    path = DOCS / "benchmarks.md"
    introduction, results = path.read_text(encoding="utf-8").split(MARKER)
    bodies = dict(re.findall(r"^## (.+)\n\n((?:\|.*\n)+)", results, re.MULTILINE))
    for section in chosen:
        # A process each, so that no peer's threads or garbage slow another section.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            bodies[SECTIONS[section]] = table(process.submit(measure, section).result()) + "\n"
        parts = [f"## {title}\n\n{bodies[title]}" for title in SECTIONS.values() if title in bodies]
        page = "\n".join([introduction + MARKER + "\n", f"Measured on {machine()}\n", *parts])
        path.write_text(page, encoding="utf-8")
    chart(page)


if __name__ == "__main__":
    main()
