"""Checks the argument `metric`, and applies its scikit-learn scorer to finished predictions."""

import threading
import warnings
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from vmapnets._data.read.targets import Targets
from vmapnets._scoring.scores import SCORES
from vmapnets._settings.functions import Function, function_name, is_scorer, name_of
from vmapnets._util.arrays import LEVELS, MEMBERS, OUTPUTS, ROWS, TARGETS, Floats, Values
from vmapnets._util.checks import some, suggest

_AMONG_SCORES = {score.scorer: name for name, score in SCORES.items()}
_FOR_VALUES = ("neg_mean", "neg_median", "neg_root", "neg_max", "r2", "explained", "d2_absolute")
_WORKED_OUT_HERE = ("roc_auc", "neg_mean_absolute_error", "neg_mean_squared_error")
_TRIAL_CLASSES = 8  # A scorer that takes so many classes takes any number.

# Warning filters belong to the process, so two threads must not change them at once.
_FILTERS = threading.RLock()

_Predicted = Floats[ROWS, OUTPUTS]  # one member's values or probabilities
_ByTarget = Floats[ROWS, TARGETS]


@dataclass(frozen=True)
class Metric:
    """A scorer that was given by name, or a custom one from `make_scorer`.

    A named scorer gets each label as its position in `classes`, so the positive one is the last.
    A custom scorer gets the labels themselves, and all targets at once.
    """

    name: str
    task: str
    custom: Function | None = None
    classes: Values[LEVELS] | None = None  # the labels that a custom scorer gets
    takes_weights: bool = True

    @classmethod
    def checked(cls, name: str, custom: Function | None, targets: Targets, width: int) -> "Metric":
        """Try the scorer on made-up rows of `width` targets, before anything is trained."""
        from sklearn.metrics import get_scorer_names

        classes = targets.classes if custom and targets.task == "classification" else None
        metric = cls(name, targets.task, custom, classes)
        values, truth = _trial_rows(targets, width, bool(custom))
        try:
            if not custom and name.startswith(_FOR_VALUES) != (targets.task == "regression"):
                raise ValueError("it is for another task. Check task.")
            metric._by_scorer(values, truth, None)
        except (ValueError, AttributeError, TypeError) as error:
            kin = [other for other in get_scorer_names() if other.startswith(f"{name}_")]
            advice = f" For several classes there are {some(kin)}." * bool(kin and targets.levels)
            raise ValueError(
                f"metric={name!r} cannot score this {targets.task} task: {error}{advice}"
            ) from error
        try:
            metric._by_scorer(values, truth, np.ones(len(truth)))
        except TypeError:
            return replace(metric, takes_weights=False)
        return metric

    @property
    def needs_predictions(self) -> bool:
        return bool(self.custom) or self.name not in _AMONG_SCORES

    @property
    def calls_a_scorer(self) -> bool:
        """Whether each member's score takes a call of scikit-learn, which is slow."""
        return self.needs_predictions and (bool(self.custom) or self.name not in _WORKED_OUT_HERE)

    @property
    def _goes_by_target(self) -> bool:
        return self.task == "regression" and not self.custom

    def power(self, targets: Targets, width: int) -> int:
        """Return the power of y's unit that the score grows with, by trying it on made-up rows."""
        values, truth = _trial_rows(targets, width, bool(self.custom))
        if self.task != "regression":
            return 0
        small, large = (self._by_scorer(values * n, truth * n, None)[0] for n in (2**4, 2**8))
        with np.errstate(all="ignore"):
            power = np.log2(np.float64(large) / small) / 4
        return int(np.round(power)) if np.isfinite(power) else 0

    def among(self, taken: dict[str, Floats[MEMBERS]]) -> Floats[MEMBERS]:
        """Return the metric's values, given that it is among the scores that are taken anyway."""
        name = _AMONG_SCORES[self.name]
        return taken[name] if SCORES[name].higher_is_better else -taken[name]

    def fault(self, values: _Predicted, truth: _ByTarget, weights: _ByTarget) -> str:
        """Return the scorer's reason why one member's score is NaN."""
        count = truth.shape[1] if self._goes_by_target else 1
        columns = zip(*(np.split(a, count, 1) for a in (values, truth, weights)), strict=True)
        return next(filter(None, (self._score(*column)[1] for column in columns)), "")

    def scores(
        self,
        values: Floats[MEMBERS, ROWS, OUTPUTS],
        truth: Floats[MEMBERS, ROWS, TARGETS],
        weights: Floats[MEMBERS, ROWS, TARGETS],
    ) -> Floats[MEMBERS]:
        """Return each member's score, or NaN. All may share one `truth` and one `weights`."""
        shape = len(values), *truth.shape[1:]
        truth, weights = np.broadcast_to(truth, shape), np.broadcast_to(weights, shape)
        # The commonest scorers are worked out here, for all members at once: scikit-learn's checks
        # of its input take longer than training a small network.
        name = None if self.custom else self.name
        if name == "roc_auc":
            each = _area_under_roc(values[..., -shape[2] :], truth, weights)
        elif name in _WORKED_OUT_HERE:
            errors = np.abs(values - truth) ** (1 if "absolute" in self.name else 2)
            total = (errors * weights).sum(axis=1, where=weights > 0)
            each = -total / weights.sum(axis=1, dtype=float)
        elif self._goes_by_target:
            by_target = (np.split(a, shape[2], 2) for a in (values, truth, weights))
            each = np.array(list(map(self._each, *by_target))).T
        else:
            return self._each(values, truth, weights)
        # Each target is scored on the rows that have it, and the scores are averaged.
        present = (weights > 0).any(axis=1)
        return each.sum(axis=1, where=present) / present.sum(axis=1)

    def _each(self, values: Floats, truth: Floats, weights: Floats) -> Floats[MEMBERS]:
        return np.array([score for score, _ in map(self._score, values, truth, weights)])

    def _score(self, values: _Predicted, truth: _ByTarget, weights: _ByTarget) -> tuple[float, str]:
        """Score one member on the rows that have all these targets, or return NaN and why."""
        weight = weights.min(axis=1).astype(float)
        values, truth, weight = values[weight > 0], truth[weight > 0], weight[weight > 0]
        if not len(weight):
            return np.nan, "No row has all the targets."
        if not np.isfinite(values).all():
            return np.nan, "The predictions are not finite."
        weighs = self.takes_weights and np.ptp(weight) > 0
        try:
            return self._by_scorer(values, truth, weight if weighs else None)
        except ValueError as error:  # such as a fold that lacks a class
            return np.nan, str(error)

    def _by_scorer(
        self, values: _Predicted, truth: _ByTarget, weight: Floats[ROWS] | None
    ) -> tuple[float, str]:
        """Return the score and, if that is NaN, the scorer's warning."""
        import sklearn
        from sklearn.metrics import get_scorer

        scorer = self.custom or get_scorer(self.name)
        options = {} if weight is None else {"sample_weight": weight}
        unchecked = sklearn.config_context(
            assume_finite=True, skip_parameter_validation=True, enable_metadata_routing=False
        )
        # A scorer warns of each member that, say, never predicts some class; its score shows it.
        with _FILTERS, warnings.catch_warnings(record=True, action="always") as heard, unchecked:
            score = float(scorer(*self._arguments(values, truth), **options))
        return score, str(heard[0].message) if heard and np.isnan(score) else ""

    def _arguments(self, values: _Predicted, truth: _ByTarget) -> tuple[object, Floats, Values]:
        """Return the estimator, X and y that a scorer is called with."""
        regressor, classifier = _stand_ins()
        if self.task == "regression":
            columns = 0 if truth.shape[1] == 1 else slice(None)
            return regressor(), values[:, columns], truth[:, columns]
        model = classifier()
        if truth.shape[1] > 1:
            model.classes_ = np.tile([0, 1], (truth.shape[1], 1))
            return model, values, truth.astype(int)
        values = np.hstack([1 - values, values]) if self.task == "multilabel" else values
        model.classes_ = np.arange(values.shape[1]) if self.classes is None else self.classes
        return model, values, model.classes_[truth[:, 0].astype(int)]


