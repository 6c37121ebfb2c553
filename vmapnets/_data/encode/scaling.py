"""Means and scales, each from the training rows of one split."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from vmapnets._data.encode import encodings, statistics
from vmapnets._data.encode.encodings import flag_shares
from vmapnets._data.encode.statistics import Moments, moments
from vmapnets._data.encode.target_means import MISSING_LEVEL, Means
from vmapnets._data.read.inputs import MEAN, RAMP, ROBUST, VALUE, Inputs, is_flag
from vmapnets._data.splits import TRAIN, Splits, spaced
from vmapnets._util import checks
from vmapnets._util.arrays import COLUMNS, INPUTS, ROWS, SPLITS, TARGETS, Floats, Ints, Mask

FAR = 1000  # standard deviations. Of under a million training rows, none can lie so far out
BYTES_PER_COLUMN = 100  # of one split while it is fitted: five sums, four results, and their steps
# The mean, scale, fill and spread of a target mean's input: they leave a level's number as it is.
OF_MEANS = 0.0, 1.0, MISSING_LEVEL, np.inf


@dataclass(frozen=True)
class Scaling:
    """A network reads `(x - x_mean) / x_scale`, and its output `o` means `o * y_scale + y_mean`.

    Attributes:
        x_mean: For each input. For a robust one it is the median, and for a bin its start.
        x_scale: Infinite for an input that was constant in training, which so becomes zero. The
            scaled value of a robust input or of a bin is then bounded.
        x_fill: What stands in for a missing value: the training mean, or for those two the median.
        y_mean: For each target.
        y_scale: Zero for a target that was constant in training, which so is predicted as it was,
            and for one that had no value.
        y_spread: The standard deviation of each target, even where nothing is standardised; 1 for
            a constant one.
        x_spread: The standard deviation by which a value counts as far from the training rows;
            infinite for an input where none does.
        level_means: The inputs of `categories="target"`, as (targets, entries, 6). Each such column
            has an entry for a gap, for each level and for a new level. Prediction reads the last of
            the six, and training rows the others.
        level_units: For each target, the centre and the scale that those means are measured in.

    In a study every array has a leading axis of splits.
    """

    x_mean: Floats
    x_scale: Floats
    x_fill: Floats
    y_mean: Floats
    y_scale: Floats
    y_spread: Floats
    x_spread: Floats
    level_means: Floats
    level_units: Floats


class Rescaled(NamedTuple):
    """A scaling for further training. The masks are of what was constant and no longer is."""

    scaling: Scaling
    inputs: Mask[SPLITS, INPUTS]
    targets: Mask[SPLITS, TARGETS]
    new_means: Floats[SPLITS, TARGETS]  # of those targets, in the new rows


def target_unit(y_scale: Floats) -> Floats:
    """What engines divide a centred target by."""
    return np.where(y_scale > 0, y_scale, 1.0)


def take_scaling(
    scaling: Scaling,
    splits: int | Ints[SPLITS],
    inputs: Ints[INPUTS] | slice = slice(None),
    targets: slice = slice(None),
) -> Scaling:
    arrays = {
        name: getattr(scaling, name)[splits][..., inputs if name[0] == "x" else targets]
        for name in NAMES
    }
    return Scaling(
        **arrays,
        level_means=scaling.level_means[splits][..., targets, :, :],
        level_units=scaling.level_units[splits][..., targets, :],
    )


NAMES = ("x_mean", "x_scale", "x_fill", "y_mean", "y_scale", "y_spread", "x_spread")


def warn_of_far_values(inputs: Inputs, far: Ints[INPUTS]) -> None:
    """`far` has the numbers of inputs."""
    if len(far):
        names = map(inputs.column_name, np.unique(inputs.source[far]))
        checks.warn(
            f"X has values over {FAR:,} standard deviations from the training rows, where a "
            f"network knows nothing, in these columns: {checks.some(names, 20)}. Check their "
            "units, and whether such a value stands for a gap."
        )


def fit_scaling(
    inputs: Inputs,
    x: Floats[ROWS, COLUMNS],
    y: Floats[ROWS, TARGETS] | None,
    splits: Splits,
    standardize: bool,
    precisions: Floats[INPUTS],
    means: Means,
) -> Scaling:
    """`y` is the matrix of regression targets, or None for labels, which are not scaled."""
    x_mean, x_scale, x_fill, x_spread = _of_inputs(
        inputs, _input_moments(inputs, x, splits, precisions), standardize
    )
    statistics.fit_quantiles(inputs, x, splits, (x_mean, x_scale, x_fill))
    unscaled: Floats[SPLITS, TARGETS] = np.zeros((len(splits), 0))
    y_mean = y_scale = y_spread = unscaled
    if y is not None:
        mean, std, _ = _target_moments(y, splits)
        y_spread = np.where(std > 0, std, 1.0)
        y_mean, y_scale = _or_zero(mean), std
        if not standardize:
            y_mean, y_scale = np.zeros_like(std), np.ones_like(std)
    return Scaling(x_mean, x_scale, x_fill, y_mean, y_scale, y_spread, x_spread, *means)


def rescale(
    old: Scaling,
    inputs: Inputs,
    x: Floats[ROWS, COLUMNS],
    y: Floats[ROWS, TARGETS],
    splits: Splits,
    standardize: bool,
    precisions: Floats[INPUTS],
    means: Means,
) -> Rescaled:
    """Only what was constant, and differs in these rows, gets a new scale.

    A network has one ramp for a constant column, which then becomes a single bin.
    """
    found = _input_moments(inputs, x, splits, precisions)
    distance = np.abs(found.mean - old.x_fill)
    is_far = (distance > FAR * old.x_spread) | (found.reach > 2 * FAR * old.x_spread)
    warn_of_far_values(inputs, np.flatnonzero(is_far.any(axis=0)))
    # A new constant varies against the old one, as it does for rows that come one at a time.
    has_moved = (found.std == 0) & _differs(found.mean, old.x_fill)
    mean = np.where(has_moved, (found.mean + old.x_fill) / 2, found.mean)
    std = np.where(has_moved, distance / 2, found.std)
    wakes = np.isinf(old.x_scale) & (std > 0) & (encodings.parts(inputs) == 0)
    fresh = _of_inputs(inputs, found._replace(mean=mean, std=std), standardize)
    if wakes.any():
        statistics.fit_quantiles(inputs, x, splits, fresh[:3], most_bins=1)
    kept = old.x_mean, old.x_scale, old.x_fill, old.x_spread
    x_mean, x_scale, x_fill, x_spread = np.where(wakes, fresh, kept)
    y_scale, y_spread, y_wakes = old.y_scale, old.y_spread, old.y_scale == 0
    mean = old.y_mean
    if y_wakes.any():
        mean, std, _ = _target_moments(y, splits)
        y_wakes &= (std > 0) | _differs(mean, old.y_mean)
        # The mean stays, so that the predictions do.
        y_scale, y_spread = np.where(y_wakes, np.hypot(std, mean - old.y_mean), [y_scale, y_spread])
    scaling = Scaling(x_mean, x_scale, x_fill, old.y_mean, y_scale, y_spread, x_spread, *means)
    return Rescaled(scaling, wakes, y_wakes, mean)


def _or_zero(values: Floats[SPLITS, COLUMNS]) -> Floats[SPLITS, COLUMNS]:
    return np.where(np.isnan(values), 0.0, values)


def _differs(new: Floats[SPLITS, COLUMNS], old: Floats[SPLITS, COLUMNS]) -> Mask[SPLITS, COLUMNS]:
    """By more than float32's rounding. No value at all is no difference."""
    return np.abs(new - old) > 4 * np.finfo(np.float32).eps * np.abs(old)


