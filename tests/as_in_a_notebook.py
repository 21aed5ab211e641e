"""A pytest plugin that loads what most users have loaded: `pytest -p tests.as_in_a_notebook`."""

import matplotlib.pyplot
import pandas  # noqa: F401

matplotlib.use("Agg")
