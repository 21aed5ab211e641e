"""Run the benchmarks, and write their tables and chart into docs/."""

import argparse
import importlib
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from harness import end_processes

DOCS = Path(__file__).parent.parent / "docs"
MARKER = "<!-- Everything below is written by benchmarks/run.py. -->"
# Each is a module here, whose rows() yields the Rows of one table.
SECTIONS = {
    "plain_loop": "The plain loop and prediction",
    "native": "Compiled training",
    "own_code": "Your own steps and Modules, compiled",
    "convolutions": "Convolutional networks",
    "course": "A course's models",
    "engine": "The engine",
    "second_order": "Levenberg-Marquardt",
    "curve_fits": "Curve fitting",
    "estimators": "The estimators",
    "uci": "The estimators on real tables",
    "drawing": "Drawing and diagnosis",
    "saving": "Saving and loading",
    "whole_programs": "Whole programs",
}
USUAL = [section for section in SECTIONS if section != "uci"]  # That one takes as long as the rest.
PACKAGES = (
    "numpy",
    "llvmlite",
    "torch",
    "jax",
    "autograd",
    "micrograd",
    "scikit-learn",
    "scipy",
    "pyrenn",
    "catboost",
)
PEERS = (
    "PyTorch",
    "JAX",
    "HIPS autograd",
    "micrograd",
    "pyrenn",
    "SciPy",
    "NumPy by hand",
    "MLP",
    "CatBoost",
)


def figure(amount, unit=""):
    if unit == "s":
        scales = (1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")
        scale, unit = next(pair for pair in scales if amount >= pair[0])
        amount /= scale
    return f"{float(f'{amount:.3g}'):g} {unit}".strip()


def line(row):
    lost = row.missed or (row.peer.startswith(PEERS) and bool(row.ratio < 0.995))
    ratio = f"{'**' * lost}{figure(row.ratio)}{'**' * lost}"
    target = "" if row.target is None else figure(row.target) + ", missed" * row.missed
    default = ""
    if row.default is not None:
        default = f"{figure(row.default, row.unit)} ({figure(row.default / row.ours)})"
    cells = row.job, figure(row.ours, row.unit), row.peer, figure(row.theirs, row.unit), ratio
    return f"| {' | '.join([*cells, target, default])} |\n"


def measured_table(section):
    """A section's table, whose rows are also printed as they come."""
    table = "| Job | Ours | Peer, at its best | Theirs | Ratio | Target | With its defaults |\n"
    table += "|---|--:|---|--:|--:|--:|--:|\n"
    print(f"\n## {SECTIONS[section]}\n\n{table}", end="", flush=True)
    try:
        for text in map(line, importlib.import_module(section).rows()):
            print(text, end="", flush=True)
            table += text
    finally:
        end_processes()
    return table


def machine():
    from tinygrad_bp.compiler.machine import host

    processor = f"{platform.machine()} ({host().cpu}, {8 * host().vector_bytes}-bit vectors)"
    versions = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    system = f"{platform.system()}. Python {platform.python_version()}"
    return f"{os.cpu_count()} cores, {processor}, {system}, {versions}."


def chart(page):
    """Every timing against another library, read back from the page so that the two cannot disagree."""
    from matplotlib.figure import Figure

    rows = [text.split(" | ") for text in page.split(MARKER)[1].splitlines() if text.startswith("| ")]
    timings = [(cells[2], cells[4].strip("*")) for cells in rows if re.fullmatch(r"[\d.]+ \w?s", cells[1])]
    by_peer = {peer: [float(r) for name, r in timings if name.startswith(peer)] for peer in PEERS}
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
    axes.set(xlabel="our speed over their best: one dot for each timing below", ylim=(len(PEERS) - 0.5, -0.5))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    picture.savefig(DOCS / "pictures" / "benchmarks.png")


def rewrite(section, table):
    path = DOCS / "benchmarks.md"
    introduction, results = path.read_text(encoding="utf-8").split(MARKER)
    tables = dict(re.findall(r"^## (.+)\n\n((?:\|.*\n)+)", results, re.MULTILINE))
    tables[SECTIONS[section]] = table
    parts = [f"## {title}\n\n{tables[title]}" for title in SECTIONS.values() if title in tables]
    page = "\n".join([introduction + MARKER + "\n", f"Measured on {machine()}\n", *parts])
    path.write_text(page, encoding="utf-8")
    chart(page)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all but uci")
    parser.add_argument("--print", action="store_true", help="only print the tables, and change no file")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section named {', '.join(unknown)}")
    if "uci" in options.sections and "TINYGRAD_BP_DATA" not in os.environ:
        parser.error("uci needs the folder of reference data in TINYGRAD_BP_DATA; see docs/benchmarks.md")
    for section in options.sections or USUAL:
        table = measured_table(section)
        if not options.print:
            rewrite(section, table)


if __name__ == "__main__":
    main()
