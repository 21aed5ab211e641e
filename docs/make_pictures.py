"""Regenerate docs/pictures. It needs the `dev` extra, and chromium on the PATH for the page's screenshot."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

import tinygrad_bp as bp
from tinygrad_bp import Value, nn

PICTURES = Path(__file__).resolve().parent / "pictures"
EXAMPLES = PICTURES.parents[1] / "examples"


def neuron():
    x, w, b = Value(2.0, name="x"), Value(-0.5, name="w"), Value(1.5, name="b")
    y = np.tanh(w * x + b)
    y.name = "y"
    return y


def overflow():
    scores = Value([1.0, 800.0, 3.0], name="scores")
    with np.errstate(all="ignore"):
        powers = np.exp(scores)
        return -np.log((powers / powers.sum())[1])


def screenshot(y, scratch):
    bp.draw(y, scratch / "page.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1240, "height": 440}, device_scale_factor=1.5)
        page.goto((scratch / "page.html").as_uri())
        for _ in range(5):
            page.click("#next")
        page.screenshot(path=PICTURES / "page.png", animations="disabled")


def main():
    PICTURES.mkdir(exist_ok=True)
    model, x = nn.MLP([1, 5, 1], rng=0), np.linspace(-1, 1, 21)
    bp.draw(neuron(), PICTURES / "neuron.png")
    bp.draw(overflow(), PICTURES / "overflow.png")
    bp.draw(nn.mse_loss(model(x[:, None]), np.sin(3 * x)), PICTURES / "modules.png")
    bp.draw_network(nn.MLP([2, 3, 1], rng=0), PICTURES / "network.png", inputs=["wing", "antenna"])
    deep = nn.MLP([16, *[64] * 6, 4], "sigmoid", init=nn.init.fan_in, rng=0)
    rows = np.random.default_rng(0).normal(size=(256, 16))
    bp.plot_histograms(nn.cross_entropy(deep(rows), rows[:, :4].argmax(1))).savefig(
        PICTURES / "histograms.png"
    )
    with tempfile.TemporaryDirectory() as folder:
        screenshot(neuron(), Path(folder))
        for name in ("sine_fit", "mosquito"):
            subprocess.run([sys.executable, EXAMPLES / f"{name}.py", "--out", folder], check=True)
            shutil.copyfile(Path(folder, f"{name}.png"), PICTURES / f"{name}.png")


if __name__ == "__main__":
    main()
