"""The picture for `progress="plot"`. It is plain SVG: loading matplotlib takes as long as many fits."""

import math
from typing import NamedTuple

import numpy as np

from .history import STOP_REASONS, History

WIDTH, HEIGHT = 720, 400
LEFT, RIGHT, TOP, BOTTOM = 88, 676, 76, 344  # the edges of the plot itself
BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#555"  # told apart in every kind of colour blindness


class Axis(NamedTuple):
    """Its ticks span it, from the pixel `start` to the pixel `end`. Those of a log axis are exponents."""

    ticks: np.ndarray
    start: float
    end: float
    is_log: bool = False

    def pixels(self, numbers: np.ndarray | float) -> np.ndarray:
        return np.interp(np.log10(numbers) if self.is_log else numbers, self.ticks, self.tick_pixels())

    def tick_pixels(self) -> np.ndarray:
        return np.linspace(self.start, self.end, len(self.ticks))


def loss_curve(history: History, most_epochs: int) -> str:
    """The losses so far, by epoch. It holds numbers and our own words alone, so nothing needs escaping."""
    losses, val_losses = np.array(history.loss), np.array(history.val_loss)
    x = Axis(_round_ticks(0, max(history.epochs, 1), least_step=1), LEFT, RIGHT)
    y = _loss_axis(np.concatenate([losses, val_losses]))
    title = f"Epoch {history.epochs:,} of {most_epochs:,}"
    if history.stop_reason:
        title = f"Stopped at epoch {history.epochs:,}: {STOP_REASONS[history.stop_reason]}"
    parts = [_text(16, 28, title, 'font-size="17" font-weight="bold"'), *_grid(x, y)]

    curves = [("training", losses, BLUE), ("validation", val_losses, ORANGE)]
    for i, (name, curve, colour) in enumerate(curves):
        if len(curve):
            parts.append(_line(x, y, curve, colour))
            parts.append(_text(LEFT + 185 * i, TOP - 16, f"● {name} {curve[-1]:.4g}", f'fill="{colour}"'))
    if best := history.best_epoch:
        place = f'cx="{x.pixels(best):.1f}" cy="{y.pixels(val_losses[best - 1]):.1f}"'
        parts.append(f'<circle {place} r="6" fill="none" stroke="black" stroke-width="1.5"/>')
        parts.append(_text(RIGHT, TOP - 16, f"○ best, at epoch {best:,}", 'text-anchor="end"'))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="15">'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(parts)}</svg>'  # also under a dark theme
    )


def _round_ticks(low: float, high: float, least_step: float) -> np.ndarray:
    """A few multiples of 1, 2 or 5 times a power of ten, from `low` or below to `high` or above."""
    rough = max((high - low) / 6, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return step * np.arange(first, max(math.ceil(high / step), first + 1) + 1)


def _loss_axis(losses: np.ndarray) -> Axis:
    """Logarithmic if the losses are positive and span more than a factor of ten."""
    finite = losses[abs(losses) < 1e300]  # Ticks beyond that would overflow.
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    if low > 0 and high > 10 * low:
        return Axis(_round_ticks(math.log10(low), math.log10(high), least_step=1), BOTTOM, TOP, is_log=True)
    return Axis(_round_ticks(low, high, least_step=abs(high) / 1000 or 0.1), BOTTOM, TOP)


def _grid(x: Axis, y: Axis) -> list[str]:
    centred, to_the_left = f'fill="{GREY}" text-anchor="middle"', f'fill="{GREY}" text-anchor="end"'
    parts = [
        _text((LEFT + RIGHT) / 2, HEIGHT - 12, "epoch", centred),
        _text(-(TOP + BOTTOM) / 2, 20, "loss", f'{centred} transform="rotate(-90)"'),
    ]
    for tick, pixel in zip(x.ticks, x.tick_pixels()):
        parts.append(f'<path d="M{pixel:.1f} {TOP}V{BOTTOM}" stroke="#e4e4e4"/>')
        parts.append(_text(pixel, BOTTOM + 22, f"{tick:,.0f}", centred))
    for tick, pixel in zip(y.ticks, y.tick_pixels()):
        parts.append(f'<path d="M{LEFT} {pixel:.1f}H{RIGHT}" stroke="#e4e4e4"/>')
        parts.append(_text(LEFT - 8, pixel + 5, f"{10**tick if y.is_log else tick:g}", to_the_left))
    return parts


def _line(x: Axis, y: Axis, losses: np.ndarray, colour: str) -> str:
    """Epochs that share a column of pixels are drawn as their highest and lowest, so no spike is lost."""
    starts = np.arange(0, len(losses), math.ceil(len(losses) / (RIGHT - LEFT)))
    extremes = np.column_stack([np.fmax.reduceat(losses, starts), np.fmin.reduceat(losses, starts)])
    pixels = zip(x.pixels(starts + 1).repeat(2).tolist(), y.pixels(extremes.ravel()).tolist())
    points = " ".join(f"{across:.1f},{down:.1f}" for across, down in pixels if math.isfinite(down))
    style = 'fill="none" stroke-width="2.5" stroke-linejoin="round" stroke-linecap="round"'
    return f'<polyline points="{points}" stroke="{colour}" {style}/>'


def _text(x: float, y: float, text: str, style: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{text}</text>'
