"""Which one-hot or is-missing input a cell turns on, found without trying them all."""

from typing import NamedTuple

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.read.inputs import is_flag
from vmapnets._data.split.splits import TRAIN, Splits
from vmapnets._util.arrays import COLUMNS, INPUTS, ROWS, SPLITS, Floats, Ints, N

OFF = -1


class Flags(NamedTuple):
    """A column has a stretch of `inputs`: for a gap, for each level, and for any other value."""

    source: Ints[COLUMNS]
    start: Ints[COLUMNS]
    last: Ints[COLUMNS]  # counted from `start`
    inputs: Ints[N]  # a position in the list that this was made of, or OFF

    @classmethod
    def of(cls, source: Ints[INPUTS], level: Ints[INPUTS]) -> "Flags":
        flags = np.flatnonzero(is_flag(level))
        columns, column = np.unique(source[flags], return_inverse=True)
        slot, last = np.maximum(level[flags] + 1, 0), np.zeros(len(columns), np.int32)
        np.maximum.at(last, column, slot + 1)
        start, inputs = np.cumsum(last + 1) - (last + 1), np.full((last + 1).sum(), OFF, np.int32)
        inputs[start[column] + slot] = flags
        return cls(columns, start, last, inputs)

    def turned_on(self, cells: Floats[ROWS, COLUMNS]) -> Ints[ROWS, COLUMNS]:
        """`cells` has the columns `source` of the matrix."""
        slots = np.where(np.isnan(cells), 0, np.clip(cells + 1, 1, self.last))
        return self.inputs[self.start + slots.astype(np.intp)]


def flag_shares(
    source: Ints[INPUTS], level: Ints[INPUTS], x: Floats[ROWS, COLUMNS], splits: Splits
) -> Floats[SPLITS, INPUTS]:
    """In how many of its training rows each flag is on; NaN where there are none."""
    flags, counts = Flags.of(source, level), np.zeros((len(splits), len(source) + 1))
    for split, own in enumerate(counts):
        rows = splits.of(split, TRAIN)
        for part in matrices.chunks(len(rows), x.shape[1]):
            on = flags.turned_on(x[rows[part]][:, flags.source])
            own += np.bincount(on.reshape(-1) - OFF, minlength=len(own))
    totals = splits.count[:, TRAIN, None]
    return counts[:, -OFF:] / np.where(totals > 0, totals, np.nan)
