"""Plots made with matplotlib, which is imported only when one is drawn."""

from .classifier import plot_confusion_matrix, plot_decision_boundary
from .curve_fit import plot_fit
from .histograms import plot_histograms
from .training import plot_history, plot_predictions

__all__ = [
    "plot_confusion_matrix",
    "plot_decision_boundary",
    "plot_fit",
    "plot_histograms",
    "plot_history",
    "plot_predictions",
]
