"""The data of one call: a schema that results keep, and the numbers that engines read.

This file also reads sample weights, and sums the targets of each split for its members' scores.
"""

import threading
import weakref
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.encode import target_means
from vmapnets._data.encode.scaling import Scaling, target_unit
from vmapnets._data.read import labels
from vmapnets._data.read.batches import NEGLIGIBLE_WEIGHT
from vmapnets._data.read.datasets import Datasets, RowKeys
from vmapnets._data.read.frames import Frame, check_aligned, from_array, name_row, one_column
from vmapnets._data.read.inputs import Inputs
from vmapnets._data.read.targets import Targets, whole_rows
from vmapnets._data.splits import TRAIN, VALIDATION, Splits
from vmapnets._settings.losses import LossSetting
from vmapnets._util import checks
from vmapnets._util.arrays import (
    COLUMNS,
    LEVELS,
    ROWS,
    SPLITS,
    TARGETS,
    Data,
    Floats,
    Ints,
    Mask,
    Values,
)


@dataclass(frozen=True)
class Schema:
    """How the user's columns, labels and keys map to numbers."""

    inputs: Inputs
    targets: Targets
    keys: Values[LEVELS] | None
    per_target: bool

    @property
    def key_count(self) -> int:
        """The number of keys. Without `per`, all rows belong to one key."""
        return 1 if self.keys is None else len(self.keys)

    @property
    def member_targets(self) -> int:
        """The number of columns of y that one member learns."""
        return 1 if self.per_target else self.targets.width

    @property
    def target_groups(self) -> int:
        """The number of members that it takes to learn all the columns of y."""
        return self.targets.width // self.member_targets

    def key_codes(self, per: RowKeys, rows: int, way_out: str | None = None) -> Ints[ROWS]:
        """Return the number of each row's key, which is 0 if there are no keys.

        An unknown key raises an error that ends in `way_out`, or else gets a negative number.
        """
        if self.keys is None:
            if per is not None:
                raise ValueError("per was given, but these networks were not trained with per.")
            return np.zeros(rows, np.int32)
        if per is None:
            raise ValueError(
                "These networks were trained with per: pass per, a key for each row, or vn.EACH "
                "with a dataset for each key. In predict and evaluate, vn.ALL gives every key all "
                "the rows."
            )
        column = from_array(per.keys) if isinstance(per, Datasets) else one_column("per", per, rows)
        codes = labels.lookup(self.keys, column)
        if (codes < 0).any():
            unknown = column.values[codes == labels.UNKNOWN]
            labels.require_same_type("per", "key", self.keys, unknown)
            if way_out:
                new = checks.some(dict.fromkeys(column.values[codes < 0]))
                raise ValueError(f"per has unknown keys: {new}. {way_out}")
        return codes.repeat(per.counts) if isinstance(per, Datasets) else codes


@dataclass(frozen=True)
class Table:
    """Rows as the engines read them. The matrices are float32 or float64, never scaled."""

    x: Floats[ROWS, COLUMNS]
    y: Floats[ROWS, TARGETS]
    weight: Floats[ROWS] | None  # float32
    weight_checksum: str = "-"  # taken with all keys on one scale, as saved files have it

    @classmethod
    def checked(cls, x: Floats[ROWS, COLUMNS], y: Floats[ROWS, TARGETS]) -> "Table":
        if len(x) != len(y) or not len(x):
            raise ValueError(
                f"X and y must have the same number of rows, at least one; got {x.shape} "
                f"and {y.shape}."
            )
        return cls(x, y, None)

    def weighted(self, sample_weight: Data | None, keys: Ints[ROWS] | None) -> "Table":
        """Return the table with float32 weights, which are scaled separately for each key."""
        if sample_weight is None:
            return self
        given = checked_weights(sample_weight, len(self.x))
        largest = given.max()
        checksum = matrices.checksum(_below_one(given, largest))
        if keys is not None:
            largest_by_key = np.zeros(keys.max() + 1)
            np.maximum.at(largest_by_key, keys, given)
            largest = largest_by_key[keys]
        weight = _below_one(given, largest)
        weight[weight < NEGLIGIBLE_WEIGHT] = 0
        return Table(self.x, self.y, weight, checksum)

    @property
    def row_bytes(self) -> int:
        return self.x[:1].nbytes + self.y[:1].nbytes

    @property
    def counted(self) -> Mask[ROWS] | None:
        """A mask of the rows that have weight, or None if they all do."""
        return None if self.weight is None or self.weight.all() else self.weight > 0

    def checksums(self, keys: Ints[ROWS] | None) -> tuple[str, str]:
        """Return one checksum of X, and one of y, the weights and the keys."""
        rest = matrices.checksum(self.y), self.weight_checksum, matrices.checksum(keys)
        return matrices.checksum(self.x), " ".join(rest)


