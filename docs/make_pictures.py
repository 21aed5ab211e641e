"""Regenerate docs/pictures and the lessons' outputs. It needs the `dev` extra, and chromium on the PATH."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
import numpy as np
from nbclient import NotebookClient
from playwright.sync_api import sync_playwright

import tinygrad_bp as bp
from tinygrad_bp import Value, nn

PICTURES = Path(__file__).resolve().parent / "pictures"
LESSONS = PICTURES.parent / "lessons"
EXAMPLES = PICTURES.parents[1] / "examples"


def neuron():
    x, w, b = Value(2.0), Value(-0.5), Value(1.5)
    y = np.tanh(w * x + b)
    return y


def overflow():
    scores = Value([1.0, 800.0, 3.0], name="scores")
    with np.errstate(all="ignore"):
        powers = np.exp(scores)
        loss = -np.log((powers / powers.sum())[1])
    return loss


def pair():
    model = nn.Sequential(nn.Linear(2, 2), nn.Sigmoid(), nn.Linear(2, 2), nn.Sigmoid())
    model[0].weight.data, model[0].bias.data = [[0.15, 0.2], [0.25, 0.3]], [0.35, 0.35]
    model[2].weight.data, model[2].bias.data = [[0.4, 0.45], [0.5, 0.55]], [0.6, 0.6]
    return model


def lstm():
    rng = np.random.default_rng(0)
    W, U = Value(rng.normal(size=(3, 32)) / 2), Value(rng.normal(size=(8, 32)) / 3)
    h, c = Value(np.zeros((5, 8)), "h_0", False), Value(np.zeros((5, 8)), "c_0", False)
    for x in rng.normal(size=(16, 5, 3)):
        z = x @ W + h @ U
        i, f, o = z[:, :8].sigmoid(), z[:, 8:16].sigmoid(), z[:, 16:24].sigmoid()
        c = f * c + i * np.tanh(z[:, 24:])
        h = o * np.tanh(c)
    loss = (h**2).mean()
    return loss


def screenshot(y, scratch, name, height, keys):
    bp.draw(y, scratch / "page.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1240, "height": height}, device_scale_factor=1.5)
        page.goto((scratch / "page.html").as_uri())
        for key in keys:
            page.keyboard.press(key)
        page.screenshot(path=PICTURES / name, animations="disabled")


def run_lesson(file):
    notebook = nbformat.read(file, as_version=4)
    metadata = dict(notebook.metadata)
    # Without MPLBACKEND, the kernel puts its plots in the notebook.
    environment = {name: setting for name, setting in os.environ.items() if name != "MPLBACKEND"}
    NotebookClient(notebook, record_timing=False, coalesce_streams=True).execute(env=environment)
    for cell in notebook.cells:
        if cell.cell_type == "code":  # Progress bars are of no use once they have stopped.
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
            for output in cell.outputs:
                if "text/html" in output.get("data", ()):  # A drawing's HTML holds its SVG already.
                    output.data.pop("image/svg+xml", None)
    notebook.metadata = metadata
    nbformat.write(notebook, file)


def main():
    PICTURES.mkdir(exist_ok=True)
    model, x = nn.MLP([1, 5, 1], rng=0), np.linspace(-1, 1, 21)
    bp.draw(neuron(), PICTURES / "neuron.png")
    bp.draw(overflow(), PICTURES / "overflow.png")
    loss = nn.mse_loss(model(x[:, None]), np.sin(3 * x))
    bp.draw(loss, PICTURES / "modules.png")
    deep = nn.MLP([1, *[12] * 8, 1], "sigmoid", init=nn.init.fan_in, rng=0)
    bp.draw(nn.mse_loss(deep(x), np.sin(3 * x)), PICTURES / "deep.png")
    bp.draw(lstm(), PICTURES / "lstm.png")
    bp.draw_network(pair(), PICTURES / "one_row.png", biases=True, row=[0.05, 0.1], target=[0.01, 0.99])
    bp.draw_network(nn.MLP([2, 3, 1], rng=0), PICTURES / "network.png", inputs=["wing", "antenna"])
    deep = nn.MLP([16, *[64] * 6, 4], "sigmoid", init=nn.init.fan_in, rng=0)
    rows = np.random.default_rng(0).normal(size=(256, 16))
    bp.plot_histograms(nn.cross_entropy(deep(rows), rows[:, :4].argmax(1))).savefig(
        PICTURES / "histograms.png"
    )
    with tempfile.TemporaryDirectory() as folder:
        screenshot(neuron(), Path(folder), "page.png", 440, ["ArrowRight"] * 6)
        output, _ = nn.RNN(3, 8, rng=0)(rows[:16, :3])
        keys = ["End", "o", *["ArrowRight"] * 3]
        screenshot(output.sum(), Path(folder), "time_step.png", 620, keys)
        for name in ("sine_fit", "mosquito", "fit_ode"):
            subprocess.run([sys.executable, EXAMPLES / f"{name}.py", "--out", folder], check=True)
            shutil.copyfile(Path(folder, f"{name}.png"), PICTURES / f"{name}.png")
    for file in sorted(LESSONS.glob("*.ipynb")):
        run_lesson(file)


if __name__ == "__main__":
    main()
