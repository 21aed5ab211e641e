import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tinygrad_bp import Value, nn
from tinygrad_bp.nn.losses import LOSSES

bce = nn.binary_cross_entropy_with_logits

PREDICTION = np.array([[0.3, -1.4, 2.0], [1.1, 0.2, -0.6], [-2.5, 0.9, 0.0], [0.7, 3.0, -0.1]])
TARGET = np.array([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1], [0.1, 0.1, 0.8], [0.25, 0.7, 0.05]])
WEIGHTS = np.array([1, 3, 0, 2])

DEFINITIONS = {
    nn.mse_loss: lambda p, t: np.mean((p - t) ** 2),
    nn.sse_loss: lambda p, t: np.sum((p - t) ** 2),
    nn.mae_loss: lambda p, t: np.mean(abs(p - t)),
    nn.huber_loss: lambda p, t: np.mean(np.where(abs(p - t) < 1, (p - t) ** 2 / 2, abs(p - t) - 0.5)),
    bce: lambda p, t: np.mean(t * np.log(1 + np.exp(-p)) + (1 - t) * np.log(1 + np.exp(p))),
    nn.cross_entropy: lambda p, t: -np.sum(t * np.log(np.exp(p) / np.exp(p).sum(1, keepdims=True))) / len(p),
}


def differences(f, x, step=1e-6):
    nudges = step * np.eye(x.size).reshape(-1, *x.shape)
    derivatives = np.array([(f(x + nudge) - f(x - nudge)) / (2 * step) for nudge in nudges])
    return derivatives.reshape(x.shape + derivatives.shape[1:])


def value_and_gradient(loss, prediction, *args, **options):
    p = Value(prediction)
    result = loss(p, *args, **options)
    result.backward()
    return result.data, p.grad


@pytest.mark.parametrize("loss", LOSSES)
class TestEveryLoss:
    def test_value_and_gradients_follow_the_definition(self, loss):
        definition, target = DEFINITIONS[loss], Value(TARGET)
        value, gradient = value_and_gradient(loss, PREDICTION, target)
        assert value == pytest.approx(definition(PREDICTION, TARGET))
        assert_allclose(gradient, differences(lambda p: definition(p, TARGET), PREDICTION), atol=1e-7)
        assert_allclose(target.grad, differences(lambda t: definition(PREDICTION, t), TARGET), atol=1e-7)

    def test_a_weight_counts_like_repeating_the_row(self, loss):
        def repeated(p):
            return DEFINITIONS[loss](p.repeat(WEIGHTS, 0), TARGET.repeat(WEIGHTS, 0))

        value, gradient = value_and_gradient(loss, PREDICTION, TARGET, sample_weight=WEIGHTS.tolist())
        assert value == pytest.approx(repeated(PREDICTION))
        assert_allclose(gradient, differences(repeated, PREDICTION), atol=1e-7)

    def test_the_weights_have_a_gradient_too(self, loss):
        weights = Value(WEIGHTS + 0.5)
        loss(PREDICTION, TARGET, sample_weight=weights).backward()
        expected = differences(lambda w: loss(PREDICTION, TARGET, sample_weight=w).item(), WEIGHTS + 0.5)
        assert_allclose(weights.grad, expected, atol=1e-7)

    @pytest.mark.parametrize("weights", [None, WEIGHTS])
    def test_second_derivatives_match_differences_of_the_gradient(self, loss, weights):
        expected = differences(
            lambda p: value_and_gradient(loss, p, TARGET, sample_weight=weights)[1], PREDICTION
        )
        assert_allclose(
            bp.hessian(lambda p: loss(p, TARGET, sample_weight=weights))(PREDICTION), expected, atol=1e-7
        )

    @pytest.mark.parametrize("weights", [None, WEIGHTS, WEIGHTS / 7, WEIGHTS > 0])
    def test_float32_stays_float32(self, loss, weights):
        value, gradient = value_and_gradient(
            loss, PREDICTION.astype(np.float32), TARGET, sample_weight=weights
        )
        assert value.dtype == gradient.dtype == np.float32
        assert value == pytest.approx(loss(PREDICTION, TARGET, sample_weight=weights).item(), rel=1e-5)

    @pytest.mark.filterwarnings("error")
    @pytest.mark.parametrize("dtype", [np.float32, np.float64])
    def test_huge_predictions_give_finite_derivatives(self, loss, dtype):
        p = (PREDICTION * 1e4).astype(dtype)
        curvature = bp.hessian(lambda p: loss(p, TARGET, sample_weight=WEIGHTS))(p)
        for found in (*value_and_gradient(loss, p, TARGET, sample_weight=WEIGHTS), curvature):
            assert np.isfinite(found).all()

    def test_a_nan_prediction_is_not_hidden(self, loss):
        assert np.isnan(loss([[np.nan, 1.0]], [[0, 1]]).item())

    def test_it_is_one_node(self, loss):
        p = Value(PREDICTION)
        assert loss(p, TARGET, sample_weight=WEIGHTS).inputs[0] is p

    @pytest.mark.parametrize("target", [TARGET.T, TARGET[0], TARGET[:1], TARGET[:, :2], 0.5])
    def test_shapes_are_never_broadcast(self, loss, target):
        with pytest.raises(ValueError, match=r"shape \(4, 3\)"):
            loss(PREDICTION, target)

    @pytest.mark.parametrize(
        "weights", [[1, 1, 1], [1, -1, 1, 1], [0, 0, 0, 0], [1, np.nan, 1, 1], [1, np.inf, 1, 1], 2, TARGET]
    )
    def test_bad_weights_are_refused(self, loss, weights):
        with pytest.raises(ValueError, match="sample_weight"):
            loss(PREDICTION, TARGET, sample_weight=weights)


