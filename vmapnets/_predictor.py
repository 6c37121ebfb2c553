"""What a Net and an Ensemble share: the weighted mean of some members' predictions."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, get_args

import numpy as np

from vmapnets._data.encode import encodings
from vmapnets._data.read.frames import check_aligned
from vmapnets._data.read.inputs import frame_of
from vmapnets._io import archive, format
from vmapnets._io.archive import Path
from vmapnets._model import host
from vmapnets._model.calibration import Calibration
from vmapnets._model.fitted import FittedModel
from vmapnets._model.roster import Roster
from vmapnets._model.vectors import Vectors, as_vectors
from vmapnets._operations import joining
from vmapnets._rules.losses import LossKind
from vmapnets._scoring import evaluation
from vmapnets._settings.losses import loss_of
from vmapnets._settings.options import Unknown
from vmapnets._util import checks
from vmapnets._util.arrays import (
    COLUMNS,
    LEVELS,
    MEMBERS,
    ROWS,
    TARGETS,
    Data,
    Floats,
    Ints,
    Mask,
    N,
    Values,
)


@dataclass(frozen=True)
class Distribution:
    """What `predict_dist` returns. `std**2` is `model_std**2 + noise_std**2`.

    Attributes:
        mean: The prediction.
        std: Its whole uncertainty.
        model_std: How much the members disagree.
        noise_std: The noise that they predict; zero without the loss "gaussian" or "poisson".
    """

    mean: Floats
    std: Floats
    model_std: Floats
    noise_std: Floats


def require_made_here(made: object, given: object, expected: type) -> None:
    if not isinstance(given, expected):
        raise TypeError(
            f"vn.{type(made).__name__} cannot be made from a {type(given).__name__}. It comes from "
            "vn.train or vn.load, or from a Study: study[0], study[mask], study.ensemble()."
        )


class Predictor:
    _kind: ClassVar[str]

    def __init__(
        self,
        roster: Roster,
        weights: Vectors,
        shares: Floats[MEMBERS],
        calibration: Calibration | None = None,
    ) -> None:
        require_made_here(self, roster, Roster)
        self._roster, self._weights, self._shares = roster, as_vectors(weights), shares
        self._calibration = calibration

    def __getstate__(self) -> archive.Contents:
        return format.dump_networks(self._kind, self._networks)

    def __setstate__(self, contents: archive.Contents) -> None:
        with archive.upgraded(contents) as (header, arrays):
            Predictor.__init__(self, *format.restore_networks(header, arrays))

    @property
    def classes(self) -> Values[LEVELS] | None:
        """What the last axis of `predict_proba` stands for; None for regression."""
        return self._roster.schema.targets.classes

    @property
    def input_names(self) -> list[Hashable]:
        """A name for each input, one-hot and is-missing ones included."""
        return encodings.input_names(self._roster.schema.inputs, self._roster.inputs_used())

    def save(self, path: Path) -> None:
        """Write one .npz file, which `vn.load` reads."""
        format.save_networks(path, self._kind, self._networks)

    def encode(self, X: Data) -> Floats[ROWS, COLUMNS]:
        """Raw rows as the float64 matrix that `to_jax` reads, with the columns of training.

        Numbers stay as they are, a category is the number of its level, and a gap is NaN.
        """
        return self._roster.schema.inputs.encoded(X, self._roster.inputs_used())

    def to_jax(self) -> Callable[[Any], Any]:
        """A pure function of one encoded row or a batch, for `jit`, `grad` and `vmap`.

        It gives what `predict` does for values, and what `predict_proba` does for classes.
        """
        from vmapnets._io.export.to_jax import as_function

        return as_function(self._networks)

    def to_onnx(self, path: Path) -> None:
        """Write an ONNX model that takes raw columns by name, or one matrix.

        Its first output is what `predict` gives. This needs the extra `onnx`.
        """
        from vmapnets._io.export.to_onnx import write

        write(self._networks, path)

    @property
    def _networks(self) -> FittedModel:
        return FittedModel(self._roster, self._weights, self._shares, self._calibration)

    def _predict(self, X: Data, per: Data | None = None, unknown: "Fallback" = "error") -> Values:
        return host.as_predictions(
            self._roster.schema, self._ask(Predictor._means, X, per, unknown)
        )

    def _predict_proba(
        self, X: Data, per: Data | None = None, unknown: "Fallback" = "error"
    ) -> Floats:
        host.require_classes(self._roster.schema)
        return self._ask(Predictor._means, X, per, unknown)

    def _predict_dist(
        self, X: Data, per: Data | None = None, unknown: "Fallback" = "error"
    ) -> Distribution:
        parts = np.moveaxis(self._ask(Predictor._distributions, X, per, unknown), -1, 0).copy()
        return Distribution(*(host.as_predictions(self._roster.schema, part) for part in parts))

    def _predict_quantiles(
        self, X: Data, per: Data | None = None, unknown: "Fallback" = "error"
    ) -> Floats:
        return host.as_quantiles(
            self._roster.schema, self._ask(Predictor._quantiles, X, per, unknown)
        )

    def _evaluate(
        self,
        X: Data,
        y: Data,
        per: Data | None,
        sample_weight: Data | None,
        metric: object,
        unknown: "Fallback" = "error",
    ) -> dict[str, float]:
        targets, losses = self._roster.schema.targets, set(self._roster.losses)
        losses |= set(unknown._roster.losses if isinstance(unknown, Predictor) else ())
        extra = evaluation.metric_of(metric, targets, per_target=False)
        check_aligned(X=X, y=y, per=per, sample_weight=sample_weight)
        # A loss's own score is of networks that all have that loss.
        loss = losses.pop() if len(losses) == 1 else loss_of("auto", targets.task)
        std = quantiles = None
        if loss.kind == LossKind.PAIRED:
            values, std = np.moveaxis(
                self._ask(Predictor._distributions, X, per, unknown)[None], -1, 0
            )[:2]
        elif loss.levels:
            quantiles = self._ask(Predictor._quantiles, X, per, unknown)[None]
            values = quantiles[..., loss.middle]
        else:
            values = self._ask(Predictor._means, X, per, unknown)[None]
        truth = evaluation.Truth.of(targets, y, sample_weight, values.shape[1])
        lacking = _unserved(self._roster, self._weights, per, values.shape[1])
        if lacking.any() and not lacking.all() and not isinstance(unknown, Predictor):
            rows, what = lacking.any(axis=1).sum(), " for some target" * (lacking.shape[1] > 1)
            checks.warn(f"{rows:,} rows are left out, since their keys have no network{what}.")
            truth.weight[:] *= ~lacking
        found = evaluation.scores(evaluation.Predicted(values, std, quantiles), truth, loss, extra)
        return {name: float(score[0]) for name, score in found.items()}

    def _ask(self, what: "Answer", X: Data, per: Data | None, unknown: "Fallback") -> Floats:
        """`what` is one of the three methods below, which all have a first axis of rows."""
        values = what(self, X, per, rule_of(unknown, self._roster))
        if isinstance(unknown, Predictor):
            passed = PassedOn.of(self._roster, self._weights, X, per)
            passed.fill(values[None], what(unknown, passed.X, None, "error"))
        return values

    def _means(self, X: Data, per: Data | None, unknown: Unknown) -> Floats[ROWS, COLUMNS]:
        """Values or probabilities."""
        schema, means = self._roster.schema, self._moments(X, per, unknown, False)[0]
        if self._calibration is None or schema.targets.task == "regression":
            return means
        return self._calibration.tempered(means, host.row_keys(schema, per, len(means)))

    def _distributions(
        self, X: Data, per: Data | None, unknown: Unknown
    ) -> Floats[ROWS, TARGETS, N]:
        """The last axis has the fields of a Distribution."""
        if self._roster.schema.targets.task != "regression":
            raise ValueError("predict_dist is for regression. For classes, use predict_proba.")
        if any(loss.levels for loss in self._roster.losses):
            raise ValueError(
                "predict_dist needs a mean and a spread, and these networks predict quantiles. "
                "Use predict_quantiles."
            )
        mean, model, noise = self._moments(X, per, unknown, True)
        spreads = (np.sqrt(variance) * self._unit for variance in (model + noise, model, noise))
        return np.stack([mean, *spreads], axis=-1)

    def _quantiles(
        self, X: Data, per: Data | None, unknown: Unknown
    ) -> Floats[ROWS, TARGETS, LEVELS]:
        schema, levels = self._roster.schema, host.require_levels(self._roster)
        rows, pieces = host.routed(self._roster, self._weights, X, per, unknown)
        shape = rows, host.result_width(schema)
        sums, total = np.zeros((*shape, len(levels))), np.zeros((*shape, 1))
        for piece in pieces:
            at, shares = (piece.rows, piece.columns), self._shares[piece.members]
            sums[at] += np.einsum("m,mrcl->rcl", shares, piece.quantiles())
            total[at] += shares.sum()
        sums /= np.where(total > 0, total, np.nan)
        sums.sort()  # a mean of sorted levels is sorted but for rounding
        return sums

    @property
    def _unit(self) -> Floats[TARGETS]:
        """For each target, what spreads are counted in, so that their squares stay in range."""
        spread = self._roster.scaling.y_spread
        return np.ldexp(1.0, np.frexp(spread)[1].mean(axis=0).astype(np.int32))

    def _moments(self, X: Data, per: Data | None, unknown: Unknown, spread: bool) -> Floats:
        """The members' mean and, if `spread`, their variance and mean noise variance in `_unit`."""
        rows, pieces = host.routed(self._roster, self._weights, X, per, unknown)
        total, *sums = np.zeros((4 if spread else 2, rows, host.result_width(self._roster.schema)))
        units = self._unit if spread else np.ones(0)
        for piece in pieces:
            at, shares = (piece.rows, piece.columns), self._shares[piece.members]
            before, share = total[at], shares.sum()
            mean = np.einsum("m,mrc->rc", shares / share, piece.values)
            if spread:  # merged around each piece's own mean, so that a large offset costs nothing
                unit = units[piece.columns]
                gap = (mean - sums[0][at] / np.where(before > 0, before, 1)) / unit
                sums[1][at] += np.einsum("m,mrc->rc", shares, ((piece.values - mean) / unit) ** 2)
                sums[1][at] += np.where(before > 0, gap, 0) ** 2 * before * share / (before + share)
                if (noise := piece.noise()) is not None:
                    sums[2][at] += np.einsum("m,mrc->rc", shares, (noise / unit) ** 2)
            sums[0][at] += share * mean
            total[at] = before + share
        return np.array(sums) / np.where(total > 0, total, np.nan)


