"""Lists the inputs that encodings add to the plain ones, and selects those of each network.

An added input is a column that is shifted and scaled like a plain value, and then squashed
(ROBUST), clipped to the 0-to-1 ramp across one bin (RAMP), or looked up among target means (MEAN).
"""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.read.inputs import (
    IS_MISSING,
    MEAN,
    RAMP,
    ROBUST,
    VALUE,
    ColumnChoice,
    Extra,
    Inputs,
    is_flag,
)
from vmapnets._data.splits import TRAIN, Splits
from vmapnets._util.arrays import COLUMNS, INPUTS, KEYS, ROWS, SPLITS, Floats, Ints, Mask, N
from vmapnets._util.checks import require_memory

MOST_ONE_HOT = 10  # the most levels with which a column stays one-hot under target encoding
OFF = -1  # what `Flags` gives for a cell that turns no flag on
_BYTES_PER_INPUT = 32


def columns_of(inputs: Inputs, kind: int, among: Ints[INPUTS] | None = None) -> Ints[COLUMNS]:
    """Return the columns that this kind of input is made from, going by these plain inputs."""
    plain = slice(inputs.plain) if among is None else among
    source, level = inputs.source[plain], inputs.level[plain]
    if kind == MEAN:
        return np.flatnonzero(np.bincount(source[level >= 0]) > MOST_ONE_HOT)
    return source[level == VALUE]


def extended(inputs: Inputs, extras: Iterable[Extra]) -> Inputs:
    """Return the plain inputs followed by these extras, which replace any earlier extras."""
    if not (distinct := tuple(dict.fromkeys(extras))) and not inputs.extras:
        return inputs
    columns = [columns_of(inputs, extra.kind) for extra in distinct]
    sizes = [len(each) * extra.size for each, extra in zip(columns, distinct, strict=True)]
    total = sum(sizes)
    require_memory(f"A list of {total:,} inputs", _BYTES_PER_INPUT * total, "Use fewer bins.")
    sources = (each.repeat(extra.size) for each, extra in zip(columns, distinct, strict=True))
    kinds = np.repeat(np.array([extra.kind for extra in distinct], np.int32), sizes)
    source = np.concatenate([inputs.source[: inputs.plain], *sources], dtype=np.int32)
    level = np.concatenate([inputs.level[: inputs.plain], kinds])
    return replace(inputs, source=source, level=level, extras=distinct)


def places(inputs: Inputs) -> dict[Extra, Ints[COLUMNS, N]]:
    """Return the numbers of each Extra's inputs, with a row for each column that it encodes."""
    found: dict[Extra, Ints[COLUMNS, N]] = {}
    start = inputs.plain
    for extra in inputs.extras:
        end = start + len(columns_of(inputs, extra.kind)) * extra.size
        found[extra], start = np.arange(start, end, dtype=np.int32).reshape(-1, extra.size), end
    return found


def parts(inputs: Inputs) -> Ints[INPUTS]:
    """Return each input's index among the ramps or means of its column, and 0 for the others."""
    part = np.zeros(len(inputs.source), np.int32)
    for extra, numbers in places(inputs).items():
        part[numbers] = np.arange(extra.size)
    return part


def select(
    inputs: Inputs,
    selection: ColumnChoice,
    extras: Iterable[Extra],
    lacks: Mask[INPUTS] | None = None,
) -> Ints[INPUTS]:
    """Return a network's inputs in the order of its first weights: numbers, means, flags.

    The result has every ramp, although a split may need fewer. It is as if the data had none of
    the flags that the network `lacks`.
    """
    chosen = inputs.select(selection)
    plain = chosen = chosen if lacks is None else chosen[~lacks[chosen]]
    for extra in extras:
        numbers = places(inputs)[extra]
        row_of = np.full(inputs.width, -1)
        columns = columns_of(inputs, extra.kind, plain)
        row_of[columns] = np.searchsorted(inputs.source[numbers[:, 0]], columns)
        row, flags = row_of[inputs.source[chosen]], is_flag(inputs.level[chosen])
        is_replaced = (row >= 0) & (flags == (extra.kind == MEAN))
        rows = list(dict.fromkeys(row[is_replaced].tolist()))
        kept, flags = chosen[~is_replaced], flags[~is_replaced]
        chosen = np.concatenate([kept[~flags], numbers[rows].reshape(-1), kept[flags]])
    return chosen


