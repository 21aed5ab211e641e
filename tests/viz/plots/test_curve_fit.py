import numpy as np
import pytest

import tinygrad_bp as bp

Figure = pytest.importorskip("matplotlib.figure").Figure

X = np.linspace(0, 1, 12)
Y = 2 * X + 1 + 0.1 * np.cos(9 * X)


def line(p, x):
    return p[0] * x + p[1]


def plotted(x=X, y=Y, model=line, **options):
    result = bp.least_squares(lambda p: line(p, X) - Y, [1, 1])
    return bp.plot_fit(result, model, x, y, ax=Figure().subplots(), **options).figure.axes


def test_it_shows_the_data_the_line_its_band_and_the_residuals():
    top, bottom = plotted(sigma=0.1)
    best, covariance = np.polyfit(X, Y, 1, cov=True)
    np.testing.assert_allclose(top.lines[0].get_ydata(), Y)
    np.testing.assert_allclose(top.lines[1].get_ydata(), np.polyval(best, top.lines[1].get_xdata()))
    np.testing.assert_allclose(bottom.lines[0].get_ydata(), Y - np.polyval(best, X), atol=1e-12)
    bars, band = top.collections[:2]
    np.testing.assert_allclose([np.ptp(bar[:, 1]) for bar in bars.get_segments()], 0.2)
    outline = band.get_paths()[0].vertices
    assert np.ptp(outline[outline[:, 0] == 0, 1]) == pytest.approx(4 * covariance[1, 1] ** 0.5)


def test_series_are_paired_by_label_and_name_the_axes():
    series = pytest.importorskip("pandas").Series
    top, bottom = plotted(series(X, name="time"), series(Y, name="$ paid")[::-1])
    np.testing.assert_allclose(top.lines[0].get_ydata(), Y)
    assert (bottom.get_xlabel(), top.get_ylabel()) == ("time", "$ paid")


@pytest.mark.parametrize(
    ("labels", "names"), [("volts", ["volts"]), (np.array(["up", "down"]), ["up", "down"])]
)
def test_labels_may_be_one_name_or_an_array_of_them(labels, names):
    ones = np.ones(len(names))
    top, _ = plotted(y=np.outer(Y, ones), model=lambda p, x: line(p, x)[:, None] * ones, labels=labels)
    assert top.get_legend_handles_labels()[1][: len(names)] == names


def test_a_model_of_the_datas_points_alone_is_drawn_at_those():
    with pytest.raises(ValueError, match="pass at=x"):
        plotted(model=lambda p, x: line(p, X))
    assert len(plotted(model=lambda p, x: line(p, X), at=X)[0].lines[1].get_xdata()) == 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": np.c_[X, X]}, r"one variable, but x has shape \(12, 2\)"),
        ({"y": Y[1:]}, r"y has shape \(11,\)"),
        ({"y": np.c_[Y, Y]}, "1 column.*y has 2"),
        ({"sigma": Y[1:]}, r"sigma has shape \(11,\)"),
        ({"labels": ["a", "b"]}, "2 labels"),
    ],
)
def test_mismatched_lengths_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        plotted(**options)
