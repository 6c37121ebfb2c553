"""Sends the data to a card, once. It stays there for as long as its Dataset lives.

The kernel computes in float32 alone. A matrix that needs more is sent as float64, and the card
replaces each value by a *pair* of floats that add up to it, which keeps 48 of its 53 bits. Where
the last five matter, it first subtracts a round number near the column's mean. It also multiplies
by a power of two, which brings a tiny or huge standard deviation within float32's range.
If no such units serve all keys, the host first brings each key's rows to units of their own.
"""

import threading
import weakref
from typing import NamedTuple

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.dataset import Dataset, Table
from vmapnets._data.read.inputs import VALUE, is_flag
from vmapnets._engines.contract import Unusable
from vmapnets._engines.cuda.card import ENGINE, Buffer, Card, Launch
from vmapnets._engines.cuda.records import DOUBLES, MOST_THREADS, ROW_LIST
from vmapnets._engines.cuda.source import Kernel
from vmapnets._state.recipes import LEAST_FLOAT32_SPREAD, Recipes
from vmapnets._util.arrays import (
    COLUMNS,
    INPUTS,
    MEMBERS,
    SPLITS,
    Floats,
    Ints,
    Mask,
    Records,
    Values,
)
from vmapnets._util.grouping import groups

_PIECE_VALUES = 2**16  # how many values one block turns into pairs
_FAR_FROM_ZERO = 2**20  # in scales. Nearer to zero, a pair is more exact than the scaled float32
_TOO_FAR = 2**32  # scales from the centre, where a pair would be off by 1e-5 of a scale
_MOST_OCTAVES = 180  # between a column's scales. Float32 spans 253, and a pair takes 48 of them
_TOO_UNLIKE = (
    "a column of X or y differs by too many orders of magnitude between the folds of one key. "
    "Centre and scale it within each stretch of rows."
)


class Units(NamedTuple):
    """The card holds `(value - centre) * factor` for each value of a column."""

    centre: Floats[SPLITS, COLUMNS]  # All the splits of a key have the same units.
    factor: Floats[SPLITS, COLUMNS]
    is_by_key: bool = False

    def of(self, splits: Ints[SPLITS]) -> "Units":
        return self._replace(centre=self.centre[splits], factor=self.factor[splits])


