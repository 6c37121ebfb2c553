"""Implements `to_sklearn`, which presents a trained model as a fitted scikit-learn estimator."""

from operator import methodcaller
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags

from vmapnets._io.export import require_whole
from vmapnets._util import checks
from vmapnets._util.arrays import Data, Floats, Predicted, Values

Trained = Any  # a Net or an Ensemble, which this folder may not import


def as_estimator(predictor: Trained) -> "FittedRegressor | FittedClassifier":
    require_whole(model := predictor._model, "to_sklearn()")
    targets, inputs = model.roster.schema.targets, model.roster.schema.inputs
    estimator = (FittedRegressor if targets.task == "regression" else FittedClassifier)()
    estimator.model_, estimator.n_features_in_ = predictor, inputs.width
    if inputs.names and all(isinstance(name, str) for name in inputs.names):
        estimator.feature_names_in_ = np.array(inputs.names, object)
    if targets.levels:
        # Scorers tell several labels from several classes by a `classes_` of two axes.
        classes = np.array(targets.levels) if targets.width > 1 else targets.levels[0]
        estimator.classes_ = classes.copy()
    return estimator


def unless_a_probe(predictor: Trained, X: Data) -> Data:
    """MAPIE tries a model on one row of zeros. In its columns of text, read those as missing."""
    of_columns = predictor._model.roster.schema.inputs.levels
    if not (isinstance(X, np.ndarray) and X.dtype == float and X.shape == (1, len(of_columns))):
        return X
    is_text = [own is not None and all(isinstance(v, str) for v in own) for own in of_columns]
    return X if X.any() else np.where(is_text, np.nan, X)


def predicted(predictor: Trained, X: Data, return_std: bool) -> Predicted:
    """Return what a scikit-learn regressor's `predict` does."""
    if not checks.flag("return_std", return_std):
        return predictor.predict(X)
    found = predictor.predict_dist(X)
    return found.mean, found.std


class _Fitted(BaseEstimator):
    model_: Trained

    def fit(self, X: Data, y: Data | None = None, sample_weight: Data | None = None) -> Self:
        """Do nothing, since the model is trained already."""
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        tags.target_tags.multi_output = True
        return tags

    def __sklearn_clone__(self) -> Self:
        """A clone stays fitted, as that of a `FrozenEstimator` does."""
        return self.model_.to_sklearn()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds only the model, and so names no private module."""
        return methodcaller("to_sklearn"), (self.model_,)


class FittedRegressor(RegressorMixin, _Fitted):
    """A trained Net or Ensemble as a scikit-learn regressor. `model_` is that model."""

    def predict(self, X: Data, return_std: bool = False) -> Predicted:
        """Return predictions for `X`. `return_std` adds the `std` of `predict_dist`."""
        return predicted(self.model_, unless_a_probe(self.model_, X), return_std)


class FittedClassifier(ClassifierMixin, _Fitted):
    """A trained Net or Ensemble as a scikit-learn classifier. `model_` is that model."""

    def predict(self, X: Data) -> Values:
        """Return the likeliest labels for `X`."""
        return self.model_.predict(unless_a_probe(self.model_, X))

    def predict_proba(self, X: Data) -> Floats:
        """Return a column for each of `classes_`, or with several labels one for each label."""
        found = self.model_.predict_proba(unless_a_probe(self.model_, X))
        return np.hstack([1 - found, found]) if found.shape[1] == 1 else found
