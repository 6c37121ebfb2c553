"""The forward pass of many trained networks: MLPs in NumPy, and a user's Network in JAX."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from vmapnets._data.dataset import Schema
from vmapnets._data.encode.scaling import (
    FAR,
    Scaling,
    finished,
    standardised,
    take_scaling,
    warn_of_far_values,
)
from vmapnets._data.encode.target_means import NO_INNER_FOLD
from vmapnets._data.read import labels
from vmapnets._data.read.frames import check_aligned
from vmapnets._model import head as meaning
from vmapnets._model.architecture import Architecture
from vmapnets._model.roster import Roster
from vmapnets._model.vectors import Vectors
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._rules.losses import Loss
from vmapnets._rules.translation import value_in_place
from vmapnets._settings.options import Unknown
from vmapnets._util.arrays import (
    COLUMNS,
    INPUTS,
    LEVELS,
    MEMBERS,
    OUTPUTS,
    PARAMETERS,
    ROWS,
    Data,
    Floats,
    Ints,
    Mask,
    Values,
)
from vmapnets._util.grouping import groups

_BLOCK_VALUES, _LEAST_ROWS = 2**17, 256  # a block of values stays in cache


class Piece(NamedTuple):
    """The predictions of some members, all for the same key and target, on some rows."""

    members: Ints[MEMBERS]
    rows: Ints[ROWS]
    columns: slice  # of the result's last axis
    values: Floats[MEMBERS, ROWS, COLUMNS]  # in the user's units, or probabilities
    far: Ints[INPUTS]  # those in which some of the rows are far from the training rows
    outputs: Floats[MEMBERS, ROWS, OUTPUTS]
    loss: Loss
    scaling: Scaling

    @np.errstate(all="ignore")
    def noise(self) -> Floats[MEMBERS, ROWS, COLUMNS] | None:
        """The standard deviation around `values`, if the loss has one."""
        units = self.scaling.y_mean, self.scaling.y_scale
        return meaning.noise(self.outputs, self.values, self.loss, *units)

    @np.errstate(all="ignore")
    def quantiles(self) -> Floats[MEMBERS, ROWS, COLUMNS, LEVELS]:
        return meaning.quantiles(self.outputs, self.loss, self.scaling.y_mean, self.scaling.y_scale)


def result_width(schema: Schema) -> int:
    targets = schema.targets
    return len(targets.levels[0]) if targets.task == "classification" else targets.width


class Routes(NamedTuple):
    """New rows, and which of them each member gets: those of its key."""

    matrix: Floats[ROWS, COLUMNS]
    order: Ints[ROWS]  # the rows, key after key
    starts: Ints[MEMBERS]  # in `order`
    ends: Ints[MEMBERS]

    @classmethod
    def of(cls, roster: Roster, X: Data, per: Data | None, way_out: str | None) -> "Routes":
        """An unknown key is an error that ends in `way_out`, if there is one."""
        check_aligned(X=X, per=per)
        matrix = roster.schema.inputs.matrix(X, roster.inputs_used())
        keys, key = row_keys(roster.schema, per, len(matrix), way_out), roster.members["key"]
        order = np.argsort(keys, kind="stable")
        bounds = np.searchsorted(keys[order], np.arange(key.max(initial=0) + 2))
        return cls(matrix, order, bounds[key], bounds[key + 1])

    @property
    def wanted(self) -> Ints[MEMBERS]:
        return np.flatnonzero(self.ends > self.starts)

    def rows_of(self, member: int) -> Ints[ROWS]:
        return self.order[self.starts[member] : self.ends[member]]


def row_keys(schema: Schema, per: Data | None, rows: int, way_out: str | None = None) -> Ints[ROWS]:
    """As `Schema.key_codes`, with 0 for all where there are no keys."""
    keys = schema.key_codes(per, rows, way_out)
    return np.zeros(rows, np.int32) if keys is None else keys


def routed(
    roster: Roster, weights: Vectors, X: Data, per: Data | None, unknown: Unknown
) -> tuple[int, Iterator[Piece]]:
    """The number of rows, and the predictions of each member for the rows of its key."""
    way_out = "Pass unknown='nan' to predict NaN for them, or unknown= a model to predict them."
    routes = Routes.of(roster, X, per, way_out if unknown == "error" else None)
    found = pieces(roster, weights, routes.matrix, routes.wanted, routes.rows_of)
    return len(routes.matrix), watched(roster.schema, found)


def watched(schema: Schema, found: Iterator[Piece]) -> Iterator[Piece]:
    """The same pieces, and then one warning of all their far values."""
    far: set[int] = set()
    for piece in found:
        far.update(piece.far.tolist())
        yield piece
    warn_of_far(schema, far)


def warn_of_far(schema: Schema, far: set[int]) -> None:
    warn_of_far_values(schema.inputs, np.array(list(far), np.int64))


def pieces(
    roster: Roster,
    weights: Vectors,
    matrix: Floats[ROWS, COLUMNS],
    members: Ints[MEMBERS],
    rows_of: Callable[[int], Ints[ROWS]],
    inner_folds_of: Callable[[int, Ints[ROWS]], Ints[ROWS]] | None = None,
) -> Iterator[Piece]:
    """Members without weights give nothing. `rows_of` must agree for members of one split.

    For training rows, `inner_folds_of` says which target means they read.
    """
    schema = roster.schema
    members = members[weights.lengths[members] > 0]
    table = roster.members[members]
    which, selection = roster.architecture[members], roster.selection[members]
    for group in groups(table["split"], selection, which, table["target"]):
        first = group[0]
        architecture = roster.architectures[which[first]]
        inputs = roster.selections[selection[first]]
        target, rows = int(table["target"][first]), rows_of(members[first])
        own_column = schema.per_target and schema.targets.task != "classification"
        columns = slice(target, target + 1) if own_column else slice(None)
        scaling = take_scaling(roster.scaling, int(table["split"][first]), inputs, columns)
        inner_folds = inner_folds_of(members[first], rows)[:, None] if inner_folds_of else None
        widest, stacked = architecture.widest, weights.take(members[group]).matrix()
        row_step = max(_LEAST_ROWS, _BLOCK_VALUES // widest)
        for start in range(0, len(rows), row_step):
            some_rows = rows[start : start + row_step]
            x, is_far = _read(schema.inputs.expand(matrix[some_rows], inputs), scaling)
            own_folds = (
                NO_INNER_FOLD if inner_folds is None else inner_folds[start : start + row_step]
            )
            x, far = finished(x, schema.inputs, inputs, scaling, own_folds), inputs[is_far]
            step = max(1, _BLOCK_VALUES // (widest * len(some_rows)))
            for at in range(0, len(group), step):
                some, loss = members[group[at : at + step]], architecture.loss
                with np.errstate(all="ignore"):
                    outputs = raw_outputs(architecture, stacked[at : at + step], x)
                    values = meaning.predictions(outputs, loss, scaling.y_mean, scaling.y_scale)
                yield Piece(some, some_rows, columns, values, far, outputs, loss, scaling)


@np.errstate(all="ignore")
def _read(
    values: Floats[ROWS, INPUTS], scaling: Scaling
) -> tuple[Floats[ROWS, INPUTS], Mask[INPUTS] | slice]:
    """The scaled inputs, and an index of those with far values.

    Those could overflow float32 on their way through it, so they stay float64.
    """
    x = standardised(values, scaling)
    centre, limit = (
        a / scaling.x_scale for a in (scaling.x_fill - scaling.x_mean, FAR * scaling.x_spread)
    )
    if max(x.max(), -x.min()) <= np.fmin.reduce(limit - np.abs(centre), initial=np.inf):
        return x.astype(np.float32), slice(0)
    is_far = (np.abs(x - centre) > limit).any(axis=0)
    return x if is_far.any() else x.astype(np.float32), is_far


def raw_outputs(
    architecture: Architecture, weights: Floats[MEMBERS, PARAMETERS], x: Floats
) -> Floats[MEMBERS, ROWS, OUTPUTS]:
    """`x` is (rows, inputs). Rows run along the last axis meanwhile, which is the long one."""
    if architecture.network:
        from vmapnets._model.custom import running

        return running.outputs(architecture.bare(), weights, x)
    x, activate = x.T, value_in_place(ACTIVATIONS[architecture.activation])
    for layer, (W, b) in enumerate(architecture.layers(weights)):
        x = W.transpose(0, 2, 1) @ (activate(x) if layer else x)
        x += b[:, :, None]
    return x.transpose(0, 2, 1)


def as_predictions(schema: Schema, values: Values) -> Values:
    """From values or probabilities to what `predict` returns, shaped as y was."""
    targets = schema.targets
    if targets.task == "classification":
        codes = np.where(np.isnan(values[..., 0]), labels.MISSING, values.argmax(axis=-1))
        values = labels.decode(targets.levels[0], codes)[..., None]
    elif targets.task == "multilabel":
        codes = np.where(np.isnan(values), labels.MISSING, values > 0.5)
        columns = [labels.decode(levels, codes[..., j]) for j, levels in enumerate(targets.levels)]
        is_uniform = len({column.dtype for column in columns}) == 1
        values = np.stack(columns, axis=-1, dtype=None if is_uniform else object)
    return values[..., 0] if targets.flat else values


def require_classes(schema: Schema) -> None:
    if schema.targets.task == "regression":
        raise ValueError(
            "predict_proba is for classes, and these networks regress. Use predict, or train "
            "with task='classification' if y holds labels."
        )


def require_levels(roster: Roster) -> tuple[float, ...]:
    """Quantiles share a call with no other loss."""
    if not (levels := roster.architectures[0].loss.levels):
        raise ValueError(
            "predict_quantiles is for networks trained with loss=vn.Quantiles([0.1, 0.5, 0.9]) or "
            "other levels, and these were not."
        )
    return levels


def as_quantiles(schema: Schema, values: Floats) -> Floats:
    """From (..., targets, levels) to what `predict_quantiles` returns."""
    return values[..., 0, :] if schema.targets.flat else values
