"""The data of one call: a schema that results keep, and the numbers that engines read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.encode import target_means
from vmapnets._data.encode.scaling import Scaling
from vmapnets._data.read import labels, weights
from vmapnets._data.read.frames import Frame, check_aligned, one_column
from vmapnets._data.read.inputs import Inputs
from vmapnets._data.read.targets import Targets
from vmapnets._data.split.splits import TRAIN, VALIDATION, Splits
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
        """Without `per`, all rows are of one key."""
        return 1 if self.keys is None else len(self.keys)

    @property
    def member_targets(self) -> int:
        """How many columns of y one member learns."""
        return 1 if self.per_target else self.targets.width

    @property
    def target_groups(self) -> int:
        """How many members it takes to learn all the columns of y."""
        return self.targets.width // self.member_targets

    def key_codes(self, per: Data | None, rows: int, way_out: str | None = None) -> Ints[ROWS]:
        """Return the number of each row's key, which is 0 if there are no keys.

        An unknown key is an error that ends in `way_out`. Without that, its number is negative.
        """
        if self.keys is None:
            if per is not None:
                raise ValueError("per was given, but these networks were not trained with per.")
            return np.zeros(rows, np.int32)
        if per is None:
            raise ValueError("These networks were trained with per: pass per, a key for each row.")
        column = one_column("per", per, rows)
        codes = labels.lookup(self.keys, column)
        if (codes >= 0).all():
            return codes
        labels.require_same_type("per", "key", self.keys, column.values[codes == labels.UNKNOWN])
        if way_out:
            new = checks.some(dict.fromkeys(column.values[codes < 0]))
            raise ValueError(f"per has unknown keys: {new}. {way_out}")
        return codes


@dataclass(frozen=True)
class Table:
    """Rows as the engines read them. The matrices are float32 or float64, never scaled."""

    x: Floats[ROWS, COLUMNS]
    y: Floats[ROWS, TARGETS]
    weight: Floats[ROWS] | None  # float32
    weight_checksum: str = "-"

    @classmethod
    def checked(cls, x: Floats[ROWS, COLUMNS], y: Floats[ROWS, TARGETS]) -> "Table":
        if len(x) != len(y) or not len(x):
            raise ValueError(
                f"X and y must have the same number of rows, at least one; got {x.shape} "
                f"and {y.shape}."
            )
        return cls(x, y, None)

    def weighted(self, sample_weight: Data | None, keys: Ints[ROWS] | None) -> "Table":
        if sample_weight is None:
            return self
        given = weights.checked_weights(sample_weight, len(self.x))
        as_in_files = matrices.checksum(weights.below_one(given, given.max()))
        return Table(self.x, self.y, weights.ratios(given, keys), as_in_files)

    @property
    def row_bytes(self) -> int:
        return self.x[:1].nbytes + self.y[:1].nbytes

    @property
    def counted(self) -> Mask[ROWS] | None:
        """A mask of the rows that have weight; None if they all do."""
        return None if self.weight is None or self.weight.all() else self.weight > 0

    def checksums(self, keys: Ints[ROWS] | None) -> tuple[str, str]:
        """One of X, and one of the rest."""
        rest = matrices.checksum(self.y), self.weight_checksum, matrices.checksum(keys)
        return matrices.checksum(self.x), " ".join(rest)


@dataclass(frozen=True, eq=False)
class Dataset:
    """A member's data is a list of row numbers and a scaling applied as rows are gathered."""

    table: Table
    validation_data: Table | None  # (X_val, y_val), which validation rows then count in
    inputs: Inputs
    splits: Splits
    scaling: Scaling

    def table_of(self, part: int) -> Table:
        return self.validation_data if part == VALIDATION and self.validation_data else self.table

    @cached_property
    def inner_folds(self) -> Ints[ROWS] | None:
        """For each place in `splits.rows`, which target means its row reads, if there are any."""
        return target_means.inner_folds_of(self.splits) if self.scaling.level_means.size else None

    @property
    def nbytes(self) -> int:
        tables = [self.table, self.validation_data] if self.validation_data else [self.table]
        return (
            self.splits.rows.nbytes
            + self.scaling.level_means.nbytes
            + sum(t.x.nbytes + t.y.nbytes for t in tables)
        )

    def usable(self, part: int) -> Mask[SPLITS, TARGETS]:
        """Whether any row of this part has the target and some weight."""
        table = self.table_of(part)
        counts = np.isfinite(table.y)
        if table.weight is not None:
            counts &= table.weight[:, None] > 0
        if counts.all():
            return np.repeat(self.splits.count[:, part, None] > 0, table.y.shape[1], axis=1)
        lists = (self.splits.of(split, part) for split in range(len(self.splits)))
        return np.array([counts[rows].any(axis=0) for rows in lists])

    def check_rows(self) -> None:
        self.splits.check(len(self.table.x), len(self.table_of(VALIDATION).x))

    def check_targets(self) -> None:
        if not self.usable(TRAIN).any():
            raise ValueError("No training row has both a target and a weight above zero.")
        if missing := int(np.isnan(self.table.y).sum()):
            checks.warn(f"{missing:,} missing targets are left out of the loss and the scores.")


def column_checksums(frame: Frame, x: Floats[ROWS, COLUMNS]) -> Ints[COLUMNS]:
    """An array needs none: its matrix holds every column, and so its one checksum covers them."""
    return matrices.column_checksums(x) if frame.array is None else np.zeros(0, np.uint64)


def read_validation_data(validation: Any, schema: Schema) -> Table | None:
    """The rows of `validation=(X_val, y_val)`; None for its other forms."""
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
    # Copies, since a study keeps these rows and the user may write to theirs.
    x, y = (
        matrices.contiguous(m, m.dtype) for m in (schema.inputs.matrix(X), schema.targets.matrix(y))
    )
    return Table.checked(x, y)


def labelled_rows(what: str, given: Data, rows: int) -> tuple[Values[LEVELS], Ints[ROWS]]:
    """The distinct keys or groups, and each row's."""
    levels, codes = labels.factorize(one_column(what, given, rows))
    if (codes < 0).any():
        raise ValueError(f"{what} is missing in row {codes.argmin()}. Fill it in, or drop the row.")
    labels.warn_of_lookalikes(what, levels)
    return levels, codes
