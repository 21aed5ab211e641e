import numpy as np
import pytest

import tinygrad_bp as bp
from tinygrad_bp import nn

plt = pytest.importorskip("matplotlib.pyplot")
pytestmark = pytest.mark.filterwarnings("error")

X = np.random.default_rng(0).uniform(-2, 2, (40, 2))
RIGHT = X[:, 0] > 0.5


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def counts(ax):
    """The matrix as a reader sees it: (actual, predicted) to the number in that cell."""
    names = [label.get_text() for label in ax.get_yticklabels()]
    assert names == [label.get_text() for label in ax.get_xticklabels()]
    return {(names[t.get_position()[1]], names[t.get_position()[0]]): int(t.get_text()) for t in ax.texts}


def class_at(ax, *point):
    """The label of the samples whose colour fills the plane at this point."""
    fills = [
        c for c in ax.collections if getattr(c, "filled", False) and c.get_paths()[0].contains_point(point)
    ]
    colours = [tuple(fill.get_facecolor()[0, :3]) for fill in fills]
    samples = [c for c in ax.collections if not hasattr(c, "filled")]
    return "+".join(c.get_label() for c in samples if tuple(c.get_facecolor()[0, :3]) in colours)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize("actual", [[0, 0, 1, 2], [[0.0], [0.0], [1.0], [2.0]], np.eye(3)[[0, 0, 1, 2]]])
@pytest.mark.parametrize(
    "predicted", [[0, 2, 1, 2], [0.0, 2.0, 1.0, 2.0], bp.Value(np.eye(3)[[0, 2, 1, 2]] - 5)]
)
def test_rows_are_actual_and_columns_predicted_from_labels_or_scores(actual, predicted):
    ax = bp.plot_confusion_matrix(actual, predicted)
    assert counts(ax) == {("0", "0"): 1, ("0", "2"): 1, ("1", "1"): 1, ("2", "2"): 1}
    assert ax.get_title() == "3 of 4 right (75.0%)"


@pytest.mark.parametrize(
    ("actual", "predicted", "classes"),
    [
        (["dog", "cat", "dog"], ["dog", "cat", "cat"], None),
        (["dog", "cat", "dog"], [1, 0, 0], None),
        (["dog", "cat", "dog"], [True, False, False], None),
        (["dog", "cat", "dog"], [0.9, 0.2, 0.4], None),
        (["dog", "cat", "dog"], [[9, 1], [1, 9], [1, 9]], ["dog", "cat"]),
        ([0, 1, 0], [0, 1, 1], ["dog", "cat"]),
    ],
)
def test_text_names_the_classes_in_sorted_or_in_given_order(actual, predicted, classes):
    ax = bp.plot_confusion_matrix(actual, predicted, classes=classes)
    assert counts(ax) == {("dog", "dog"): 1, ("cat", "cat"): 1, ("dog", "cat"): 1}


@pytest.mark.parametrize(
    ("actual", "predicted", "cells"),
    [
        ([0, 2], np.eye(4)[[3, 2]], {("0", "3"), ("2", "2")}),
        ([1, 2, 3], np.eye(3), {("1", "1"), ("2", "2"), ("3", "3")}),
        ([1, 1], [0.2, 0.9], {("1", "0"), ("1", "1")}),
        ([5, 7], [5, 9], {("5", "5"), ("7", "9")}),
        ([5.0, 7.0, 8.0], [5.0, 9.0, 8.0], {("5", "5"), ("7", "9"), ("8", "8")}),
        ([True, False], [0.7, 0.6], {("True", "True"), ("False", "True")}),
        ([-1, 1], [False, False], {("-1", "-1"), ("1", "-1")}),
    ],
)
def test_classes_need_not_count_from_zero_or_all_be_present(actual, predicted, cells):
    assert set(counts(bp.plot_confusion_matrix(actual, predicted))) == cells


@pytest.mark.parametrize(
    ("actual", "predicted", "options", "says"),
    [
        ([0, 1], [0, 1, 1], {}, "one row per sample"),
        ([], [], {}, "shape"),
        ([0, np.nan], [0, 1], {}, "row 1"),
        (["a", None], ["a", "a"], {}, "row 1"),
        ([0, 1], [0.2, np.nan], {}, "NaN at row 1"),
        (["a", "b"], np.eye(3)[:2], {}, "classes="),
        ([0, 1, 2], [0.1, 0.8, 2.2], {}, "One output"),
        ([0, 2], [0, 1], {"classes": ["a", "b"]}, "label 2"),
        ([0, 1], [0, 1], {"classes": ["a", "a"]}, "once"),
        (np.arange(99) / 7, np.arange(99) / 8, {}, "plot_predictions"),
    ],
)
def test_labels_that_make_no_matrix_are_explained(actual, predicted, options, says):
    with pytest.raises(ValueError, match=says):
        bp.plot_confusion_matrix(actual, predicted, **options)
    assert not plt.get_fignums()