def _input_moments(
    inputs: Inputs, x: Floats[ROWS, COLUMNS], splits: Splits, precisions: Floats[INPUTS]
) -> Moments:
    """Robust inputs and ramps have those of their column."""
    values = np.flatnonzero(inputs.level == VALUE)
    columns = inputs.source[values]
    of_values = moments(
        splits,
        lambda rows: x[rows].take(columns, 1).astype(np.float64, copy=False),
        precisions[values],
    )
    if len(values) == len(inputs.level):
        return of_values
    mean, std, reach = found = np.zeros((3, len(splits), len(inputs.level)))
    if is_flag(inputs.level).any():
        mean[:] = flag_shares(inputs.source, inputs.level, x, splits)
        std[:] = _or_zero(np.sqrt(mean * (1 - mean)))
    numbers = np.flatnonzero(np.isin(inputs.level, (VALUE, ROBUST, RAMP)))
    value_of = np.zeros(inputs.width, np.intp)
    value_of[columns] = np.arange(len(values))
    found[:, :, numbers] = np.array(of_values)[:, :, value_of[inputs.source[numbers]]]
    return Moments(mean, std, reach)


def _target_moments(y: Floats[ROWS, TARGETS], splits: Splits) -> Moments:
    return moments(splits, lambda rows: y[rows].astype(np.float64), np.zeros(y.shape[1]))


