"""Predicts in NumPy. It sends each row to the members of its key, a chunk of rows at a time."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from vmapnets._data.encode.scaling import FAR, warn_of_far_values
from vmapnets._data.encode.target_means import NO_INNER_FOLD
from vmapnets._data.matrices import chunks, take_rows
from vmapnets._data.read.datasets import RowKeys
from vmapnets._data.read.frames import check_aligned
from vmapnets._data.read.inputs import frame_of
from vmapnets._model.architecture import CustomArchitecture
from vmapnets._model.encoder import Encoder, Matrix, cells
from vmapnets._model.fitted import FittedModel
from vmapnets._model.head import Prediction, require_predict
from vmapnets._model.prediction import (
    Backend,
    Stack,
    mean_prediction,
    outputs_of,
    side_by_side,
    stacks_of,
)
from vmapnets._model.roster import Roster
from vmapnets._model.vectors import Vectors
from vmapnets._rules.losses import LossSpec
from vmapnets._rules.translation import value_in_place
from vmapnets._settings.options import Unknown
from vmapnets._util.arrays import (
    COLUMNS,
    MEMBERS,
    PROBLEMS,
    ROWS,
    TARGETS,
    Data,
    Floats,
    Ints,
    Mask,
)
from vmapnets._util.checks import require_memory
from vmapnets._util.grouping import RowsByKey, combinations

_BLOCK_VALUES, _LEAST_ROWS = 2**17, 256  # A block of values stays in the processor's cache.
_WAY_OUT = "Pass unknown='nan' to predict NaN for them, or unknown= a model to predict them."
ModelFallback = Unknown | FittedModel  # says what becomes of rows whose key has no member


class NumpyBackend(Backend):
    wide = np.float64

    def __init__(self, narrow: type = np.float32) -> None:
        self.narrow = narrow

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(np, name))

    def activate(self, rule: Callable[..., Any], x: Floats) -> Floats:
        return value_in_place(rule)(x)

    def matmul(self, x: Floats, W: Floats) -> Floats:
        """Keep the rows next to each other in memory, since theirs is the long axis."""
        return (W.mT @ x.mT).mT

    def take(self, x: Floats, indices: int | Ints, axis: int) -> Floats:
        if isinstance(indices, int):
            return x[(slice(None),) * (axis % x.ndim) + (indices,)]
        return x.take(indices, axis)

    def logsumexp(self, x: Floats, axis: int, keepdims: bool = True) -> Floats:
        if x.shape[axis] == 1:
            return x
        top = x.max(axis, keepdims=True)
        top[np.isneginf(top)] = 0
        return np.log(np.exp(x - top).sum(axis, keepdims=True)) + top

    def log_softmax(self, x: Floats, axis: int) -> Floats:
        x = x - x.max(axis, keepdims=True)
        return x - np.log(np.exp(x).sum(axis, keepdims=True))

    def custom_network(
        self, architecture: CustomArchitecture, weights: Floats, x: Floats
    ) -> Floats:
        from vmapnets._model.custom.running import network_outputs

        return network_outputs(architecture, weights, x)

    def custom_predictions(self, loss: LossSpec, outputs: Floats) -> Floats:
        require_predict(loss)
        from vmapnets._model.custom.running import row_predictions

        return row_predictions(loss)(outputs)


NUMPY = NumpyBackend()
_IN_FLOAT64 = NumpyBackend(np.float64)  # Inputs far from the training rows could overflow float32.


class Runner:
    """Runs stacks on rows of a matrix, and notes the inputs that are far from the training rows."""

    def __init__(self, roster: Roster, matrix: Floats[ROWS, COLUMNS]) -> None:
        self.roster, self.matrix = roster, matrix
        self._far: set[int] = set()

    def in_matrix(self, rows: Ints) -> Ints:
        """Under `vn.ALL`, rows count on through a repeat of the matrix for every key."""
        return rows % len(self.matrix)

    def chunks(
        self, stacks: list[Stack], rows: Ints
    ) -> Iterator[tuple[slice, list[Stack], Floats, NumpyBackend]]:
        """Cut rows and stacks into blocks that fit the cache.

        `rows` is a list, or a matrix with one for each problem. The slices count within a list.
        """
        widths, count = [stack.architecture.widest for stack in stacks], rows.shape[-1]
        step = max(1, min(count, max(_LEAST_ROWS, _BLOCK_VALUES // max(widths))))
        blocks = []
        for stack, width in zip(stacks, widths, strict=True):
            blocks += stack.cut(max(1, _BLOCK_VALUES // (width * step * stack.members[0].size)))
        encoders = dict.fromkeys(stack.encoder for stack in stacks)
        for at in (slice(start, start + step) for start in range(0, count, step)):
            block = take_rows(self.matrix, self.in_matrix(rows[..., at])).astype(
                np.float64, copy=False
            )
            far = [i for encoder in encoders for i in _far_inputs(encoder, block)]
            self._far.update(far)
            yield at, blocks, block, _IN_FLOAT64 if far else NUMPY

    def outputs(
        self, stack: Stack, rows: Ints, inner_folds: Ints[ROWS] | None = None
    ) -> Iterator[tuple[Ints, slice, Floats]]:
        """Yield a stack's raw outputs in pieces, each with its members and its slice of `rows`."""
        for at, blocks, block, xp in self.chunks([stack], rows):
            folds = NO_INNER_FOLD if inner_folds is None else inner_folds[at, None]
            with np.errstate(all="ignore"):
                x = stack.encoder(Matrix(block, None, folds), xp)
            for part in blocks:
                with np.errstate(all="ignore"):
                    outputs = part.outputs(x, xp)
                yield part.members, at, outputs

    def all_outputs(self, stacks: list[Stack], rows: Ints) -> Floats:
        """Return the raw outputs of stacks that have equally many, one member after another."""
        members = np.concatenate([stack.members for stack in stacks])
        found = np.empty((*members.shape, stacks[0].head.outputs, rows.shape[-1])).mT
        for at, blocks, block, xp in self.chunks(stacks, rows):
            done = 0
            with np.errstate(all="ignore"):
                for part, outputs in outputs_of(blocks, Matrix(block), xp):
                    found[done : done + len(part.members), ..., at, :] = outputs
                    done += len(part.members)
        return found

    def warn_of_far_values(self) -> None:
        warn_of_far_values(self.roster.schema.inputs, np.array(list(self._far), np.int64))