@dataclass(frozen=True, eq=False)
class Dataset:
    """All that engines read. A member's data is a split's row numbers and that split's scaling."""

    table: Table
    validation_data: Table | None  # (X_val, y_val), which the validation rows then index
    inputs: Inputs
    splits: Splits
    scaling: Scaling

    def table_of(self, part: int) -> Table:
        return self.validation_data if part == VALIDATION and self.validation_data else self.table

    @cached_property
    def inner_folds(self) -> Ints[ROWS] | None:
        """The inner fold of each entry of `splits.rows`, or None if there are no target means."""
        return target_means.inner_folds_of(self.splits) if self.scaling.level_means.size else None

    @property
    def nbytes(self) -> int:
        tables = [self.table, self.validation_data] if self.validation_data else [self.table]
        of_tables = sum(table.x.nbytes + table.y.nbytes for table in tables)
        return of_tables + self.splits.rows.nbytes + self.scaling.level_means.nbytes

    def usable(self, part: int) -> Mask[SPLITS, TARGETS]:
        """Return whether this part of each split has a row with the target and some weight."""
        table = self.table_of(part)
        counts = np.isfinite(table.y)
        if table.weight is not None:
            counts &= table.weight[:, None] > 0
        if counts.all():
            return np.repeat(self.splits.count[:, part, None] > 0, table.y.shape[1], axis=1)
        found = np.zeros((len(self.splits), table.y.shape[1]), bool)
        for some, rows in self.splits.blocks(part, table.y.shape[1]):
            found[some] |= counts[rows].any(axis=1)
        return found

    def check_rows(self) -> None:
        self.splits.check(len(self.table.x), len(self.table_of(VALIDATION).x))

    def check_targets(self) -> None:
        if not self.usable(TRAIN).any():
            raise ValueError("No training row has both a target and a weight above zero.")
        if missing := int(np.isnan(self.table.y).sum()):
            checks.warn(f"{missing:,} missing targets are left out of the loss and the scores.")


def column_checksums(frame: Frame, x: Floats[ROWS, COLUMNS]) -> Ints[COLUMNS]:
    """Checksum each column of a frame. An array is read whole, so its one checksum suffices."""
    return matrices.column_checksums(x) if frame.array is None else np.zeros(0, np.uint64)


def read_validation_data(
    validation: Any, schema: Schema, losses: list[LossSetting]
) -> Table | None:
    """Return the rows of `validation=(X_val, y_val)`, or None for any other `validation`."""
    is_pair = isinstance(validation, tuple | list) and len(validation) == 2
    if not is_pair or np.isscalar(validation[0]):
        return None
    if schema.keys is not None:
        raise ValueError(
            "per cannot be combined with validation=(X_val, y_val), whose rows have no keys. "
            "Append them to X and pass a mask."
        )
    X, y = validation
    check_aligned(X_val=X, y_val=y)
    x, y = schema.inputs.matrix(X), whole_rows(schema.targets.matrix(y), losses, schema.per_target)
    # Copy the rows, since a study keeps them and the user may write to the originals.
    return Table.checked(matrices.contiguous(x, x.dtype), matrices.contiguous(y, y.dtype))


def labelled_rows(
    what: str, given: Data | Datasets, rows: int
) -> tuple[Values[LEVELS], Ints[ROWS]]:
    """Return the distinct keys or groups, and each row's index among them."""
    if isinstance(given, Datasets):
        return given.keys, np.arange(len(given.keys), dtype=np.int32).repeat(given.counts)
    levels, codes = labels.factorize(one_column(what, given, rows))
    if (codes < 0).any():
        row = name_row(given, codes.argmin())
        raise ValueError(f"{what} is missing in {row}. Fill it in, or drop the row.")
    labels.warn_of_lookalikes(what, levels)
    return levels, codes