def test_a_vector_stands_for_a_column():
    assert nn.mse_loss([[2], [4], [9]], [2, 4, 9]).item() == 0
    assert nn.mse_loss([2, 4, 9], [[2], [4], [9]]).item() == 0


def test_scalars_and_lists_of_values_are_predictions():
    a, b = Value(1.0), Value(2.0)
    (nn.sse_loss([a, b], [0, 5]) + nn.mse_loss(a, 3, sample_weight=[2])).backward()
    assert (a.grad, b.grad) == (2 - 4, -6)


def test_small_integers_do_not_wrap_around():
    assert nn.mse_loss(np.uint8([0]), np.uint8([200])).item() == 40000


def test_the_mean_of_nothing_is_refused():
    with pytest.raises(ValueError, match="empty"):
        nn.mse_loss(np.zeros((0, 1)), np.zeros((0, 1)))


def test_huber_turns_straight_at_delta():
    value, gradient = value_and_gradient(nn.huber_loss, [1.0, -10.0], [0, 0], delta=2)
    assert value == (0.5 + 18) / 2
    assert_array_equal(gradient, [0.5, -1])
    with pytest.raises(ValueError, match="delta"):
        nn.huber_loss([1], [1], delta=0)


def test_binary_cross_entropy_has_no_kink_at_zero():
    value, gradient = value_and_gradient(bce, [0, 0], [1, 0])
    assert value == pytest.approx(0.6931471806)
    assert_allclose(gradient, [-0.25, 0.25])
    assert bp.hessian(lambda p: bce(p, 1))(0.0) == pytest.approx(0.25)


def test_saturated_scores_keep_their_loss_and_gradient():
    assert value_and_gradient(bce, 50, 0) == (50, 1)
    assert bce(50, 1).item() == pytest.approx(np.exp(-50), rel=1e-12, abs=0)
    value, gradient = value_and_gradient(nn.cross_entropy, [1000, 0, -1000], 1)
    assert value == 1000
    assert_array_equal(gradient, [1, -1, 0])


def test_an_impossible_class_that_does_not_occur_costs_nothing():
    value, gradient = value_and_gradient(nn.cross_entropy, [[0, 0, -np.inf]], [0])
    assert value == pytest.approx(np.log(2))
    assert_allclose(gradient, [[-0.5, 0.5, 0]])
    assert bce([np.inf, -np.inf], [1, 0]).item() == 0


@pytest.mark.parametrize("label", [[2], [2.0], [[2]], np.uint8([2]), [[0, 0, 1]], [[False, False, True]]])
def test_a_class_may_be_a_number_or_a_one_hot_row(label):
    assert nn.cross_entropy([[0, 1, 2]], label).item() == pytest.approx(0.4076059644)


@pytest.mark.parametrize("label", [-1, 3, 1.5, np.nan])
def test_a_bad_label_is_named_with_its_row(label):
    with pytest.raises(ValueError, match=f"label {label} in row 1.* 0 to 2"):
        nn.cross_entropy([[0, 1, 2]] * 2, [0, label])