@pytest.mark.parametrize(
    ("model", "labels", "threshold"),
    [
        (lambda x: 3 * (x[:, :1] - 0.5), (0, 1), 0),
        (lambda x: bp.sigmoid(3 * (x[:, 0] - 0.5)), ("no", "yes"), 0.5),
        (lambda x: bp.sigmoid(3 * (x[:, 0] - 0.5)), (0.1, 0.9), 0.5),
        (lambda x: 0.5 + 0.6 * np.tanh(3 * (x[:, 0] - 0.5)), (0, 1), 0.5),
        (lambda x: np.tanh(3 * (x[:, 0] - 0.5)), (-1, 1), 0),
        (lambda x: 3 + np.tanh(3 * (x[:, 0] - 0.5)), (2, 4), 3),
    ],
    ids=["logit", "probability", "soft targets", "least squares", "signs", "other numbers"],
)
def test_one_output_is_cut_where_its_kind_changes_class(model, labels, threshold):
    ax = bp.plot_decision_boundary(model, X.tolist(), [labels[int(right)] for right in RIGHT])
    assert [class_at(ax, 0.48, 1), class_at(ax, 0.52, 1)] == [str(label) for label in labels]
    assert legend(ax)[-1] == f"output = {threshold}"


def test_a_threshold_of_your_own_moves_the_boundary():
    ax = bp.plot_decision_boundary(lambda x: x[:, 1], X, RIGHT, threshold=1.5)
    assert (class_at(ax, 0, 1.45), class_at(ax, 0, 1.55)) == ("False", "True")


def test_a_module_is_drawn_in_evaluation_mode_and_left_as_it_was():
    model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.Dropout(0.9))
    model[0].weight.data = np.array([[1.0, 0], [-1, 0], [0, 1]])
    labels = (X @ model[0].weight.data.T).argmax(axis=1)
    ax = bp.plot_decision_boundary(model, X, labels, classes=["east", "west", "$_$"])
    ax.figure.canvas.draw()
    assert [class_at(ax, *point) for point in ((1, 0.9), (-1, -1), (0.9, 1))] == ["east", "west", "$_$"]
    west = next(c for c in ax.collections if c.get_label() == "west")
    assert np.array_equal(west.get_offsets(), X[labels == 1]) and model.training


def test_an_estimator_gets_its_columns_which_name_the_axes():
    pd, trees = pytest.importorskip("pandas"), pytest.importorskip("sklearn.tree")
    table, kinds = (
        pd.DataFrame(X, columns=["wing", "$_$"]),
        pd.Series(np.where(RIGHT, "b", "a"), dtype="category"),
    )
    tree = trees.DecisionTreeClassifier().fit(table, kinds)
    ax = bp.plot_decision_boundary(tree, table, kinds)
    ax.figure.canvas.draw()
    assert (ax.get_xlabel(), ax.get_ylabel(), legend(ax)) == ("wing", "$_$", ["a", "b"])
    assert (class_at(ax, -1, 0), class_at(ax, 1.5, 0)) == ("a", "b")
    assert class_at(bp.plot_decision_boundary(tree.predict_proba, table, kinds), 1.5, 0) == "b"


def test_a_class_that_only_the_estimator_knows_keeps_its_region():
    labels = RIGHT + 1.0 * (X[:, 0] > 1.2)
    tree = pytest.importorskip("sklearn.tree").DecisionTreeClassifier().fit(X, labels)
    ax = bp.plot_decision_boundary(tree, X[labels < 2], labels[labels < 2], plt.subplot(xlim=(-2, 2)))
    assert class_at(ax, 1.9, 0) == "2"


def test_the_plane_covers_what_the_axes_show_already():
    given = plt.subplots()[1]
    given.plot(9, 0, "x", label="new")
    ax = bp.plot_decision_boundary(lambda x: x[:, 0] > 0.5, X, RIGHT, given)
    assert ax is given and class_at(ax, 9, 0) == "True" and "new" in legend(ax)


def test_the_plane_is_blank_where_the_model_has_no_answer():
    ax = bp.plot_decision_boundary(lambda x: np.where(x[:, 1] > 0, x[:, 0] - 0.5, np.nan), X, RIGHT)
    assert (class_at(ax, 1, 1), class_at(ax, 1, -1)) == ("True", "")


@pytest.mark.parametrize("model", [lambda x: np.ones(len(x), int), lambda x: np.full(len(x), 0.8)])
def test_a_model_with_one_answer_fills_the_plane(model):
    assert class_at(bp.plot_decision_boundary(model, [[0, 5], [1, 5], [np.nan, 0]], [0, 1, 0]), 0, 5) == "1"


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ((X, RIGHT, None), "model first"),
        ((nn.Linear(3, 1), np.ones((40, 3)), RIGHT), "two inputs"),
        ((nn.Linear(2, 1), X, RIGHT[1:]), "39 labels"),
        ((lambda x: x[0] - x[1], X, RIGHT), "each row"),
        ((lambda x: x * np.nan, X, RIGHT), "NaN everywhere"),
    ],
)
def test_what_has_no_boundary_is_explained(arguments, says):
    with pytest.raises((TypeError, ValueError), match=says):
        bp.plot_decision_boundary(*arguments)
    assert not plt.get_fignums()
