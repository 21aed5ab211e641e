"""NIST's Statistical Reference Datasets for nonlinear regression, read from $TINYGRAD_BP_DATA/nist."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy import arctan, cos, exp, pi, sin


def _chwirut(b, x):
    return exp(-b[0] * x) / (b[1] + b[2] * x)


def _saturating(b, x):
    return b[0] * (1 - exp(-b[1] * x))


def _gauss(b, x):
    return b[0] * exp(-b[1] * x) + sum(b[i] * exp(-((x - b[i + 1]) ** 2) / b[i + 2] ** 2) for i in (2, 5))


def _lanczos(b, x):
    return sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4))


def _rational(b, x):
    degree = len(b) // 2
    above = sum(b[i] * x**i for i in range(degree + 1))
    return above / (1 + sum(b[degree + i] * x**i for i in range(1, degree + 1)))


def _enso(b, x):
    waves = ((12, 1), (b[3], 4), (b[6], 7))
    return b[0] + sum(
        b[i] * cos(2 * pi * x / period) + b[i + 1] * sin(2 * pi * x / period) for period, i in waves
    )


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _saturating,
    "Chwirut1": _chwirut,
    "Chwirut2": _chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": _gauss,
    "Gauss2": _gauss,
    "Gauss3": _gauss,
    "Hahn1": _rational,
    "Kirby2": _rational,
    "Lanczos1": _lanczos,
    "Lanczos2": _lanczos,
    "Lanczos3": _lanczos,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": _saturating,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x, heat: b[0] - b[1] * x * exp(-b[2] * heat),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
    "Thurber": _rational,
}
# The parameters that grow in proportion to y, where a model has such.
AMPLITUDES = {
    **{
        name: [0]
        for name in ("Bennett5", "BoxBOD", "DanWood", "Eckerle4", "MGH09", "MGH10", "Rat42", "Rat43")
    },
    **{name: [0] for name in MODELS if name.startswith("Misra")},
    **{name: [0, 2, 5] for name in MODELS if name.startswith("Gauss")},
    **{name: [0, 2, 4] for name in MODELS if name.startswith("Lanczos")},
    "ENSO": [0, 1, 2, 4, 5, 7, 8],
    "Hahn1": [0, 1, 2, 3],
    "Kirby2": [0, 1, 2],
    "MGH17": [0, 1, 2],
    "Thurber": [0, 1, 2, 3],
}
FOLDER = Path(os.environ["TINYGRAD_BP_DATA"], "nist") if "TINYGRAD_BP_DATA" in os.environ else None


class Reference(NamedTuple):
    residuals: Any
    starts: np.ndarray
    certified: np.ndarray
    standard_errors: np.ndarray


def load(name, factor=1):
    lines = (FOLDER / f"{name}.dat").read_text().splitlines()
    table = np.array([line.split()[2:] for line in lines[40:60] if line.split()[1:2] == ["="]], float).T
    y, *predictors = np.loadtxt(lines[60:], unpack=True)
    y = np.log(y) if name == "Nelson" else y * factor
    return Reference(lambda b: MODELS[name](b, *predictors) - y, table[:2], table[2], table[3])