class _Statistics(NamedTuple):
    """The means and scales that a matrix is read with, and the column that each belongs to."""

    mean: Floats[SPLITS, INPUTS]
    scale: Floats[SPLITS, INPUTS]  # infinite where the training rows are constant or missing
    column: Ints[INPUTS]

    def suit_float32(self) -> bool:
        """Return whether float32 is safe: the kernel zeroes denormals, and must not overflow."""
        least, most = LEAST_FLOAT32_SPREAD, 1 / LEAST_FLOAT32_SPREAD
        scale = self.scale[np.isfinite(self.scale)]
        return not ((scale < least) | (scale > most)).any() and not (abs(self.mean) > most).any()

    def units(self, columns: int, key: Ints[SPLITS]) -> Units:
        """Return units that hardly depend on the statistics, or one split would affect another.

        A centre that all keys share is near the mean that is nearest to zero, and so harms no split
        with a small one. A key's own centre is near the mean of its fold with the least scale.
        """
        centre, factor, shape = *self._shared_units(columns, abs(self.mean)), (len(key), columns)
        if not np.isnan(centre).any():
            return Units(np.broadcast_to(centre, shape), np.broadcast_to(factor, shape))
        centre, factor = np.empty((2, *shape))
        for splits in groups(key):
            own = self._replace(mean=self.mean[splits], scale=self.scale[splits])
            centre[splits], factor[splits] = own._shared_units(columns, own.scale)
        if np.isnan(centre).any():
            raise Unusable(ENGINE, _TOO_UNLIKE)
        return Units(centre, factor, is_by_key=True)

    def _shared_units(self, columns: int, rank: Floats[SPLITS, INPUTS]) -> tuple[Floats, Floats]:
        """Centre each column near the mean of least `rank`. NaN means that no units serve all."""
        varies = np.isfinite(self.scale)
        mean, scale, rank = self.mean[varies], self.scale[varies], rank[varies]
        column = np.broadcast_to(self.column, varies.shape)[varies]
        centre, (first, least, most) = np.zeros(columns), np.full((3, columns), np.nan)
        np.fmin.at(first, column, rank)
        is_far = np.isin(column, column[abs(mean) > _FAR_FROM_ZERO * scale])
        chosen = is_far & (rank == first[column])
        digits, power = np.frexp(mean[chosen])
        centre[column[chosen]] = np.ldexp(np.round(digits * 2**8), power - 8)
        np.fmin.at(least, column, np.log2(scale))
        np.fmax.at(most, column, np.log2(scale))
        # A value that is within a 32nd of the centre has only 48 bits left, and so loses none.
        is_rounded = abs(mean - centre[column]) > np.maximum(_TOO_FAR * scale, abs(mean) / 32)
        centre[column[is_rounded]] = centre[most - least > _MOST_OCTAVES] = np.nan
        return centre, np.exp2(-np.nan_to_num((least + most) // 2).clip(-1000, 1000))


def _paired_matrices(data: Dataset) -> dict[str, _Statistics]:
    """Return the statistics of "x" and of "y", each only if it has to be held as pairs.

    Separate validation rows are held in the same way as the training rows.
    """
    scaling, numbers = data.scaling, ~is_flag(data.inputs.level)
    mean, scale = scaling.x_mean[:, numbers], scaling.x_scale[:, numbers]
    targets = np.arange(scaling.y_mean.shape[1])  # none for labels
    y_scale = np.where(scaling.y_scale > 0, scaling.y_scale, np.inf)
    both = {
        "x": _Statistics(mean, scale, data.inputs.source[numbers]),
        "y": _Statistics(scaling.y_mean, y_scale, targets),
    }
    tables = [data.table, data.validation_data or data.table]
    return {
        name: own
        for name, own in both.items()
        if any(getattr(table, name).itemsize == 8 for table in tables) or not own.suit_float32()
    }


def needs_pairs(data: Dataset) -> bool:
    return bool(_paired_matrices(data))


def encodes(recipes: Recipes, data: Dataset) -> Mask[MEMBERS]:
    """Return whether each member has an input that is not a plain number."""
    is_encoded = data.inputs.level != VALUE
    return np.array([is_encoded[own].any() for own in recipes.selections])[recipes["selection"]]


class CardData:
    """A Dataset's copy on a card, with no reference to it. `kernel` must be general and loaded."""

    def __init__(self, data: Dataset, card: Card, kernel: Kernel) -> None:
        self._card, self._splits, self._starts = card, data.splits, data.splits.start
        key = np.arange(len(data.splits)) % len(data.splits.originals) // data.splits.folds
        self.units = {  # for each of "x" and "y" that is held as pairs
            name: own.units(getattr(data.table, name).shape[1], key)
            for name, own in _paired_matrices(data).items()
        }
        self._buffers: list[Buffer] = []
        self._doubles: list[Records] = []
        self._rows = card.send(data.splits.rows)
        self._inner_folds = self._means = None
        if data.inner_folds is not None:
            self._inner_folds = card.send(data.inner_folds)
            self._means = card.send(data.scaling.level_means)
        tables = [data.table_of(part) for part in range(self._starts.shape[1])]
        distinct = {id(table): table for table in tables}
        sent = {key: self._send(table) for key, table in distinct.items()}
        self._by_part = [sent[id(table)] for table in tables]
        if self._doubles:
            records, count = card.send(np.concatenate(self._doubles)), sum(map(len, self._doubles))
            launch = Launch(kernel, "to_pairs", records.address, count, count, MOST_THREADS, 0)
            card.run([launch], 0)

    def row_lists(self, splits: Ints[MEMBERS], part: int) -> Records[MEMBERS]:
        """Return a ROW_LIST for this part of each split."""
        lists = self._by_part[part].repeat(len(splits))
        lists["rows"] = self._rows.at(self._starts[splits, part])
        if self._inner_folds and self._means:
            lists["inner_folds"] = self._inner_folds.at(self._starts[splits, part])
            lists["means"] = self._means.address
        return lists

    def _send(self, table: Table) -> Records:
        """Send a table, and return a ROW_LIST that lacks only its rows."""
        record = np.zeros(1, ROW_LIST)
        for name, matrix in (("x", table.x), ("y", table.y)):
            units = self.units.get(name)
            sent = self._send_pairs(matrix, units) if units else self._card.send(matrix, np.float32)
            self._buffers.append(sent)
            record[name] = sent.address, matrix.shape[1] * (8 if units else 4), bool(units)
        if table.weight is not None:
            self._buffers.append(self._card.send(table.weight))
            record["weights"] = self._buffers[-1].address
        return record

    def _in_units(self, matrix: Values, units: Units) -> Floats:
        """Return a copy with each row in the units of its key. Rows of no split are never read."""
        splits, split = self._splits.originals, np.zeros(len(matrix), np.intp)
        split[splits.rows] = np.arange(len(splits)).repeat(splits.count.sum(axis=1))
        found = matrices.contiguous(matrix, np.float64)
        with np.errstate(over="ignore"):
            for rows in matrices.chunks(*matrix.shape):
                found[rows] = (found[rows] - units.centre[split[rows]]) * units.factor[split[rows]]
        return found

    def _send_pairs(self, matrix: Values, units: Units) -> Buffer:
        """Send a matrix as float64, and note its pieces for the launch that makes the pairs."""
        card, (rows, columns) = self._card, matrix.shape
        centre, factor = units.centre[0], units.factor[0]
        if units.is_by_key and len(self._splits.originals) > self._splits.folds:
            matrix = self._in_units(matrix, units)
            centre, factor = np.zeros(columns), np.ones(columns)
        sent, sent_units = (
            card.send(matrix, np.float64),
            card.send(np.column_stack([centre, factor])),
        )
        starts = np.arange(0, rows, max(1, _PIECE_VALUES // columns))
        pieces = np.zeros(len(starts), DOUBLES)
        pieces["values"], pieces["units"] = sent.at(starts), sent_units.address
        pieces["count"], pieces["columns"] = np.diff(starts, append=rows) * columns, columns
        self._buffers.append(sent_units)
        self._doubles.append(pieces)
        return sent


_sent: weakref.WeakKeyDictionary[Dataset, dict[Card, CardData]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def on_card(data: Dataset, card: Card, kernel: Kernel) -> CardData:
    with _lock:
        by_card = _sent.setdefault(data, {})
        if card not in by_card:
            by_card[card] = CardData(data, card, kernel)
        return by_card[card]
