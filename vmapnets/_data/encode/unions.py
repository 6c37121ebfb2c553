"""Unites the inputs of several calls in one list, and carries a scaling over to such a list."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vmapnets._data.encode import encodings, target_means
from vmapnets._data.encode.scaling import OF_MEANS, Scaling
from vmapnets._data.read import labels
from vmapnets._data.read.inputs import IS_MISSING, MEAN, VALUE, Extra, Inputs
from vmapnets._data.read.targets import Targets
from vmapnets._util import checks
from vmapnets._util.arrays import COLUMNS, INPUTS, LEVELS, Ints, Values

ABSENT = -1
X_NAMES = ("x_mean", "x_scale", "x_fill", "x_spread")
_UNREAD = 0.0, np.inf, 0.0, np.inf  # the values of those arrays for an input that is always zero


def columns_read(inputs: Inputs) -> Ints[COLUMNS]:
    return np.unique(inputs.source)


def narrowed(inputs: Inputs, chosen: Ints[INPUTS], extras: Sequence[Extra]) -> Inputs:
    """Return the inputs of only those columns that the `chosen` inputs read, with these extras."""
    columns = set(inputs.source[chosen].tolist())
    kept = np.flatnonzero(np.isin(inputs.source[: inputs.plain], list(columns)))
    levels = [found if j in columns else None for j, found in enumerate(inputs.levels)]
    blank = tuple(j for j in inputs.blank if j in columns)
    plain = Inputs(inputs.names, levels, inputs.source[kept], inputs.level[kept], blank)
    return encodings.extended(plain, extras)


def united(parts: Sequence[Inputs]) -> Inputs:
    """Return every input that any of the parts has, with the columns in the first part's order."""
    first = parts[0]
    columns = [_column_places(part, first) for part in parts]
    seen: dict[int, list[Values[LEVELS] | None]] = {}  # each part's levels, where it had values
    for part, places in zip(parts, columns, strict=True):
        for j in np.setdiff1d(columns_read(part), part.blank).astype(int):
            seen.setdefault(int(places[j]), []).append(part.levels[j])
    levels = [_united_levels(first, j, seen.get(j, [None])) for j in range(first.width)]
    pairs = np.hstack([_plain_among(*each, levels) for each in zip(parts, columns, strict=True)])
    source, level = np.unique(pairs[:, pairs[1] >= IS_MISSING], axis=1).astype(np.int32)
    # Order them as `Inputs.fit` does: the values, then each column's levels and is-missing input.
    order = np.lexsort((level, level == IS_MISSING, source, level != VALUE))
    blank = tuple(j for j in np.unique(source).tolist() if j not in seen)
    plain = Inputs(first.names, levels, source[order], level[order], blank)
    return encodings.extended(plain, (extra for part in parts for extra in part.extras))


def places(old: Inputs, new: Inputs) -> Ints[INPUTS]:
    """Return the number that each input of `old` has in `new`, or ABSENT."""
    columns, found = _column_places(old, new), np.full(len(old.source), ABSENT)
    pairs = zip(new.source[: new.plain].tolist(), new.level.tolist(), strict=False)
    number = {pair: i for i, pair in enumerate(pairs)}
    wanted = zip(*_plain_among(old, columns, new.levels).tolist(), strict=True)
    found[: old.plain] = [number.get(pair, ABSENT) for pair in wanted]
    in_new = encodings.places(new)
    for extra, numbers in encodings.places(old).items():
        if extra in in_new:
            row_of = np.full(new.width, ABSENT)
            row_of[encodings.columns_of(new, extra.kind)] = np.arange(len(in_new[extra]))
            rows = row_of[columns[encodings.columns_of(old, extra.kind)]]
            found[numbers[rows != ABSENT]] = in_new[extra][rows[rows != ABSENT]]
    return found


def rescaled(scaling: Scaling, old: Inputs, new: Inputs, targets: Targets) -> Scaling:
    """Return the scaling rearranged for the `new` inputs. Those that `old` lacks are read as 0."""
    found, splits, arrays = places(old, new), len(scaling.x_mean), {}
    checks.require_memory(
        f"The scaling of {len(new.source):,} inputs in {splits:,} keys and folds",
        8.0 * len(X_NAMES) * splits * len(new.source),
        "Leave out a column of many levels.",
    )
    for name, unread, of_means in zip(X_NAMES, _UNREAD, OF_MEANS, strict=True):
        array = np.tile(np.where(new.level == MEAN, of_means, unread), (splits, 1))
        array[:, found[found != ABSENT]] = getattr(scaling, name)[:, found != ABSENT]
        arrays[name] = array
    target_means.require_room(new, targets, splits)
    means = np.zeros(target_means.shape_of(new, targets, splits), np.float32)
    units = np.zeros((*means.shape[:2], 2))
    if means.size and scaling.level_means.size:
        units[:], columns = scaling.level_units, _column_places(old, new)
        old_entries = {columns[j]: (j, entries) for j, entries in target_means.entries(old).items()}
        for column, entries in target_means.entries(new).items():
            if column in old_entries:
                j, before = old_entries[column]
                level = _level_places(new.levels[column], old.levels[j])
                # Entry 0 is for missing values. Levels that `old` lacks read the unknown entry.
                entry = np.r_[0, np.where(level < 0, -1, level + 1), -1]
                means[:, :, entries] = scaling.level_means[:, :, before[entry]]
    return replace(scaling, **arrays, level_means=means, level_units=units)


def _column_places(inputs: Inputs, other: Inputs) -> Ints[COLUMNS]:
    """Return the position that each column of `inputs` has in `other`."""
    names, other_names = inputs.names, other.names
    if (names is None) != (other_names is None):
        raise ValueError("one was trained on a frame, and another on an array")
    if names is None or other_names is None or names == other_names:
        if inputs.width != other.width:
            raise ValueError(f"one has {other.width} columns, and another {inputs.width}")
        return np.arange(inputs.width)
    if unshared := set(names) ^ set(other_names):
        raise ValueError(f"only some have the columns {checks.some(sorted(unshared, key=str))}")
    place = {name: j for j, name in enumerate(other_names)}
    return np.array([place[name] for name in names])


def _united_levels(
    inputs: Inputs, j: int, found: list[Values[LEVELS] | None]
) -> Values[LEVELS] | None:
    if not (lists := [levels for levels in found if levels is not None]):
        return None
    name = f"the column {inputs.column_name(j)!r}"
    if len(lists) < len(found):
        raise ValueError(f"{name} holds numbers in one, and categories in another")
    return labels.united(name, lists)


def _level_places(levels: Values[LEVELS] | None, other: Values[LEVELS] | None) -> Ints[LEVELS]:
    assert levels is not None and other is not None
    return labels.positions(other, levels)


def _plain_among(
    inputs: Inputs, columns: Ints[COLUMNS], levels: list[Values[LEVELS] | None]
) -> Ints:
    """Return each plain input's source and level, renumbered for other `columns` and `levels`.

    An input that does not exist there gets a level below IS_MISSING.
    """
    source, level = inputs.source[: inputs.plain], inputs.level[: inputs.plain].copy()
    for j in np.unique(source[level != IS_MISSING]):
        old, new = inputs.levels[j], levels[columns[j]]
        if old is None and new is None:
            continue
        at = (source == j) & (level != IS_MISSING)
        has_place = old is not None and new is not None
        level[at] = _level_places(old, new)[level[at]] if has_place else IS_MISSING - 1
    return np.array([columns[source], level])