def input_names(inputs: Inputs, chosen: Ints[INPUTS] | slice = slice(None)) -> list[Hashable]:
    names, has_one_mean = [], Extra(MEAN, 1) in inputs.extras
    described = inputs.source[chosen], inputs.level[chosen], parts(inputs)[chosen] + 1
    for j, level, part in zip(*described, strict=True):
        name, levels = f"x{j}" if inputs.names is None else inputs.names[j], inputs.levels[j]
        if level == IS_MISSING:
            name = f"{name} is missing"
        elif level == ROBUST:
            name = f"{name} (robust)"
        elif level == RAMP:
            name = f"{name} (bin {part})"
        elif level == MEAN:
            name = f"{name} (target mean)" if has_one_mean else f"{name} (target mean {part})"
        elif levels is not None:
            name = f"{name}={levels[level]}"
        names.append(name)
    return names


class InputCounts(NamedTuple):
    """The number of inputs of each kind that a network has, in the order in which they come."""

    values: int  # standard or robust
    ramps: int
    means: int
    flags: int
    flag_columns: int  # the number of columns that the flags are made from

    @classmethod
    def of(cls, inputs: Inputs, chosen: Ints[INPUTS]) -> "InputCounts":
        level = inputs.level[chosen]
        columns = inputs.source[chosen[is_flag(level)]]
        ramps, means = (int(np.count_nonzero(level == kind)) for kind in (RAMP, MEAN))
        values = len(level) - ramps - means - len(columns)
        return cls(values, ramps, means, len(columns), len(set(columns.tolist())))


class Flags(NamedTuple):
    """A table that finds the flag which a cell turns on, without trying every flag.

    Each column has a slot for a missing value, one for each level, and one for any other value.
    """

    source: Ints[COLUMNS]  # the columns that have flags
    start: Ints[COLUMNS]  # the offset of each column's slots in `inputs`
    last: Ints[COLUMNS]  # each column's last slot, counted from `start`
    inputs: Ints[N]  # each slot's index among the inputs given to `of`, or OFF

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
        """Return the flag that each cell turns on. `cells` holds the columns `source` of X."""
        slots = np.where(np.isnan(cells), 0, np.clip(cells + 1, 1, self.last))
        return self.inputs[self.start + slots.astype(np.intp)]


def flag_shares(
    source: Ints[INPUTS], level: Ints[INPUTS], x: Floats[ROWS, COLUMNS], splits: Splits
) -> Floats[SPLITS, INPUTS]:
    """Return the share of each split's training rows that turn each flag on, or NaN if no rows."""
    flags, counts = Flags.of(source, level), np.zeros((len(splits), len(source) + 1))
    for some, rows in splits.blocks(TRAIN, x.shape[1]):
        on = flags.turned_on(x[rows][..., flags.source]).reshape(len(some), -1) - OFF
        cells = on + counts.shape[1] * np.arange(len(some))[:, None]
        found = np.bincount(cells.reshape(-1), minlength=len(some) * counts.shape[1])
        counts[some] += found.reshape(len(some), -1)
    totals = splits.count[:, TRAIN, None]
    return counts[:, -OFF:] / np.where(totals > 0, totals, np.nan)


def flags_lacking(
    inputs: Inputs, x: Floats[ROWS, COLUMNS], counted: Mask[ROWS] | None, key: Ints[ROWS], keys: int
) -> Mask[KEYS, INPUTS]:
    """Return the flags that none of a key's `counted` rows turns on, if it has any such rows."""
    flags = Flags.of(inputs.source, inputs.level)
    is_on = np.zeros((keys, len(inputs.source) + 1), bool)  # The last column is for OFF.
    for rows in matrices.chunks(*x.shape):
        some = slice(None) if counted is None else counted[rows]
        is_on[key[rows][some, None], flags.turned_on(x[rows][some][:, flags.source])] = True
    return is_flag(inputs.level) & ~is_on[:, :-1] & is_on.any(axis=1, keepdims=True)
