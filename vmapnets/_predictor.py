"""Defines the methods that a Net and an Ensemble share. Both hold one `FittedModel`."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, get_args

import numpy as np

from vmapnets._data.encode import encodings
from vmapnets._data.read import labels
from vmapnets._data.read.datasets import Datasets, by_dataset, joined
from vmapnets._data.read.frames import check_aligned
from vmapnets._data.read.inputs import frame_of
from vmapnets._io import archive
from vmapnets._io.archive import Contents, Path
from vmapnets._io.format import dump_model, restore_model, save_model
from vmapnets._model import host
from vmapnets._model.fitted import FittedModel
from vmapnets._model.roster import Roster
from vmapnets._operations.joining.shared import require_same_targets, same
from vmapnets._settings.options import ALL, DataArguments, Keys, Per, Unknown
from vmapnets._util import checks
from vmapnets._util.arrays import COLUMNS, KEYS, LEVELS, ROWS, Data, Floats, Ints, Predicted, Values

if TYPE_CHECKING:
    from vmapnets._io.export.to_sklearn import FittedClassifier, FittedRegressor


@dataclass(frozen=True)
class Distribution:
    """What `predict_dist` returns. Each array is shaped like the result of `predict`.

    Attributes:
        mean: The prediction.
        std: Its whole uncertainty. `std**2` is `model_std**2 + noise_std**2`.
        model_std: How much the networks disagree.
        noise_std: The noise that they predict. It is zero without a "gaussian" or "poisson" loss.
    """

    mean: Predicted
    std: Predicted
    model_std: Predicted
    noise_std: Predicted


class Predictor:
    _kind: ClassVar[str]  # the name of the class in a file

    def __init__(self, model: FittedModel) -> None:
        require_made_here(self, model, FittedModel)
        self._model, self._targets = model, model.roster.schema.targets

    def __getstate__(self) -> Contents:
        return dump_model(self._kind, self._model)

    def __setstate__(self, contents: Contents) -> None:
        with archive.upgraded(contents) as (header, arrays):
            Predictor.__init__(self, restore_model(header, arrays))

    @property
    def classes(self) -> Values[LEVELS] | None:
        """The labels along the last axis of `predict_proba`, or None for regression."""
        return self._targets.classes

    @property
    def input_names(self) -> list[Hashable]:
        """A name for each input of the networks, including one-hot and is-missing inputs."""
        roster = self._model.roster
        return encodings.input_names(roster.schema.inputs, roster.inputs_used())

    def save(self, path: Path) -> None:
        """Write the model to `path`, as one .npz file that `vn.load` reads."""
        save_model(path, self._kind, self._model)

    def encode(self, X: Data) -> Floats[ROWS, COLUMNS]:
        """Turn the raw rows `X` into the float64 matrix that the function from `to_jax` takes.

        It has the training columns. A category becomes the number of its level, and a missing
        value becomes NaN.
        """
        return self._model.roster.schema.inputs.encoded(X, self._model.roster.inputs_used())

    def to_onnx(self, path: Path, level: float | None = None) -> None:
        """Write an ONNX model to `path`. This needs the extra `onnx`.

        The model takes raw columns by name, or one matrix. Its first output is that of `predict`.
        With a `level`, a calibrated Ensemble's also has the outputs `low` and `high`, which are
        those of `predict_interval`.
        """
        from vmapnets._io.export.to_onnx import write

        write(self._model, path, level)

    def to_sklearn(self) -> "FittedRegressor | FittedClassifier":
        """Return a fitted scikit-learn regressor or classifier that predicts with this model.

        It is for tools such as `permutation_importance`, `partial_dependence`, scorers, SHAP and
        MAPIE. Its `fit` changes nothing, and its clones stay fitted, so do not cross-validate it.
        """
        from vmapnets._io.export.to_sklearn import as_estimator

        return as_estimator(self)

    def _to_jax(self, members: bool) -> Callable[[Any], Any]:
        from vmapnets._io.export.to_jax import as_function

        return as_function(self._model, members)

    def _predict(self, X: Data, per: Keys, unknown: "Fallback") -> Predicted:
        return self._mean(X, per, unknown, self._model.roster.decode, "values")[0]

    def _predict_proba(self, X: Data, per: Keys, unknown: "Fallback") -> Predicted:
        self._targets.require_classes()
        return self._mean(X, per, unknown, np.asarray, "values")[0]

    def _predict_quantiles(self, X: Data, per: Keys, unknown: "Fallback") -> Predicted:
        return self._mean(X, per, unknown, self._targets.decode_quantiles, "quantiles")[0]

    def _distribution(self, X: Data, per: Keys, unknown: "Fallback") -> Distribution:
        names = ["values", *(field.name for field in fields(Distribution)[1:])]
        return Distribution(*self._mean(X, per, unknown, self._model.roster.decode, *names))

    def _mean(
        self,
        X: Data,
        per: Keys,
        unknown: "Fallback",
        decode: Callable[[Floats], Values],
        *names: str,
    ) -> list[Predicted]:
        """Return these fields of the prediction, decoded and in the form that X came in."""
        roster = self._model.roster
        given = routed(roster, DataArguments(X, per=per))
        found = host.predict_mean(
            self._model, given.X, given.per, fallback(unknown, roster), *names
        )
        return [by_dataset(given.per, decode(getattr(found, name))) for name in names]


Fallback = Unknown | Predictor  # the type of the argument `unknown`


def routed(roster: Roster, given: DataArguments, takes_all: bool = True) -> DataArguments:
    """Read `per=vn.EACH` or `vn.ALL` for members that have been trained."""
    if not isinstance(given.per, Per):
        return given
    if (keys := roster.keys()) is None:
        raise ValueError(f"per={given.per!r} was given, but these networks have no keys.")
    if given.per is ALL and takes_all:
        check_aligned(X=given.X, y=given.y, sample_weight=given.sample_weight)
        return given._replace(X=(X := frame_of(given.X)), per=Datasets.sharing(keys, len(X)))
    given = joined(given)
    if given.per.places is None:
        _check_numbering(roster.schema.keys, keys, given.per.keys)
    return given


def _check_numbering(known: Any, keys: Values[KEYS], numbers: Ints[KEYS]) -> None:
    """Datasets without names count from 0, which is easy to forget of a slice such as Xs[5:]."""
    if (labels.positions(known, numbers) < 0).all():
        raise ValueError(
            f"The datasets of an array or a list have the keys 0, 1, 2 and so on, and these "
            f"networks have the keys {checks.some(keys)}. Pass a dict with a dataset for each."
        )
    if (labels.positions(numbers, keys) < 0).any():
        checks.warn(
            f"X has {len(numbers):,} datasets, which go to the keys from 0, and the networks have "
            f"the keys {checks.some(keys)}. To say which dataset is whose, pass a dict."
        )


def fallback(unknown: Fallback, roster: Roster) -> Unknown | FittedModel:
    """Check the argument `unknown`. A model must predict what the members of `roster` do."""
    if isinstance(unknown, str):
        return checks.choice("unknown", unknown, get_args(Unknown))
    if not isinstance(unknown, Predictor):
        raise ValueError(
            "unknown must be one of 'error', 'nan', a Net or an Ensemble, such as study.best(); "
            f"got a {type(unknown).__name__}."
        )
    other = unknown._model.roster
    if other.schema.keys is not None:
        raise ValueError(
            "unknown must be a model without keys. To route more keys, join two keyed ensembles "
            "with vn.concat."
        )
    try:
        require_same_targets([roster.schema.targets, other.schema.targets])
        same("shape of a row's prediction", [roster.result_shape(), other.result_shape()])
        levels = [each.architectures[0].loss.levels for each in (roster, other)]
        same("list of quantiles", levels if all(levels) else [])
    except ValueError as difference:
        raise ValueError(
            f"unknown must predict what these networks do, but {difference}."
        ) from None
    return unknown._model


def require_made_here(made: object, given: object, expected: type) -> None:
    if not isinstance(given, expected):
        raise TypeError(
            f"vn.{type(made).__name__} cannot be made from a {type(given).__name__}. It comes from "
            "vn.train or vn.load, or from a Study: study[0] or study[mask]."
        )
