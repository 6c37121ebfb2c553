"""The inputs that the encodings add to the plain ones, and which of them a network reads.

Each is a column, shifted and scaled as a plain value is, and then *finished* by its kind: squashed,
cut to a ramp, or looked up among the target means.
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
    Extra,
    Inputs,
    Selection,
    is_flag,
)
from vmapnets._data.splits import TRAIN, Splits
from vmapnets._util.arrays import COLUMNS, INPUTS, ROWS, SPLITS, Floats, Ints, N
from vmapnets._util.checks import require_memory

MOST_ONE_HOT = 10  # levels of a column that stays one-hot under target means
_BYTES_PER_INPUT = 32


def columns_of(inputs: Inputs, kind: int) -> Ints[COLUMNS]:
    """Those that this kind of input is made from."""
    source, level = inputs.source[: inputs.plain], inputs.level[: inputs.plain]
    if kind == MEAN:
        return np.flatnonzero(np.bincount(source[level >= 0]) > MOST_ONE_HOT)
    return source[level == VALUE]


def extended(inputs: Inputs, extras: Iterable[Extra]) -> Inputs:
    """The plain inputs, with these extras."""
    if not (distinct := tuple(dict.fromkeys(extras))) and not inputs.extras:
        return inputs
    columns = [columns_of(inputs, extra.kind) for extra in distinct]
    sizes = [len(own) * extra.size for own, extra in zip(columns, distinct, strict=True)]
    require_memory(
        f"A list of {sum(sizes):,} inputs", _BYTES_PER_INPUT * sum(sizes), "Use fewer bins."
    )
    sources = (own.repeat(extra.size) for own, extra in zip(columns, distinct, strict=True))
    kinds = np.repeat(np.array([extra.kind for extra in distinct], np.int32), sizes)
    source = np.concatenate([inputs.source[: inputs.plain], *sources], dtype=np.int32)
    level = np.concatenate([inputs.level[: inputs.plain], kinds])
    return replace(inputs, source=source, level=level, extras=distinct)


def places(inputs: Inputs) -> dict[Extra, Ints[COLUMNS, N]]:
    """The numbers of each Extra's inputs."""
    found: dict[Extra, Ints[COLUMNS, N]] = {}
    start = inputs.plain
    for extra in inputs.extras:
        end = start + len(columns_of(inputs, extra.kind)) * extra.size
        found[extra], start = np.arange(start, end, dtype=np.int32).reshape(-1, extra.size), end
    return found


def parts(inputs: Inputs) -> Ints[INPUTS]:
    """Which of its column's ramps or means each input is, from 0."""
    part = np.zeros(len(inputs.source), np.int32)
    for extra, numbers in places(inputs).items():
        part[numbers] = np.arange(extra.size)
    return part


def select(inputs: Inputs, selection: Selection, extras: Iterable[Extra]) -> Ints[INPUTS]:
    """The inputs of a network, in the order of its first weights: numbers, means, flags.

    It has every ramp, of which a split may need fewer.
    """
    chosen = inputs.select(selection)
    for extra in extras:
        numbers = places(inputs)[extra]
        row_of = np.full(inputs.width, -1)
        row_of[inputs.source[numbers[:, 0]]] = np.arange(len(numbers))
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
    """How many inputs of each kind a network has. They come in this order."""

    values: int  # standard or robust
    ramps: int
    means: int
    flags: int
    flag_columns: int  # that those are made from

    @classmethod
    def of(cls, inputs: Inputs, chosen: Ints[INPUTS]) -> "InputCounts":
        level = inputs.level[chosen]
        columns = inputs.source[chosen[is_flag(level)]]
        ramps, means = (int(np.count_nonzero(level == kind)) for kind in (RAMP, MEAN))
        values = len(level) - ramps - means - len(columns)
        return cls(values, ramps, means, len(columns), len(set(columns.tolist())))


# MERGED: Which one-hot or is-missing input a cell turns on, found without trying them all.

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