def _of_inputs(
    inputs: Inputs, found: Moments, standardize: bool
) -> tuple[Floats[SPLITS, INPUTS], ...]:
    """The mean, scale, fill and spread. Of a column's ramps, only the first is in use so far."""
    level, fill = inputs.level, _or_zero(found.mean)
    is_number = ~is_flag(level)
    # One-hot and is-missing inputs stay 0 or 1: scaling would blow up the rare ones.
    is_scaled = is_number & (standardize | (level != VALUE))
    is_unread = np.isnan(found.mean) | ((found.std == 0) & (is_scaled | ~is_number))
    scale = np.where(is_unread, np.inf, np.where(is_scaled, found.std, 1.0))
    spread = np.where(
        found.std > 0, found.std, np.maximum(np.abs(fill), 1)
    )  # of an unscaled constant
    spread[is_unread | ~is_number] = np.inf
    mean = np.where(is_scaled, fill, 0.0)
    if inputs.extras:
        scale[:, encodings.parts(inputs) > 0] = np.inf
        for array, value in zip((mean, scale, fill, spread), OF_MEANS, strict=True):
            array[:, level == MEAN] = value
    return mean, scale, fill, spread


# MERGED: A scale for y that a few extreme rows do not set.
# MERGED: Beside one such row, all the others would be scaled to almost nothing, and finer than a step of the
# MERGED: optimizer. A loss that ignores outliers would then learn only noise.

_TAIL = 0.01  # of the rows, at each end
_INFLATED = 3  # times the spread of the rest. A standard lognormal's tails make it 1.4
_FEWEST_ROWS, _MOST_ROWS = 20, 10_000
_LEAST_SHARE = 1e-9  # of the whole spread, so that float32 holds the outliers' squares


def without_outliers(scaling: Scaling, y: Floats[ROWS, TARGETS], splits: Splits) -> Scaling:
    """Where its tails inflate a target's spread, it gets the mean and the spread of the rest."""
    y_mean, y_scale = scaling.y_mean.copy(), scaling.y_scale.copy()
    for split, target in np.argwhere(y_scale > 0):
        rows, whole = splits.of(split, TRAIN), y_scale[split, target]
        middle = _without_tails(y[rows[spaced(len(rows), _MOST_ROWS)], target]) / whole
        if len(middle) and middle[0] < middle[-1] and (share := middle.std()) < 1 / _INFLATED:
            y_mean[split, target] = middle.mean() * whole
            y_scale[split, target] = max(share, _LEAST_SHARE) * whole
    return replace(scaling, y_mean=y_mean, y_scale=y_scale)


def _without_tails(values: Floats[ROWS]) -> Floats[ROWS]:
    """Sorted, and empty if they are too few to have tails."""
    known = np.sort(values[~np.isnan(values)].astype(np.float64))
    tail = math.ceil(_TAIL * len(known))
    return known[tail:-tail] if len(known) >= _FEWEST_ROWS else known[:0]
