"""A scikit-learn scorer, applied to predictions that are already made."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from vmapnets._data.targets import Targets
from vmapnets._settings.checks import suggest

# Scorers that are among the scores taken anyway, with their sign.
_TAKEN_ANYWAY = {
    "accuracy": ("accuracy", 1),
    "r2": ("r2", 1),
    "neg_root_mean_squared_error": ("rmse", -1),
    "neg_log_loss": ("log_loss", -1),
}


@dataclass(frozen=True)
class Metric:
    """Labels reach the scorer as their positions in `classes`, so the positive one is the last."""

    name: str
    task: str

    @classmethod
    def checked(cls, name: Any, targets: Targets, per_target: bool) -> "Metric":
        from sklearn.metrics import get_scorer_names

        if not isinstance(name, str) or name not in get_scorer_names():
            hint = suggest(name, get_scorer_names())
            raise ValueError(
                f"metric must be the name of a scikit-learn scorer; got {name!r}.{hint}"
            )
        metric, width = cls(name, targets.task), 1 if per_target else targets.width
        classes = len(targets.levels[0]) if targets.levels else 2
        truth = np.tile(np.arange(2.0 * classes)[:, None] % classes, width)
        if targets.task == "classification":
            values = np.eye(classes)[truth[:, 0].astype(int)] / 2 + 0.5 / classes
        else:
            truth += 0.25 * (targets.task == "regression")
            values = truth / 2 + 0.2
        try:
            is_for_values = name.startswith(
                ("neg_mean", "neg_root", "neg_me", "neg_max", "r2", "expl", "d2_abs")
            )
            if is_for_values != (targets.task == "regression"):
                raise ValueError("it is for another kind of target")
            metric._by_scorer(values, truth, None)
        except (ValueError, AttributeError, TypeError) as error:
            raise ValueError(
                f"metric={name!r} cannot score this {targets.task} task: {error}"
            ) from error
        return metric

    def scores(
        self,
        taken: dict[str, np.ndarray],
        values: np.ndarray,
        truth: np.ndarray,
        weights: np.ndarray,
    ) -> np.ndarray:
        """From arrays of (members or 1, rows, columns). NaN where the score is not defined."""
        if self.name in _TAKEN_ANYWAY:
            name, sign = _TAKEN_ANYWAY[self.name]
            return sign * taken[name]
        scores = np.full(len(values), np.nan)
        for i, predicted in enumerate(values):
            weight = weights[min(i, len(weights) - 1)].min(axis=1)
            rows = weight > 0
            given = predicted[rows], truth[min(i, len(truth) - 1)][rows], weight[rows].astype(float)
            if rows.any() and np.isfinite(given[0]).all():
                try:
                    scores[i] = self._score(*given)
                except ValueError:  # such as a fold that lacks a class
                    continue
        return scores

    def _score(self, values: np.ndarray, truth: np.ndarray, weight: np.ndarray) -> float:
        # The commonest scorers are worked out here: scikit-learn's checks of its input take longer
        # than training a small network.
        if self.name == "roc_auc":
            pairs = zip(values.T[-truth.shape[1] :], truth.T, strict=True)
            return float(np.mean([_area_under_roc(*pair, weight) for pair in pairs]))
        if self.name in ("neg_mean_absolute_error", "neg_mean_squared_error"):
            errors = np.abs(values - truth) ** (1 if "absolute" in self.name else 2)
            return -float(np.average(errors.mean(axis=1), weights=weight))
        return self._by_scorer(values, truth, None if np.ptp(weight) == 0 else weight)

    def _by_scorer(self, values: np.ndarray, truth: np.ndarray, weight: np.ndarray | None) -> float:
        import sklearn
        from sklearn.metrics import get_scorer

        if self.task == "multilabel" and truth.shape[1] == 1:
            values = np.hstack([1 - values, values])
        truth = truth[:, 0] if truth.shape[1] == 1 else truth
        regressor, classifier = _stand_ins()
        if self.task == "regression":
            model, values = regressor(), values.reshape(truth.shape)
        else:
            model, truth = classifier(), truth.astype(int)
            model.classes_, model.is_multilabel = np.arange(values.shape[1]), truth.ndim == 2
        options = {} if weight is None else {"sample_weight": weight}
        with sklearn.config_context(
            assume_finite=True, skip_parameter_validation=True, enable_metadata_routing=False
        ):
            return float(get_scorer(self.name)(model, values, truth, **options))


def _area_under_roc(values: np.ndarray, truth: np.ndarray, weight: np.ndarray) -> float:
    rank = np.unique(values, return_inverse=True)[1]
    positive, negative = np.bincount(rank, weight * truth), np.bincount(rank, weight * (1 - truth))
    return (positive * (negative.cumsum() - negative / 2)).sum() / (positive.sum() * negative.sum())


@cache
def _stand_ins() -> tuple[Any, Any]:
    """Estimators that are handed their own predictions as X."""
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

    class Regressor(RegressorMixin, BaseEstimator):
        def predict(self, X: np.ndarray) -> np.ndarray:
            return X

    class Classifier(ClassifierMixin, BaseEstimator):
        def predict(self, X: np.ndarray) -> np.ndarray:
            return (X > 0.5).astype(int) if self.is_multilabel else X.argmax(axis=1)

        def predict_proba(self, X: np.ndarray) -> np.ndarray:
            return X

    return Regressor, Classifier