class NewRows(Runner):
    """New rows, read as the members' training rows were, each with its key."""

    def __init__(self, roster: Roster, X: Data, per: RowKeys, way_out: str | None) -> None:
        """Read X. If `way_out` is given, an unknown key is an error whose message ends in it."""
        check_aligned(X=X, per=per)
        super().__init__(roster, roster.schema.inputs.matrix(X, roster.inputs_used()))
        key = roster.schema.key_codes(per, len(self.matrix), way_out)
        self._count, self._by_key = len(key), RowsByKey.of(key, roster.schema.key_count)

    def __len__(self) -> int:
        return self._count

    def batches(
        self, members: Ints[MEMBERS]
    ) -> Iterator[tuple[Ints[MEMBERS, PROBLEMS], Ints[PROBLEMS, ROWS]]]:
        """Yield the members whose key has rows here, side by side, with each problem's rows."""
        roster = self.roster
        counts = np.diff(self._by_key.bounds)[key := roster.members["key"]]
        members = members[counts[members] > 0]
        for alike in side_by_side(roster, members, counts[members]):
            architectures = (roster.architectures[i] for i in set(roster.architecture[alike[:, 0]]))
            count, widest = int(counts[alike[0, 0]]), max(each.widest for each in architectures)
            values = count * max(widest, self.matrix.shape[1])
            for some in (alike[:, at] for at in chunks(alike.shape[1], values, _BLOCK_VALUES)):
                yield some, self._by_key.rows(key[some[0]], np.arange(count))