def checked_metric(metric: Any) -> tuple[str | None, Function | None]:
    """Return the metric's name in a table, and its scorer if it is a custom one."""
    if metric is None:
        return None, None
    from sklearn.metrics import get_scorer_names

    if is_scorer(metric):
        name = name_of(metric)
        return (f"own_{name}" if name in (*SCORES, "loss") else name), metric
    if callable(metric):
        raise ValueError(
            f"metric must be a scorer, which knows whether higher is better; got the function "
            f"{function_name(metric)!r}. For a function of (y_true, y_pred), pass "
            f"sklearn.metrics.make_scorer({function_name(metric)}), with greater_is_better=False "
            "if it is an error."
        )
    if not isinstance(metric, str) or metric not in get_scorer_names():
        meant = (name for name in get_scorer_names() if str(metric) in _short_forms(name))
        hint = suggest(next(meant, metric), get_scorer_names())
        raise ValueError(
            f"metric must be the name of a scikit-learn scorer; got {metric!r}.{hint} "
            "sklearn.metrics.get_scorer_names() lists them, and make_scorer makes others."
        )
    return metric, None


def metric_of(metric: object, targets: Targets, width: int) -> Metric | None:
    name, scorer = checked_metric(metric)
    return None if name is None else Metric.checked(name, scorer, targets, width)


