"""Defines `Ensemble`, which is several trained networks that predict as one."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from vmapnets._analysis.calibration import fit_calibration, intervals
from vmapnets._data.read import labels
from vmapnets._data.read.datasets import by_dataset
from vmapnets._display import views
from vmapnets._model.fitted import FittedModel
from vmapnets._model.intervals import checked_level
from vmapnets._model.params import stacked_params
from vmapnets._net import Net
from vmapnets._operations.joining.ensembles import join_nets
from vmapnets._predictor import Distribution, Fallback, Predictor, fallback, routed
from vmapnets._scoring.evaluation import evaluate_mean
from vmapnets._settings.functions import Function
from vmapnets._settings.options import DataArguments, Keys
from vmapnets._state.seen_rows import Origin
from vmapnets._util import checks
from vmapnets._util.arrays import LEVELS, MEMBERS, Data, Floats, Predicted, Pytree, Values


class Ensemble(Predictor):
    """A weighted mean of networks, such as `study.best()`. It averages values or probabilities.

    `vn.Ensemble(nets, weights)` makes one from Nets of any studies that read the same columns and
    predict the same targets. `weights` are their shares in the mean, and are equal by default.

    If it was trained with `per`, its methods take two more arguments:

    - `per` has a key for each row of X, and each row goes to the networks of its key. With
      `vn.EACH`, X is an array, a list or a dict of datasets, and so is the result. With `vn.ALL`,
      every key predicts all of X, and the result has a first axis in the order of `keys`.
    - `unknown` says what becomes of rows with any other key: "error", "nan", or a Net or an
      Ensemble that predicts them.

    >>> study = vn.train(vn.grid(epochs=5, seed=range(4)), X[:60], y[:60], progress=False)
    >>> ensemble = study.ensemble().calibrate(X[60:], y[60:])
    >>> low, high = ensemble.predict_interval(X[:3], level=0.9)
    >>> len(ensemble), bool((low < ensemble.predict(X[:3])).all())
    (4, True)
    """

    _kind = "ensemble"
    _origins: tuple[Origin, ...] = ()

    def __init__(self, nets: Iterable[Net], weights: Data | None = None) -> None:
        super().__init__(join_nets(_models_of(nets), weights))

    @cached_property
    def nets(self) -> list[Net]:
        """The networks."""
        roster, weights = self._model.roster, self._model.weights
        return [Net(FittedModel.single(roster, weights, member)) for member in range(len(self))]

    @property
    def weights(self) -> Floats[MEMBERS]:
        """The share of each of `nets` in the mean. They sum to one within each key and target."""
        return self._model.shares.copy()

    @property
    def keys(self) -> Values[LEVELS] | None:
        """The keys of `per` that have networks, or None if it was trained without `per`."""
        return self._model.roster.keys()

    @property
    def params(self) -> Pytree:
        """A copy of the weights, like `Net.params` with a leading axis in the order of `nets`."""
        way_out = (
            "Select one shape, as in vn.Ensemble(n for n in ensemble.nets if n.mlp.hidden == ...)."
        )
        return stacked_params(self._model.roster, self._model.weights, way_out)

    def predict(self, X: Data, per: Keys = None, unknown: Fallback = "error") -> Predicted:
        """Return values or labels for the rows `X`: (rows,), or (rows, targets) if y was 2-D.

        The class describes `per` and `unknown`.
        """
        return self._predict(X, per, unknown)

    def predict_proba(self, X: Data, per: Keys = None, unknown: Fallback = "error") -> Predicted:
        """Return probabilities, (rows, classes). `X`, `per` and `unknown` are as in `predict`."""
        return self._predict_proba(X, per, unknown)

    def predict_dist(self, X: Data, per: Keys = None, unknown: Fallback = "error") -> Distribution:
        """Return the mean with its uncertainty. `X`, `per` and `unknown` are as in `predict`."""
        return self._distribution(X, per, unknown)

    def predict_quantiles(
        self, X: Data, per: Keys = None, unknown: Fallback = "error"
    ) -> Predicted:
        """Return the mean of the networks' quantiles, with a last axis for the levels.

        `X`, `per` and `unknown` are as in `predict`.
        """
        return self._predict_quantiles(X, per, unknown)

    def predict_interval(
        self, X: Data, level: float = 0.9, per: Keys = None, unknown: Fallback = "error"
    ) -> tuple[Predicted, Predicted]:
        """Return the bounds `(low, high)`, which hold y with a probability of at least `level`.

        The Ensemble must come from `calibrate`. `X`, `per` and `unknown` are as in `predict`.
        """
        level, roster = checked_level(level), self._model.roster
        given = routed(roster, DataArguments(X, per=per))
        bounds = intervals(self._model, given.X, given.per, fallback(unknown, roster), level)
        low, high = (by_dataset(given.per, self._targets.decode(bound)) for bound in bounds)
        return low, high

    def calibrate(self, X: Data, y: Data, per: Keys = None) -> "Ensemble":
        """Return a new Ensemble, calibrated on rows `X` and `y` that it never trained on.

        Each key of `per` and each target is calibrated by itself. Classes get a temperature, which
        `predict_proba` applies. For regression, the residuals set the widths of `predict_interval`.
        """
        rows = routed(self._model.roster, DataArguments(X, y, per), takes_all=False)[:3]
        calibration = fit_calibration(replace(self._model, calibration=None), *rows)
        if any(origin.has_some(*rows) for origin in self._origins):
            checks.warn(
                "Some of these rows were trained on, so the calibrated Ensemble will be too sure "
                "of itself. Calibrate on rows that were kept out of train."
            )
        return ensemble_from(replace(self._model, calibration=calibration), self._origins)

    def evaluate(
        self,
        X: Data,
        y: Data,
        per: Keys = None,
        sample_weight: Data | None = None,
        metric: str | Function | None = None,
        unknown: Fallback = "error",
    ) -> dict[str, float]:
        """Return the scores of its predictions for `X` against `y`, over the rows of all keys.

        `sample_weight` weighs the rows, and `metric` adds a scorer of scikit-learn, as in `train`.
        `per` and `unknown` are as in `predict`. A `vn.Loss` adds the score "loss". If it has a
        `predict`, it cannot score their mean, so that score is the mean of the networks' losses.
        """
        given = routed(self._model.roster, DataArguments(X, y, per, sample_weight))
        return evaluate_mean(self._model, given, metric, fallback(unknown, self._model.roster))

    def to_jax(self, members: bool = False) -> Callable[[Any], Any]:
        """Return a pure function of one encoded row or a batch, for `jit`, `grad` and `vmap`.

        It gives what `predict` does for regression, and what `predict_proba` does for classes. With
        `members`, it gives what each of `nets` predicts, along a first axis, whatever its key.
        """
        return self._to_jax(checks.flag("members", members))

    def __len__(self) -> int:
        return len(self._model.roster)

    __iter__ = None  # Indexing is by key, so Python's fallback would mislead. Iterate over `nets`.

    def __getitem__(self, key: Hashable) -> "Ensemble":
        """Return the Ensemble of one `key`, which predicts without `per`."""
        if (keys := self._model.roster.schema.keys) is None:
            raise TypeError(
                "Only an ensemble trained with per has keys. For a member, use nets[i]."
            )
        place = int(labels.positions(keys, [key])[0])
        if place not in self._model.roster.members["key"]:
            pair = labels.retyped(keys, [key])
            hint = f" It has {pair[1]}, which is of another type." if pair else ""
            raise KeyError(f"The ensemble has no network for the key {key!r}.{hint}")
        origins = (origin.of_keys(keys[[place]]) for origin in self._origins)
        return ensemble_from(self._model.of_key(place), origins)

    def __repr__(self) -> str:
        return views.as_text(*views.of_ensemble(self._model))

    def _repr_html_(self) -> str:
        return views.as_html(*views.of_ensemble(self._model))


def ensemble_from(model: FittedModel, origins: Iterable[Origin] = ()) -> Ensemble:
    """Make an Ensemble that can recognise the rows which its networks were trained on."""
    ensemble = object.__new__(Ensemble)
    Predictor.__init__(ensemble, model)
    ensemble._origins = tuple(origin for origin in origins if len(origin.keys))
    return ensemble


def _models_of(nets: Any) -> list[FittedModel]:
    listed = list(nets) if isinstance(nets, Iterable) else None
    if strays := [nets] if listed is None else [n for n in listed if not isinstance(n, Net)]:
        raise TypeError(
            "vn.Ensemble takes a list of Nets, such as [study[0], study[1]] or a.nets + b.nets; "
            f"got a {type(strays[0]).__name__}."
        )
    return [net._model for net in listed or ()]