def by_target(roster: Roster, values: Floats, axis: int = 0) -> Floats:
    """View values of (..., rows, ..., targets) with an axis of target groups after the rows."""
    groups = roster.schema.target_groups
    split = values.reshape(*values.shape[:-1], groups, values.shape[-1] // groups)
    return np.moveaxis(split, -2, axis + 1)


@np.errstate(all="ignore")
def _far_inputs(encoder: Encoder, block: Floats) -> list[int]:
    """Return the inputs in which some row of the block is far from the training rows."""
    centre, limit = encoder.fill, FAR * encoder.spread
    if max(block.max(), -block.min()) <= (limit - np.abs(centre)).min():
        return []
    extremes = (extreme.reduce(block, -2, keepdims=True) for extreme in (np.fmin, np.fmax))
    low, high = (cells(extreme, encoder.source, NUMPY) for extreme in extremes)
    is_far = (high - centre > limit) | (centre - low > limit)
    return np.broadcast_to(encoder.chosen, is_far.shape)[is_far].tolist()


def predict_mean(
    model: FittedModel, X: Data, per: RowKeys, unknown: ModelFallback, *fields: str
) -> Prediction:
    """Return `values` and these other fields of the model's prediction, NaN where it has none."""
    roster, fields = model.roster, tuple(dict.fromkeys(("values", *fields)))
    require_fields(roster, fields)
    rows = NewRows(roster, X, per, _WAY_OUT if unknown == "error" else None)
    found = {field: np.full((len(rows), *row_shape(roster, field)), np.nan) for field in fields}
    results = {field: by_target(roster, result) for field, result in found.items()}
    for members, own in rows.batches(model.counted()):
        stacks = list(stacks_of(roster, model.weights, members))
        target = roster.members["target"][members[0], None]
        for at, blocks, block, xp in rows.chunks(stacks, own):
            mean = mean_prediction(model, blocks, Matrix(block), xp, "std" in fields)
            for field, result in results.items():
                result[own[:, at], target] = getattr(mean, field)
    rows.warn_of_far_values()
    if isinstance(unknown, FittedModel):
        passed = PassedOn.of(roster, model.weights, X, per)
        answer = predict_mean(unknown, passed.X, None, "error", *fields[1:])
        for field, result in found.items():
            passed.fill(result[None], getattr(answer, field))
    return Prediction(**found)


def predict_each(
    roster: Roster, weights: Vectors, X: Data, per: RowKeys, unknown: ModelFallback, field: str
) -> Floats:
    """Return one field of the prediction, with a first axis that has each MLP and fold."""
    require_fields(roster, (field,))
    first, slot = combinations(roster.members["mlp"], roster.members["fold"])
    rows = NewRows(roster, X, per, _WAY_OUT if unknown == "error" else None)
    shape = len(first), len(rows), *row_shape(roster, field)
    way_out = "Use best() or ensemble(), or fewer rows at a time."
    require_memory("The predictions", 8.0 * np.prod(shape, dtype=float), way_out)
    result = np.full(shape, np.nan)
    view = by_target(roster, result, axis=1)
    for members, own in rows.batches(np.flatnonzero(weights.lengths)):
        target = roster.members["target"][members[0], None]
        for stack in stacks_of(roster, weights, members):
            for some, at, outputs in rows.outputs(stack, own):
                found = getattr(stack.head.predict(outputs, NUMPY), field)
                view[slot[some, None], own[:, at], target] = found
    rows.warn_of_far_values()
    if isinstance(unknown, FittedModel):
        passed = PassedOn.of(roster, weights, X, per)
        passed.fill(result, getattr(predict_mean(unknown, passed.X, None, "error", field), field))
    return result


def row_shape(roster: Roster, field: str) -> tuple[int, ...]:
    """Return the shape that this field of a Prediction has for one row."""
    targets = roster.schema.targets
    if field == "quantiles":
        return len(roster.architectures[0].loss.levels), targets.width
    if field == "log_probabilities":
        return targets.class_count, targets.width
    return (roster.result_width,)


def require_fields(roster: Roster, fields: tuple[str, ...]) -> None:
    levels = roster.architectures[0].loss.levels  # Quantiles share a call with no other loss.
    if "quantiles" in fields and not levels:
        raise ValueError(
            "Quantiles need networks that were trained with loss=vn.Quantiles([0.1, 0.5, 0.9]) or "
            "other levels, and these were not."
        )
    if "std" in fields and roster.schema.targets.task != "regression":
        raise ValueError("predict_dist is for regression. For classes, use predict_proba.")
    if "std" in fields and levels:
        raise ValueError(
            "predict_dist needs a mean and a spread, and these networks predict quantiles. "
            "Use predict_quantiles."
        )


class PassedOn(NamedTuple):
    """The rows that go to the model which `unknown` names."""

    rows: Ints[ROWS]
    X: Data
    cells: Mask[ROWS, TARGETS]  # says which of their targets that model predicts

    @classmethod
    def of(cls, roster: Roster, weights: Vectors, X: Data, per: RowKeys) -> "PassedOn":
        frame = frame_of(X)
        cells = unserved(roster, weights, per, len(frame))
        rows = np.flatnonzero(cells.any(axis=1))
        in_frame = rows % max(len(frame), 1)  # Under `vn.ALL`, every key repeats the frame.
        return cls(rows, frame.take(in_frame), cells[rows])

    def fill(self, values: Floats, answer: Floats) -> None:
        """Write the answer into `values`, which is (any, rows, ..., targets)."""
        cells = self.cells[:, None] if values.ndim == 4 else self.cells
        values[:, self.rows] = np.where(cells, answer, values[:, self.rows])


def unserved(roster: Roster, weights: Vectors, per: RowKeys, rows: int) -> Mask[ROWS, TARGETS]:
    """Return where a row's key has no network. There is one column unless `per_target` was set."""
    keys, members = roster.schema.key_codes(per, rows), roster.members[weights.lengths > 0]
    served = (members["key"][members["target"] == t] for t in range(roster.schema.target_groups))
    return np.column_stack([~np.isin(keys, own) for own in served])
