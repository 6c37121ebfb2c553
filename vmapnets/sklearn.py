"""scikit-learn estimators that search over MLPs and keep a greedy ensemble of them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, assert_all_finite, check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from vmapnets._analysis import second_round
from vmapnets._concat import concat
from vmapnets._data.encode import encodings, target_means
from vmapnets._data.read.frames import Frame, check_aligned, without_masks
from vmapnets._data.read.inputs import VALUE, Inputs
from vmapnets._data.read.targets import Targets
from vmapnets._data.splits import is_users_splitter
from vmapnets._ensemble import Ensemble
from vmapnets._io.export.to_sklearn import predicted, unless_a_probe
from vmapnets._rules.losses import TaskName
from vmapnets._settings.default_space import InputWidths, default_space
from vmapnets._settings.mlp import MLP
from vmapnets._settings.mlp_table import as_mlp
from vmapnets._settings.options import CrossValidation, Devices
from vmapnets._study import Study
from vmapnets._train import train
from vmapnets._util.arrays import COLUMNS, LEVELS, ROWS, Data, Floats, Predicted, Values

__all__ = ["EnsembleClassifier", "EnsembleRegressor"]


class _Search(BaseEstimator):
    study_: Study
    ensemble_: Ensemble
    n_features_in_: int
    feature_names_in_: Values[COLUMNS]

    def __init__(
        self,
        mlps: MLP | Iterable[MLP | Mapping[str, Any]] | None = None,
        *,
        cv: CrossValidation = 5,
        random_state: int | np.random.RandomState | None = None,
        threads: int | None = None,
        device: Devices = "auto",
    ) -> None:
        self.mlps = mlps
        self.cv = cv
        self.random_state = random_state
        self.threads = threads
        self.device = device

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "ensemble_")

    def _checked_inputs(self, X: Data, reset: bool) -> Data:
        """Check X. A frame stays a frame, since its names and dtypes decide how it is encoded."""
        if reset:
            # A fit that fails must not leave the old networks beside the new column names.
            for name in ("ensemble_", "study_"):
                self.__dict__.pop(name, None)
        else:
            check_is_fitted(self)
            X = unless_a_probe(self.ensemble_, X)
        X = without_masks("X", X)
        if not hasattr(X, "columns"):
            X = check_array(X, dtype=None, ensure_all_finite=False, estimator=self)
        return validate_data(self, X, reset=reset, skip_check_array=True)

    def _checked_targets(self, X: Data, y: Data, sample_weight: Data | None) -> Data:
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        check_aligned(X=X, y=y, sample_weight=sample_weight)
        return y if isinstance(y, list | tuple) else without_masks("y", y)

    def _folds(self, X: Data, y: Data) -> CrossValidation:
        """Return a number of folds or a list of them. A splitter must see X and y as they came."""
        cv: Any = self.cv
        folds = cv.split(X, y, None) if is_users_splitter(cv) else cv
        return list(folds) if isinstance(folds, Iterator) else folds  # Each round reads them.

    def _search(
        self, X: Data, y: Values, sample_weight: Data | None, cv: CrossValidation, task: TaskName
    ) -> None:
        rows = len(Frame("X", X))
        if rows < 2:
            raise ValueError(f"Cross-validation needs two rows or more; got n_samples={rows}.")
        if cv is None:
            raise ValueError(
                "cv must be a number of folds, a splitter or a list of (train, test) indices; "
                "got None. For a search without folds, use vmapnets.train."
            )
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))

        def trained(mlps: list[MLP]) -> Study:
            study = train(
                mlps,
                X,
                y,
                task=task,
                # Where nothing stops early, validation rows would only be lost to training.
                validation=None if all(mlp.patience is None for mlp in mlps) else "auto",
                cv=min(int(cv), rows) if isinstance(cv, Integral) else cv,
                sample_weight=sample_weight,
                split_seed=seed,
                keep="weights",
                device=self.device,
                threads=self.threads,
                progress=False,
            )
            # train returns on Ctrl-C. An enclosing search would take that for a finished fit.
            if (study.table()["status"] == "interrupted").any():
                raise KeyboardInterrupt
            return study

        if self.mlps is None:
            study = _two_rounds(trained, X, _widths(X, y, task), seed)
        else:
            study = trained(_seeded(_listed(self.mlps), seed))
        self.study_, self.ensemble_ = study, study.ensemble(greedy=True)


class EnsembleRegressor(RegressorMixin, _Search):
    """Cross-validates many MLPs, and predicts with a weighted mean of those that do best together.

    X needs no scaling, and may hold missing values and text columns. y may have several columns.

    Args:
        mlps: The MLPs, or dicts of their fields, to search over. The default is a space that suits
            the size of X, with a second round that drops useless columns. It may change between
            releases.
        cv: A number of folds (at most one for each row is used), a scikit-learn splitter, or a
            list of `(train, test)` indices.
        random_state: The seed of the folds, which is also mixed into the seed of each MLP.
            An int makes the fit repeatable.
        threads: The number of CPU threads. By default there is one for each core. Set it to 1
            inside a search that has `n_jobs`.
        device: "auto" (every GPU and the CPU), "cpu", "gpu", a JAX device, or a list of these.

    Attributes:
        study_: The `Study` of every MLP on every fold, without optimizer state.
        ensemble_: The `Ensemble` that predicts, which is `study_.ensemble(greedy=True)`.
        n_features_in_: The number of columns of X.
        feature_names_in_: The names of those columns, if X was a frame whose names are strings.

    >>> from vmapnets.sklearn import EnsembleRegressor
    >>> model = EnsembleRegressor(vn.grid(hidden=8, lr=[0.01, 0.1], epochs=5), cv=3)
    >>> model.fit(X, y).predict(X[:3]).shape
    (3,)
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Data, y: Data, sample_weight: Data | None = None) -> Self:
        """Train every MLP on every fold of the rows `X`, and choose the ensemble.

        `y` has the shape (rows,) or (rows, targets). `sample_weight` gives each row a weight in the
        loss and in the choice.
        """
        inputs = self._checked_inputs(X, reset=True)
        targets = self._checked_targets(X, y, sample_weight)
        targets = check_array(targets, dtype=float, ensure_2d=False, input_name="y", estimator=self)
        self._search(inputs, targets, sample_weight, self._folds(X, y), "regression")
        return self

    def predict(self, X: Data, return_std: bool = False) -> Predicted:
        """Return predictions for `X`, of the shape (rows,), or (rows, targets) if y was 2-D.

        `return_std` adds the `std` of `ensemble_.predict_dist`. With the default MLPs, that is how
        much the networks disagree, and it leaves out the noise in y.
        """
        X = self._checked_inputs(X, reset=False)
        return predicted(self.ensemble_, X, return_std)


