"""The shifts and scales of robust inputs and of ramps, from each split's training rows."""

from collections.abc import Iterator

import numpy as np

from vmapnets._data.encode import encodings
from vmapnets._data.read.inputs import MEAN, ROBUST, Inputs
from vmapnets._data.split.splits import TRAIN, Splits, spaced
from vmapnets._rules import hashing
from vmapnets._util.arrays import COLUMNS, INPUTS, ROWS, SPLITS, Floats, Ints, N

MOST_ROWS = 2**15  # of more training rows, a sample is sorted
_SORTED_VALUES = 2**21  # at a time
# Values that are nearer than this share of their size, or than the second number, count as tied.
# The stacked engine reads 47 bits of a float64, and 1 / scale must be finite.
_TIED, _LEAST_GAP = 2.0**-44, 1e-300


def fit_quantiles(
    inputs: Inputs,
    x: Floats[ROWS, COLUMNS],
    splits: Splits,
    scaling: tuple[Floats[SPLITS, INPUTS], ...],
    most_bins: int | None = None,
) -> None:
    """Overwrite the shift, the scale and the fill in `scaling`, which are those of plain values.

    They stay where a column is constant, or looks so in the sample.
    """
    numeric = {e: numbers for e, numbers in encodings.places(inputs).items() if e.kind != MEAN}
    columns, (shift, scale, fill) = encodings.columns_of(inputs, ROBUST), scaling
    for split, some, ordered in _sorted_samples(x, columns, splits) if numeric else ():
        low, median, high = _quantiles(ordered, np.array([0.25, 0.5, 0.75])).T
        for extra, numbers in numeric.items():
            if extra.kind == ROBUST:
                starts, widths = np.c_[median], np.c_[_robust_scale(ordered, low, median, high)]
            else:
                starts, widths = _bins(ordered, most_bins or extra.size)
            own = numbers[some, : widths.shape[1]]
            is_found = np.isfinite(widths) & np.isfinite(scale[split, own[:, :1]])
            at = split, own[is_found]
            shift[at], scale[at] = starts[is_found], widths[is_found]
            fill[at] = median[is_found.nonzero()[0]]


def _sorted_samples(
    x: Floats[ROWS, COLUMNS], columns: Ints[COLUMNS], splits: Splits
) -> Iterator[tuple[int, slice, Floats[COLUMNS, ROWS]]]:
    """For each split, some of the columns at a time. Gaps come last."""
    for split in np.flatnonzero(splits.count[:, TRAIN]).tolist():
        rows = _sample(splits.of(split, TRAIN))
        step = _SORTED_VALUES // len(rows)
        for start in range(0, len(columns), step):
            some = slice(start, start + step)
            ordered = np.ascontiguousarray(x[rows[:, None], columns[some]].T, np.float64)
            ordered.sort()
            yield split, some, ordered


def _sample(rows: Ints[ROWS]) -> Ints[ROWS]:
    """One from each stretch of the list. Even steps could fall in with a period of the data."""
    if len(rows) <= MOST_ROWS:
        return rows
    starts = spaced(len(rows), MOST_ROWS)
    lengths = np.diff(starts, append=len(rows))
    return rows[starts + hashing.mix(starts.astype(np.uint32)) % lengths]


def _quantiles(ordered: Floats[COLUMNS, ROWS], levels: Floats[N]) -> Floats[COLUMNS, N]:
    """As `np.nanquantile`, which would loop over the columns in Python."""
    last = np.maximum((~np.isnan(ordered)).sum(axis=1, keepdims=True) - 1, 0)
    place, column = last * levels, np.arange(len(ordered))[:, None]
    below = place.astype(np.intp)
    low, high = ordered[column, below], ordered[column, np.minimum(below + 1, last)]
    return low + (high - low) * (place - below)


def _distance(a: Floats, b: Floats) -> Floats:
    """NaN where they are tied."""
    distance = np.abs(a - b)
    return np.where(distance > np.maximum(_TIED * np.abs(b), _LEAST_GAP), distance, np.nan)


def _robust_scale(
    ordered: Floats[COLUMNS, ROWS],
    low: Floats[COLUMNS],
    median: Floats[COLUMNS],
    high: Floats[COLUMNS],
) -> Floats[COLUMNS]:
    """Where the quartiles are tied, how far the other values typically lie from them."""
    scale = _distance(high, low)
    if (is_tied := np.isnan(scale)).any():
        distances = np.sort(_distance(ordered[is_tied], median[is_tied, None]))
        scale[is_tied] = _quantiles(distances, np.array([0.5]))[:, 0]
    return scale


def _bins(ordered: Floats[COLUMNS, ROWS], bins: int) -> tuple[Floats[COLUMNS, N], ...]:
    """The starts and the widths. Bins between tied edges have a width of NaN, and come last."""
    edges = _quantiles(ordered, np.arange(bins + 1) / bins)
    widths = _distance(edges[:, 1:], edges[:, :-1])
    order = np.arange(len(edges))[:, None], np.argsort(np.isnan(widths), kind="stable")
    return edges[order], widths[order]