def checked_weights(sample_weight: Data, rows: int) -> Floats[ROWS]:
    if_wide = (
        "All members and targets share these weights. To leave out single targets, set them to "
        "NaN; for other weights, make a call for each."
    )
    column = one_column("sample_weight", sample_weight, rows, if_wide)
    if not column.is_numeric:
        raise TypeError(f"sample_weight must be numbers; got {column.values[0]!r}.")
    weight = column.floats()
    if (bad := np.flatnonzero(~np.isfinite(weight) | (weight < 0))).size:
        raise ValueError(
            f"sample_weight must be finite and not negative; got {weight[bad[0]]} in "
            f"{name_row(sample_weight, bad[0])}."
        )
    if not weight.any():
        raise ValueError("sample_weight must be above zero in some row; got all zeros.")
    return weight


def _below_one(weight: Floats[ROWS], largest: float | Floats[ROWS]) -> Floats[ROWS]:
    """Divide by the power of two that brings `largest` below 1, which changes no ratio."""
    return np.ldexp(weight, -np.frexp(largest)[1]).astype(np.float32)


def targets_at(
    data: Dataset, part: int, split: Ints, index: Ints, column: Ints
) -> tuple[Floats, Floats]:
    """Return the float64 targets and the weights at `index` within a part of each `split`.

    The three indices broadcast against each other. A missing target is 0, and has the weight 0.
    """
    table, rows = data.table_of(part), data.splits.rows[data.splits.start[split, part] + index]
    targets = table.y[rows, column].astype(np.float64)
    missing = np.isnan(targets)
    targets[missing] = 0
    return targets, ~missing * (np.float32(1) if table.weight is None else table.weight[rows])


def scaled_targets(
    data: Dataset, part: int, split: Ints, index: Ints, column: Ints
) -> tuple[Floats, Floats]:
    """Return `targets_at` with y in its split's units. A scaled target without weight is 0."""
    targets, weights = targets_at(data, part, split, index, column)
    if data.scaling.y_mean.size:
        targets -= data.scaling.y_mean[split, column]
        targets /= target_unit(data.scaling.y_scale[split, column])
        np.copyto(targets, 0, where=weights == 0)
    return targets, weights


class Totals(NamedTuple):
    """Float64 sums over one part of each split, which leave out missing targets."""

    weight: Floats[SPLITS, TARGETS]
    first: Floats[SPLITS, TARGETS]  # the sum of the weight times the scaled target
    second: Floats[SPLITS, TARGETS]  # the sum of the weight times that target's square
    row_weight: Floats[SPLITS, TARGETS]  # the weight of rows with any target, in every column
    weighted: Floats[SPLITS, TARGETS]  # the number of rows that have weight
    weighted_rows: Floats[SPLITS, TARGETS]  # the number that have weight and any target


_cached_totals: weakref.WeakKeyDictionary[Dataset, dict[int, Totals]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def totals(data: Dataset, part: int) -> Totals:
    """Return the totals of a part, which are computed once and shared by all members."""
    with _lock:
        known = _cached_totals.setdefault(data, {})
        if part not in known:
            known[part] = _sum_totals(data, part)
        return known[part]


def _sum_totals(data: Dataset, part: int) -> Totals:
    table, scaling = data.table_of(part), data.scaling
    sums = np.zeros((len(Totals._fields), len(data.splits), table.y.shape[1]))
    for some, rows in data.splits.blocks(part, table.y.shape[1]):
        y = matrices.take_rows(table.y, rows).mT.astype(np.float64, order="C")
        if scaling.y_mean.size:
            y -= scaling.y_mean[some, :, None]
            y /= target_unit(scaling.y_scale[some, :, None])
        counts = ~np.isnan(y)  # (splits, targets, rows)
        if table.weight is not None:
            counts &= (weight := table.weight[rows][:, None]) > 0
        if not counts.all():
            y[~counts] = 0
        in_row = counts.any(axis=1, keepdims=True) if len(counts[0]) > 1 else counts
        weighted = np.count_nonzero(counts, axis=2), np.count_nonzero(in_row, axis=2)
        totals, terms = weighted, y
        with np.errstate(over="ignore", invalid="ignore"):  # A held-out target may be huge.
            if table.weight is not None:
                totals = tuple((weight * own).sum(axis=2, dtype=float) for own in (counts, in_row))
                terms = weight * y
            found = totals[0], terms.sum(axis=2), (terms * y).sum(axis=2), totals[1], *weighted
            for total, own in zip(sums, found, strict=True):
                total[some] += own
    return Totals(*sums)
