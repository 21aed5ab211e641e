"""Drawings, explanations, diagnosis and plots. It reads graphs and changes nothing."""

from .chain_rule import explain
from .checking import gradcheck
from .class_plots import plot_confusion_matrix, plot_decision_boundary
from .diagnosis import diagnose
from .fit_plot import plot_fit
from .histograms import plot_histograms
from .network import draw_network
from .plots import plot_history, plot_predictions
from .tools import draw

__all__ = [
    "diagnose",
    "draw",
    "draw_network",
    "explain",
    "gradcheck",
    "plot_confusion_matrix",
    "plot_decision_boundary",
    "plot_fit",
    "plot_histograms",
    "plot_history",
    "plot_predictions",
]