Fallback = Unknown | Predictor  # what `unknown` may be
Answer = Callable[[Predictor, Data, Data | None, Unknown], Floats]


def rule_of(unknown: Fallback, roster: Roster) -> Unknown:
    """What the networks of `roster` do with an unknown key. A model must predict what they do."""
    if isinstance(unknown, str):
        return checks.choice("unknown", unknown, get_args(Unknown))
    if not isinstance(unknown, Predictor):
        raise ValueError(
            "unknown must be one of 'error', 'nan', a Net or an Ensemble, such as study.best(); "
            f"got a {type(unknown).__name__}."
        )
    other = unknown._roster
    if other.schema.keys is not None:
        raise ValueError(
            "unknown must be a model without keys. To route more keys, join two keyed ensembles "
            "with vn.concat."
        )
    try:
        joining.require_same_targets([roster.schema.targets, other.schema.targets])
        levels = [each.architectures[0].loss.levels for each in (roster, other)]
        joining.same("list of quantiles", levels if all(levels) else [])
    except ValueError as difference:
        raise ValueError(
            f"unknown must predict what these networks do, but {difference}."
        ) from None
    return "nan"


class PassedOn(NamedTuple):
    """What goes to the model that `unknown` names."""

    rows: Ints[ROWS]
    X: Data  # those rows
    cells: Mask[ROWS, TARGETS]  # of their predictions

    @classmethod
    def of(cls, roster: Roster, weights: Vectors, X: Data, per: Data | None) -> "PassedOn":
        frame = frame_of(X)
        cells = _unserved(roster, weights, per, len(frame))
        rows = np.flatnonzero(cells.any(axis=1))
        return cls(rows, frame.take(rows), cells[rows])

    def fill(self, values: Floats, answer: Floats) -> None:
        """`values` is (any, rows, columns, ...), and `answer` fits these rows of it."""
        cells = self.cells.reshape(self.cells.shape + (1,) * (values.ndim - 3))
        values[:, self.rows] = np.where(cells, answer, values[:, self.rows])


def _unserved(roster: Roster, weights: Vectors, per: Data | None, rows: int) -> Mask[ROWS, TARGETS]:
    """Where the key is unknown, or has no network. It has one column unless `per_target`."""
    schema, members = roster.schema, roster.members[weights.lengths > 0]
    keys, served = host.row_keys(schema, per, rows), members["key"]
    targets = range(schema.targets.width if schema.per_target else 1)
    return np.column_stack([~np.isin(keys, served[members["target"] == t]) for t in targets])