def test_targets_that_are_not_probabilities_are_refused():
    with pytest.raises(ValueError, match="from 0 to 1"):
        bce([0.3, 0.4], [-1, 1])
    with pytest.raises(ValueError, match="add up to 1"):
        nn.cross_entropy([[0, 1, 2]], [[1, 1, 0]])


def test_one_column_of_logits_is_pointed_to_the_binary_loss():
    with pytest.raises(ValueError, match="binary_cross_entropy_with_logits"):
        nn.cross_entropy([[0.3], [0.4]], [0, 0])


@pytest.mark.parametrize("loss", LOSSES)
def test_the_terms_make_up_the_sum_and_the_mean(loss):
    terms = loss(PREDICTION, TARGET, reduction="none").data
    assert terms.shape == ((4,) if loss is nn.cross_entropy else (4, 3))
    assert_allclose(terms[1].sum(), loss(PREDICTION[1:2], TARGET[1:2], reduction="sum").item())
    assert loss(PREDICTION, TARGET, reduction="mean").item() == pytest.approx(terms.mean())
    assert bp.gradcheck(
        lambda p: loss(p, TARGET, sample_weight=WEIGHTS, reduction="none") ** 2, PREDICTION + 0.01
    )
    with pytest.raises(ValueError, match="reduction"):
        loss(PREDICTION, TARGET, reduction="max")


def test_a_class_weight_counts_like_that_weight_on_each_of_its_rows():
    labels, weight = np.array([0, 2, 2, 1]), np.array([1, 0.5, 4])
    expected = nn.cross_entropy(PREDICTION, labels, sample_weight=WEIGHTS * weight[labels]).item()
    assert nn.cross_entropy(PREDICTION, labels, sample_weight=WEIGHTS, weight=weight).item() == pytest.approx(
        expected
    )
    assert nn.cross_entropy(PREDICTION[0], 2, weight=[1, 1, 0]).item() == 0
    assert nn.cross_entropy(Value(np.float32(PREDICTION)), labels, weight=weight).dtype == np.float32


def test_smoothing_spreads_a_fraction_of_each_label_over_all_classes():
    labels = np.array([0, 2, 2, 1])
    expected = DEFINITIONS[nn.cross_entropy](PREDICTION, 0.7 * np.eye(3)[labels] + 0.1)
    assert nn.cross_entropy(PREDICTION, labels, label_smoothing=0.3).item() == pytest.approx(expected)


def test_pytorchs_layout_of_cross_entropy_is_explained():
    with pytest.raises(ValueError, match="moveaxis"):
        nn.cross_entropy(np.zeros((2, 3, 5)), np.zeros((2, 5)))
    with pytest.raises(ValueError, match="weight="):
        nn.cross_entropy(PREDICTION, [0, 1, 2, 0], sample_weight=[1, 2, 3])


@pytest.mark.parametrize("loss", [nn.cross_entropy, nn.binary_cross_entropy_with_logits])
def test_unnamed_weights_are_refused_where_pytorch_means_others(loss):
    with pytest.raises(TypeError, match=r"weight=.*sample_weight="):
        loss(np.eye(3), np.eye(3), [1, 2, 3])


@pytest.mark.parametrize("weight", [None, 2, [1, 0, 3], WEIGHTS[:, None], 1 + TARGET])
@pytest.mark.parametrize("pos_weight", [None, [4, 0, 0.5]])
@pytest.mark.parametrize("target", [TARGET, TARGET.round()])
def test_binary_weights_multiply_the_terms_as_in_pytorch(weight, pos_weight, target):
    def definition(p):
        w, yes = (1 if x is None else np.asarray(x) for x in (weight, pos_weight))
        return np.mean(w * (yes * target * np.logaddexp(0, -p) + (1 - target) * np.logaddexp(0, p)))

    loss = functools.partial(nn.binary_cross_entropy_with_logits, weight=weight, pos_weight=pos_weight)
    value, gradient = value_and_gradient(loss, PREDICTION, target)
    assert value == pytest.approx(definition(PREDICTION))
    assert_allclose(gradient, differences(definition, PREDICTION), atol=1e-7)
    assert loss(Value(PREDICTION.astype(np.float32)), target).dtype == np.float32


@pytest.mark.parametrize("name", ["weight", "pos_weight"])
@pytest.mark.parametrize("weights", [[1, 2], np.ones((1, 4, 3)), -1, np.nan])
def test_bad_binary_weights_are_named(name, weights):
    with pytest.raises(ValueError, match=f"^{name} "):
        nn.binary_cross_entropy_with_logits(PREDICTION, TARGET, **{name: weights})
