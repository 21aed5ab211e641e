import inspect

import numpy as np
import pytest

import tinygrad_bp as bp
from tinygrad_bp.train.history import History

plt = pytest.importorskip("matplotlib.pyplot")
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_history_shows_both_losses_the_goal_and_the_best_epoch_on_a_log_scale():
    given = plt.subplots()[1]
    ax = bp.plot_history(History(loss=[4, 2, 1], val_loss=[5, 3, 4], goal=0.01, best_epoch=2), given)
    lines = {line.get_label(): line.get_xydata().tolist() for line in ax.lines}
    assert ax is given and ax.get_yscale() == "log" and ax.get_ylim()[0] < 0.01
    assert lines["training"] == [[1, 4], [2, 2], [3, 1]]
    assert lines["validation"][2] == [3, 4]
    assert lines["best epoch, 2"] == [[2, 3]]
    assert lines["goal 0.01"][0][1] == 0.01


@pytest.mark.parametrize("losses", [[], [0.0], [1.0, -1.0]])
def test_losses_that_a_log_scale_cannot_show_get_a_linear_one(losses):
    assert bp.plot_history(History(loss=losses)).get_yscale() == "linear"


def curves(ax):
    return {line.get_label(): list(line.get_ydata()) for line in ax.lines}


@pytest.mark.parametrize(
    "losses",
    [[4, 2], np.array([[4], [2]]), [bp.Value(4.0), bp.Value(2.0)], bp.Value([4.0, 2.0]), range(4, 0, -2)],
)
def test_a_plain_list_of_losses_is_one_run_counted_in_steps(losses):
    ax = bp.plot_history(losses)
    assert curves(ax) == {"training": [4, 2]} and (ax.get_xlabel(), ax.get_yscale()) == ("step", "log")


def test_each_of_several_runs_has_its_name_and_one_colour():
    ax = bp.plot_history({"$_$": History(loss=[4, 2], val_loss=[5, 3]), 0.1: [3, 2, 1]})
    ax.figure.canvas.draw()
    assert curves(ax) == {"$_$": [4, 2], "$_$, validation": [5, 3], "0.1": [3, 2, 1]}
    first, validation, second = (line.get_color() for line in ax.lines)
    assert first == validation != second
    assert curves(bp.plot_history([History(loss=[1]), [3, 2]])) == {"run 1": [1], "run 2": [3, 2]}


def test_a_data_frames_columns_are_runs_and_a_series_is_one():
    table = pytest.importorskip("pandas").DataFrame({"a": [2, 1], "b": [4, 3]}, index=[7, 8])
    assert curves(bp.plot_history(table)) == {"a": [2, 1], "b": [4, 3]}
    assert curves(bp.plot_history(table.b)) == {"training": [4, 3]}


def test_accuracy_has_a_second_panel_unless_one_axes_is_given():
    history = History(loss=[4, 2], val_loss=[5, 3], accuracy=[0.5, 1], val_accuracy=[0.25, 0.75])
    ax = bp.plot_history(history)
    loss, accuracy = ax.figure.axes
    assert loss is ax and curves(accuracy) == {"training": [50, 100], "validation": [25, 75]}
    assert len(bp.plot_history(history, plt.subplots()[1]).figure.axes) == 1
    pair = plt.subplots(2)[1]
    assert bp.plot_history(history, pair) is pair[0] and curves(pair[1]) == curves(accuracy)


def test_predictions_may_be_a_value_and_a_column():
    ax = bp.plot_predictions([1, 2, 3], bp.Value([[1.0], [2.0], [4.0]]))
    assert ax.collections[0].get_offsets().tolist() == [[1, 1], [2, 2], [3, 4]]
    assert ax.collections[0].get_label() == "R² = 0.5000"
    assert ax.get_xlim() == ax.get_ylim()


def test_each_output_has_a_panel_in_its_own_units_and_missing_points_are_counted():
    given = plt.subplots()[1]
    ax = bp.plot_predictions([[1, 5e6], [2, 5e6], [3, 5e6]], [[1, 5e6], [2, 5e6], [np.nan, 5e6]], given)
    first, second = ax.figure.axes
    assert first is ax is given and first.get_position().x1 < second.get_position().x0
    assert (first.get_title(), second.get_title()) == ("output 1", "output 2")
    assert first.collections[0].get_label() == "R² = 1.0000, 1 not finite"
    assert first.get_xlim()[1] < 4 and second.get_xlim()[0] > 4e6


@pytest.mark.parametrize("outputs", [2, 3, 4])
@pytest.mark.parametrize("scale", [1, 5, 1e6])
def test_the_titles_of_several_outputs_lie_inside_the_figure(outputs, scale):
    y = scale * np.random.default_rng(0).normal(size=(30, outputs))
    figure = bp.plot_predictions(y, y).figure
    figure.canvas.draw()
    assert all(ax.title.get_window_extent().y1 < figure.bbox.y1 - 2 for ax in figure.axes)


def test_help_shows_a_short_signature():
    assert len(str(inspect.signature(bp.plot_predictions))) < 100


def test_a_data_frames_columns_name_and_match_the_outputs():
    table = pytest.importorskip("pandas").DataFrame({"$_$": [1, 2, 3], "rate": [6, 4, 5]})
    figure = bp.plot_predictions(table, table[["rate", "$_$"]]).figure
    figure.canvas.draw()
    assert [ax.get_title() for ax in figure.axes] == ["$_$", "rate"]
    assert [ax.collections[0].get_label() for ax in figure.axes] == ["R² = 1.0000"] * 2


@pytest.mark.parametrize(
    ("shape", "says"), [((1, 300), r"pass \.T"), ((2, 30), r"pass \.T"), ((99, 40), "up to 36")]
)
def test_samples_in_columns_and_too_many_outputs_are_refused(shape, says):
    with pytest.raises(ValueError, match=says):
        bp.plot_predictions(np.ones(shape), np.ones(shape))
    assert not plt.get_fignums()


def test_bad_arguments_are_explained():
    with pytest.raises(ValueError, match="one row per sample"):
        bp.plot_predictions([1, 2, 3], [1, 2])
    with pytest.raises(TypeError, match="History"):
        bp.plot_history(0.5)
    with pytest.raises(ValueError, match="one list of losses for each run"):
        bp.plot_history([(1.0, 2.0)] * 100)
    with pytest.raises(ValueError, match="one loss for each step"):
        bp.plot_history({"a": np.ones((5, 2))})
    assert not plt.get_fignums()