def _trial_rows(targets: Targets, width: int, is_custom: bool) -> tuple[_Predicted, _ByTarget]:
    """Make up predictions and targets that any scorer for this task accepts."""
    classes = targets.class_count or 2
    if not is_custom:  # A custom scorer may name any of the classes.
        classes = min(classes, _TRIAL_CLASSES)
    truth = np.tile(np.arange(2.0 * classes)[:, None] % classes, width)
    if targets.task == "classification":
        return np.eye(classes)[truth[:, 0].astype(int)] / 2 + 0.5 / classes, truth
    if targets.task == "regression":
        truth = (truth if is_custom else truth[:, :1]) + 0.25
    return truth / 2 + 0.2, truth


def _area_under_roc(
    values: Floats[MEMBERS, ROWS, TARGETS],
    truth: Floats[MEMBERS, ROWS, TARGETS],
    weights: Floats[MEMBERS, ROWS, TARGETS],
) -> Floats[MEMBERS, TARGETS]:
    """Return the weighted share of pairs that are in the right order. A tie counts half."""
    values = np.where(weights > 0, values, 0)
    order = values.argsort(axis=1)
    unsorted = values, weights * truth, weights * (1 - truth)
    values, positive, negative = (np.take_along_axis(a, order, axis=1) for a in unsorted)
    through = negative.cumsum(axis=1)
    edges = np.diff(values, axis=1, prepend=-1, append=2) > 0  # These bound each run of ties.
    below = np.maximum.accumulate(np.where(edges[:, :-1], through - negative, 0), axis=1)
    up_to = np.minimum.accumulate(np.where(edges[:, 1:], through, np.inf)[:, ::-1], axis=1)[:, ::-1]
    pairs = (positive * (below + up_to) / 2).sum(axis=1)
    area = pairs / (positive.sum(axis=1) * through[:, -1])
    return np.where(np.isnan(values[:, -1]), np.nan, area)


@cache
def _stand_ins() -> tuple[type, type]:
    """Return a regressor and a classifier that are handed their own predictions as X."""
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

    class Regressor(RegressorMixin, BaseEstimator):
        def predict(self, X: Floats[ROWS]) -> Floats[ROWS]:
            return X

    class Classifier(ClassifierMixin, BaseEstimator):
        def predict(self, X: Floats[ROWS, OUTPUTS]) -> Values:
            is_multilabel = self.classes_.ndim == 2
            return (X > 0.5).astype(int) if is_multilabel else self.classes_[X.argmax(axis=1)]

        def predict_proba(self, X: Floats[ROWS, OUTPUTS]) -> Floats[ROWS, OUTPUTS]:
            return X

    return Regressor, Classifier


def _short_forms(name: str) -> tuple[str, str]:
    """Return a scorer's initials and its last word, such as "rmse" and "auc"."""
    words = name.removeprefix("neg_").split("_")
    return "".join(word[0] for word in words), words[-1]