class EnsembleClassifier(ClassifierMixin, _Search):
    """Cross-validates many MLPs, and predicts with a weighted mean of those that do best together.

    X needs no scaling, and may hold missing values and text columns. y is one column of labels.

    Args:
        mlps: The MLPs, or dicts of their fields, to search over. The default is a space that suits
            the size of X, with a second round that drops useless columns. It may change between
            releases.
        cv: A number of stratified folds (at most one for each row is used), a scikit-learn
            splitter, or a list of `(train, test)` indices.
        random_state: The seed of the folds, which is also mixed into the seed of each MLP.
            An int makes the fit repeatable.
        threads: The number of CPU threads. By default there is one for each core. Set it to 1
            inside a search that has `n_jobs`.
        device: "auto" (every GPU and the CPU), "cpu", "gpu", a JAX device, or a list of these.

    Attributes:
        study_: The `Study` of every MLP on every fold, without optimizer state.
        ensemble_: The `Ensemble` that predicts, which is `study_.ensemble(greedy=True)`.
        classes_: The sorted labels, which the columns of `predict_proba` follow.
        n_features_in_: The number of columns of X.
        feature_names_in_: The names of those columns, if X was a frame whose names are strings.

    >>> from vmapnets.sklearn import EnsembleClassifier
    >>> model = EnsembleClassifier(vn.grid(hidden=8, lr=[0.01, 0.1], epochs=5), cv=3)
    >>> model.fit(X, y > np.median(y)).predict_proba(X[:3]).shape
    (3, 2)
    """

    classes_: Values[LEVELS]

    def fit(self, X: Data, y: Data, sample_weight: Data | None = None) -> Self:
        """Train every MLP on every fold of the rows `X`, and choose the ensemble.

        `y` has each row's label, and `sample_weight` its weight in the loss and in the choice.
        """
        inputs = self._checked_inputs(X, reset=True)
        labels = column_or_1d(self._checked_targets(X, y, sample_weight), warn=True)
        if (missing := Frame("y", labels).column(0).missing).any():
            raise ValueError(f"y is NaN or missing in row {missing.argmax()}. Drop such rows.")
        assert_all_finite(labels, input_name="y")
        check_classification_targets(labels)
        self._search(inputs, labels, sample_weight, self._folds(X, y), "classification")
        self.classes_ = np.unique(labels)
        return self

    def predict(self, X: Data) -> Values[ROWS]:
        """Return the likeliest of `classes_` for each row of `X`."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def predict_proba(self, X: Data) -> Floats[ROWS, LEVELS]:
        """Return the probabilities for `X`, with a column for each of `classes_`."""
        X = self._checked_inputs(X, reset=False)
        probabilities = self.ensemble_.predict_proba(X)
        if (lost := np.isnan(probabilities).any(axis=1)).any():
            raise ValueError(
                f"Row {lost.argmax()} of X is so far from the training rows that the networks "
                "overflow, so it has no probabilities and no label."
            )
        return probabilities


def _two_rounds(
    trained: Callable[[list[MLP]], Study], X: Data, widths: InputWidths, seed: int
) -> Study:
    """Train the default space, and then its best MLPs again where their inputs held them back."""
    rows = len(Frame("X", X))
    study = trained(_seeded(default_space(rows, widths), seed))
    with_one_hot = _seeded(default_space(rows, widths, tries_means=False), seed)
    if mlps := second_round.without_target_means(study._record, with_one_hot):
        study = concat([study, trained(mlps)])
    if mlps := second_round.without_useless_columns(study._record, X):
        both = concat([study, trained(mlps)])
        study = both if second_round.has_paid(both._record) else study
    return study


def _seeded(mlps: list[MLP], seed: int) -> list[MLP]:
    return [replace(mlp, seed=mlp.seed ^ seed) for mlp in mlps]


def _widths(X: Data, y: Values, task: TaskName) -> InputWidths:
    """Count the inputs that X makes under each encoding, to size the default space."""
    targets = Targets.fit(y, task, [])[0]
    means = [target_means.extra_of(targets, per_target=False)]
    inputs = encodings.extended(Inputs.fit(X, [None])[0], means)
    numbers = int(np.count_nonzero(inputs.level == VALUE))
    return InputWidths(
        numbers,
        one_hot=inputs.plain - numbers,
        target=len(encodings.select(inputs, None, means)) - numbers,
        means=math.prod(target_means.shape_of(inputs, targets, splits=1)),
    )


def _listed(mlps: object) -> list[MLP]:
    if isinstance(mlps, MLP):
        return [mlps]
    # An iterator would be empty at the second fit.
    if isinstance(mlps, Mapping | Iterator) or not isinstance(mlps, Iterable):
        raise TypeError(f"mlps must be None, an MLP, or a list of MLPs or dicts; got {mlps!r}.")
    return [as_mlp(item) for item in mlps]
