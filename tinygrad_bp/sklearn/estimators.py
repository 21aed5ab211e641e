"""`BPRegressor` and `BPClassifier`: their options, and the conversion of a user's table for `fit_stack`."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from numpy.random import RandomState
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from .. import nn
from ..autograd import no_grad
from ..autograd.base.types import ArrayLike, Operand
from ..exports.columns import from_arrow, with_codes
from ..optim.settings import checked_count
from ..train.data import Table
from .kinds import LM_LIMIT, Job, ModelKind, default_kinds, lm_cost, mlp_kind
from .modules import TableModel
from .predicting import in_blocks, predictor_for
from .samples import Samples, group_numbers
from .stacking import default_networks, fit_stack, one_thread
from .tables import Layout, TableLike, as_table, check_targets, target_name
from .trust import Errors, Region

ClassWeight = dict[object, float] | str | None


class _Estimator(BaseEstimator):
    """What the regressor and the classifier have in common."""

    hidden_layer_sizes: int | Sequence[int] | None
    activation: str | None
    n_networks: int | None
    max_iter: int | None
    n_jobs: int | None
    random_state: int | RandomState | None

    def _fit(
        self,
        X: TableLike,
        y: np.ndarray,
        weights: np.ndarray | None,
        groups: TableLike | None,
        outputs: int,
        loss: Callable[..., Operand],
        last: nn.Module,
    ) -> tuple[Table, np.ndarray]:
        """Learn the rows of positive weight. Return the held-out predictions and targets, and groups."""
        X = from_arrow(X)
        table = as_table(X, self)
        check_consistent_length(table, y)
        groups = None if groups is None else group_numbers(groups, len(y))
        if weights is not None:
            kept = np.flatnonzero(weights)
            groups = None if groups is None else groups[kept]
            table = table.iloc[kept] if hasattr(table, "iloc") else table[kept]
            y, weights = y[kept], weights[kept] / weights[kept].mean()
        layout = Layout.of(table)
        x = layout.numbers(table)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        samples = Samples(Table(x, y, weights), list(map(layout.columns.index, layout.categories)), groups)
        x, y_merged, weights = samples.merged(Table(x, y, weights))
        networks = default_networks(len(x)) if self.n_networks is None else self.n_networks
        epochs = None if self.max_iter is None else checked_count("max_iter", self.max_iter)

        with one_thread():  # Workers that are threads share this process's limit.
            encode = layout.encoder(x)
            is_plain = not (layout.categories or encode.flagged)
            with no_grad():
                features = x if is_plain else encode(x).data
            features, scale = _scaled(features, weights, len(encode.numeric))
            merged, networks = Table(features, y_merged, weights), checked_count("n_networks", networks)
            job = Job(merged, outputs, loss, networks, epochs, samples.groups[samples.first], seed)
            result = fit_stack(job, self._kinds(job), self.n_jobs)
            region = Region(x, features, encode.numeric, np.random.default_rng(seed))

        validate_data(self, X, skip_check_array=True)  # Only now, so that a failed fit changes nothing.
        columns = layout.columns if hasattr(X, "columns") or layout.categories else []
        self._codes = layout.codes()
        if is_plain and self._wants_plain_mlp():  # With no `Encode` layer, its equations stay short.
            self.model_ = TableModel(columns, {}, {}, scale, result.model, last)
            self.model_.fill_gaps_with = encode.fill.data.tolist()
        else:
            self.model_ = TableModel(
                columns, layout.categories, self._codes, encode, scale, result.model, last
            )
        self.weights_, self.histories_ = result.weights, result.histories
        self.n_iter_ = max(history.epochs for history in result.histories)
        self._layout, self._features, self._region = layout, nn.Sequential(encode, scale), region
        predicted = result.out_of_fold[samples.merged_into]
        held_out = ~np.isnan(predicted[:, 0])
        return Table(predicted, y, samples.weights).take(held_out), samples.groups[held_out]

    def _wants_plain_mlp(self) -> bool:
        solver = getattr(self, "solver", "auto")
        return self.hidden_layer_sizes is not None or self.activation is not None or solver != "auto"

    def _kinds(self, job: Job) -> list[ModelKind]:
        if not self._wants_plain_mlp():
            return default_kinds(job)
        solver = getattr(self, "solver", "adam")
        if self.hidden_layer_sizes is None:
            sizes = [_default_width(job, solver)]
        else:
            sizes = np.atleast_1d(self.hidden_layer_sizes).tolist()
        hidden = tuple(checked_count("Each of hidden_layer_sizes", n) for n in sizes)
        activation = "sigmoid" if self.activation == "logistic" else self.activation
        return [mlp_kind(job, hidden, activation, solver)]

    def _numbers(self, X: TableLike) -> np.ndarray:
        """New rows as numbers, with each label as its index."""
        check_is_fitted(self, "model_")
        X = from_arrow(X)
        if not hasattr(self, "_layout"):  # pickled by version 0.1
            return validate_data(self, X, reset=False, dtype=np.float64)
        table = as_table(X, self)
        if hasattr(self, "feature_names_in_") and list(getattr(X, "columns", ())) == self._layout.columns:
            return self._layout.numbers(table)  # scikit-learn takes longer to see this than we do to predict.
        validate_data(self, X if hasattr(X, "columns") else table, reset=False, skip_check_array=True)
        names = {str(name): name for name in getattr(X, "columns", ())}
        if names and names.keys() == set(self.model_.columns):
            # scikit-learn checks the order of the names only if they are text.
            table = X[[names[name] for name in self.model_.columns]]
        return self._layout.numbers(table)

    def _outputs(self, X: TableLike) -> np.ndarray:
        x = self._numbers(X)
        if hasattr(self, "_codes"):
            x = with_codes(x, self._layout.columns, self._codes)
        elif isinstance(self.model_[0], nn.Rescale) and np.isnan(x).any():  # Version 0.2's left gaps to us.
            x = self._features[0](x).data
        return predictor_for(self, self.model_)(x)

    def _check_fitted_for(self, method: str) -> None:
        check_is_fitted(self, "model_")
        if not hasattr(self, "_layout"):
            raise NotFittedError(
                f"This {type(self).__name__} was fitted by an earlier version, which did not keep what "
                f"{method} needs. It still predicts; for {method}, fit it again."
            )

    def extrapolates(self, X: TableLike) -> np.ndarray:
        """For each row, whether it is unlike the training rows, so that its prediction is a guess.

        It is if a number is outside its column's range, a label is unknown, it has a gap where training had
        none, or it is far from every training row.
        """
        self._check_fitted_for("extrapolates")
        x = self._numbers(X)
        return self._region.excludes(x, in_blocks(self._features, x))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


def _default_width(job: Job, solver: str) -> int:
    """The widest hidden layer that Levenberg-Marquardt can afford, or else one that suits Adam."""
    if solver != "adam":
        for units in range(30, 9, -1):
            if lm_cost(job, (units,)) <= LM_LIMIT:
                return units
    return 10 if solver == "lm" else 100


def _check_given(estimator: BaseEstimator, y: TableLike) -> None:
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    check_targets(y)


def _row_weights(sample_weight: ArrayLike | None, y: np.ndarray) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = _check_sample_weight(sample_weight, y, dtype=np.float64, ensure_non_negative=True)
    if not weights.any():
        raise ValueError("Every sample_weight is zero. At least one must be above zero.")
    return weights


def _standardised(
    columns: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The columns with mean 0 and spread 1; their means; and their spreads, 0 for a constant column."""
    low, high = columns.min(0), columns.max(0)
    width = np.where(high - low > 4 * np.spacing(np.maximum(abs(low), abs(high))), high - low, np.inf)
    scaled = columns - low
    scaled /= width  # From 0 to 1, where squares cannot overflow or vanish.
    weights = np.ones(len(columns)) if weights is None else weights / weights.mean()
    mean = np.einsum("i,ij->j", weights, scaled) / len(columns)
    scaled -= mean
    spread = np.sqrt(np.einsum("i,ij,ij->j", weights, scaled, scaled) / len(columns))
    scaled /= np.where(spread > 0, spread, 1)
    width[spread == 0] = 0
    return scaled, low + mean * width, spread * width


def _scaled(features: np.ndarray, weights: np.ndarray | None, numeric: int) -> tuple[np.ndarray, nn.Rescale]:
    """Standardised features, and the layer that gives them. Indicators, which come last, are only centred."""
    scaled, mean, spread = _standardised(features, weights)
    scaled[:, numeric:] *= spread[numeric:]  # Or a rare label would count as an outlier.
    spread[numeric:] = spread[numeric:] > 0
    # Nothing was learned about a constant column, so its other values must not move a prediction.
    return scaled, nn.Rescale(mean, 1 / np.where(spread > 0, spread, np.inf))


class BPRegressor(RegressorMixin, _Estimator):
    """Fits numbers from a table as it comes, with text, gaps and raw units, and with no tuning.

    >>> X = np.linspace(5000, 6000, 40)[:, None]
    >>> round(BPRegressor(random_state=0).fit(X, np.sin(X[:, 0] / 300)).score(X, np.sin(X[:, 0] / 300)), 3)
    1.0

    By default it blends a few kinds of model. Name any of the first three options to get plain networks.

    Args:
        hidden_layer_sizes: Such as `20` or `(20, 20)`.
        activation: "tanh", "sigmoid" (or "logistic") or "relu". By default tanh for "lm", relu for "adam".
        solver: "lm" (Bayesian Levenberg-Marquardt), "adam", or "auto" for "lm" where that is affordable.
        n_networks: How many networks of each kind to average. By default 5, falling to 1 above 30,000 rows.
        max_iter: The most epochs for each network.
        n_jobs: How many networks joblib trains at once; by default, threads use all cores. The result does
            not depend on it.
        random_state: A seed, for the same result each time.

    Attributes:
        model_: A Module from raw inputs to raw outputs, which has the `columns` and `categories`.
        cv_error_: The out-of-fold RMSE, one for each output if `y` is 2-D; or the classifier's log loss.
        weights_: The weight of each kind of model in it, by name.
        histories_: The `History` of each network in it, in standardised units.
    """

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] | None = None,
        activation: str | None = None,
        *,
        solver: str = "auto",
        n_networks: int | None = None,
        max_iter: int | None = None,
        n_jobs: int | None = None,
        random_state: int | RandomState | None = None,
    ) -> None:
        self.hidden_layer_sizes, self.activation, self.solver = hidden_layer_sizes, activation, solver
        self.n_networks, self.max_iter = n_networks, max_iter
        self.n_jobs, self.random_state = n_jobs, random_state

    def fit(
        self,
        X: TableLike,
        y: TableLike,
        sample_weight: ArrayLike | None = None,
        groups: TableLike | None = None,
    ) -> Self:
        """Train on the rows of `X`. `y` has one number or one row of numbers for each.

        `groups` has each row's subject, batch or period. The errors and intervals are then for new groups.
        """
        if self.solver not in ("auto", "lm", "adam"):
            raise ValueError(f'solver must be "auto", "lm" or "adam", not {self.solver!r}.')
        _check_given(self, y)
        name = target_name(y)
        if np.asarray(y).dtype.kind in "mM":
            raise ValueError(f"The target {name!r} holds dates or times. Turn it into numbers, such as days.")
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y", estimator=self)
        weights, targets = _row_weights(sample_weight, y), np.array(y.reshape(len(y), -1), order="C")
        counted = slice(None) if weights is None else weights > 0
        targets[counted], mean, spread = _standardised(
            targets[counted], weights if weights is None else weights[counted]
        )
        # A constant target needs no network: a scale this small leaves nothing of its output.
        spread = np.where(spread > 0, spread, np.maximum(abs(mean), 1e-200) * 2.0**-80)
        to_raw = nn.Rescale(-mean / spread, spread)
        held_out, groups = self._fit(X, targets, weights, groups, targets.shape[1], nn.mse_loss, to_raw)
        pairs = zip(to_raw(held_out.x).data.T, to_raw(held_out.y).data.T)
        self._errors = [
            Errors(Table(*pair, held_out.weights), groups, len(self.weights_) + 1) for pair in pairs
        ]
        self._gives_vector = y.ndim == 1
        rmse = spread * np.sqrt(np.average((held_out.x - held_out.y) ** 2, axis=0, weights=held_out.weights))
        self.cv_error_ = rmse.item() if self._gives_vector else rmse
        return self

    def predict(self, X: TableLike) -> np.ndarray:
        """What `model_` gives for each row, shaped as `y` was."""
        return self._shaped(self._outputs(X))

    def predict_interval(self, X: TableLike, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """The low and the high ends of intervals that hold the fraction `level` of new rows' targets.

        They are sized by the errors on held-out rows, so they say nothing of a row that `extrapolates`.
        """
        self._check_fitted_for("predict_interval")
        outputs = self._outputs(X)
        half = np.stack([errors.half_width(y, level) for errors, y in zip(self._errors, outputs.T)], axis=1)
        return self._shaped(outputs - half), self._shaped(outputs + half)

    def _shaped(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, 0] if self._gives_vector else outputs

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class BPClassifier(ClassifierMixin, _Estimator):
    """Sorts the rows of a table as it comes into classes, with calibrated probabilities and no tuning.

    >>> BPClassifier(random_state=0).fit([[1.1], [1.2], [1.8], [1.9]], list("aabb")).predict([[1.0]]).tolist()
    ['a']

    It has `BPRegressor`'s options and attributes, but no `solver`. `class_weight` is a dict from
    class to weight, or "balanced". `model_` gives the probability of each of `classes_`.
    """

    class_weight: ClassWeight = None  # for those that version 0.1 pickled

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] | None = None,
        activation: str | None = None,
        *,
        class_weight: ClassWeight = None,
        n_networks: int | None = None,
        max_iter: int | None = None,
        n_jobs: int | None = None,
        random_state: int | RandomState | None = None,
    ) -> None:
        self.hidden_layer_sizes, self.activation = hidden_layer_sizes, activation
        self.class_weight, self.n_networks, self.max_iter = class_weight, n_networks, max_iter
        self.n_jobs, self.random_state = n_jobs, random_state

    def fit(
        self,
        X: TableLike,
        y: TableLike,
        sample_weight: ArrayLike | None = None,
        groups: TableLike | None = None,
    ) -> Self:
        """Train on the rows of `X`. `y` has a label for each: numbers or strings.

        `groups` has each row's subject, batch or period. The probabilities are then those for new groups.
        """
        _check_given(self, y)
        name = target_name(y)
        y = np.asarray(y)  # or scikit-learn would turn nullable integers and booleans into floats
        if y.dtype == object and not any(isinstance(label, str) for label in y.flat):
            y = np.array(y.tolist())
        y = column_or_1d(
            check_array(y, ensure_2d=False, dtype=None, input_name="y", estimator=self), warn=True
        )
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(
                f"The target {name!r} has only one class, {classes.tolist()[0]!r}. "
                "Give examples of two or more."
            )
        weights = _row_weights(sample_weight, y)
        if self.class_weight is not None:
            if self.class_weight == "balanced":  # scikit-learn 1.6 would count rows, not their weights.
                totals = np.bincount(labels, weights)
                by_class = totals.mean() / np.where(totals > 0, totals, np.inf)
            else:
                by_class = compute_class_weight(self.class_weight, classes=classes, y=y)
            if not (np.isfinite(by_class).all() and by_class.min() >= 0 and by_class.any()):
                raise ValueError(
                    f"class_weight must be finite, 0 or more and not all 0, not {self.class_weight}."
                )
            weights = _row_weights(by_class[labels] * (1 if weights is None else weights), y)
        held_out, _ = self._fit(X, labels, weights, groups, len(classes), nn.cross_entropy, nn.Softmax())
        self.cv_error_ = nn.cross_entropy(held_out.x, held_out.y, sample_weight=held_out.weights).item()
        self.classes_ = classes
        return self

    def predict_proba(self, X: TableLike) -> np.ndarray:
        """What `model_` gives: for each row, the probability of each of `classes_`."""
        return self._outputs(X)

    def predict(self, X: TableLike) -> np.ndarray:
        """The likeliest class of each row."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


BPRegressor.__module__ = BPClassifier.__module__ = __package__  # the name that pickles keep
