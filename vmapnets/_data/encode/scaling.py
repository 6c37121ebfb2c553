"""Fits the means and scales of inputs and targets on the training rows of each split."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vmapnets._data.encode import encodings, statistics, target_means
from vmapnets._data.encode.statistics import Moments, moments
from vmapnets._data.encode.target_means import MISSING_LEVEL, Means
from vmapnets._data.read.inputs import (
    MEAN,
    RAMP,
    ROBUST,
    VALUE,
    Inputs,
    is_common,
    is_flag,
    warn_of_new_levels,
)
from vmapnets._data.splits import TRAIN, Splits
from vmapnets._util import checks
from vmapnets._util.arrays import COLUMNS, INPUTS, ROWS, SPLITS, TARGETS, Floats, Ints, Mask

FAR = 1000  # standard deviations, which none of under a million training rows can reach
BYTES_PER_COLUMN = 100  # while a split is fitted: five sums, four results and their temporaries
# A target mean's input has this x_mean, x_scale, x_fill and x_spread, which keep a level's number.
OF_MEANS = 0.0, 1.0, MISSING_LEVEL, np.inf
# A flag has this x_fill, in place of its share of the rows, in a split whose networks lack it.
NO_INPUT = -1.0
_PER_COLUMN = ("x_mean", "x_scale", "x_fill", "y_mean", "y_scale", "y_spread", "x_spread")

_LEAST_SHARE = 1e-9  # the least scale over the standard deviation, so that squares fit in float32


@dataclass(frozen=True)
class Scaling:
    """How a network's inputs are scaled from X, and how its outputs are scaled back to y.

    A network reads `(x - x_mean) / x_scale`, and an output `o` predicts `o * y_scale + y_mean`
    (under `loss="poisson"`, `exp(o) * y_mean`). The `x_` arrays have a value for each of
    `net.input_names`. The `y_` arrays have one for each target, and are empty for classes.
    Inside a study, every array has an extra leading axis of splits.

    Attributes:
        x_mean: The training mean. It is the median for a robust input, the lower edge for a bin,
            and 0 for an input that is not scaled, such as a one-hot input.
        x_scale: The standard deviation, the interquartile range of a robust input, or the width
            of a bin; those two are bounded after scaling. It is 1 for an input that is not
            scaled, and infinite for one that is read as zero because it was constant in training.
        x_fill: What replaces a missing value: the mean, or the median for robust inputs and bins.
        y_mean: The training mean of the target, or 0 with `standardize=False`.
        y_scale: The standard deviation of the target, or 1 with `standardize=False`. It is 0 if
            the target had no value or was constant, so that the constant is predicted. Under "mae",
            "huber" and `vn.Quantiles`, it and `y_mean` leave out outliers that would inflate it.
        y_spread: The target's standard deviation even with `standardize=False`, or 1 if constant.
        x_spread: The standard deviation that decides whether a value is far enough from the
            training rows for a warning. It is infinite for an input that never warns.
        level_means: The inputs of `categories="target"`, with the shape (targets, entries, 6).
            Each encoded column has an entry for a missing value, for each level and for an unknown
            level. Training rows read the first five means, by inner fold, and other rows the last.
        level_units: The centre and the scale in which each target's means are measured.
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
    """A scaling for continued training, with what has changed in it."""

    scaling: Scaling
    inputs: Mask[SPLITS, INPUTS]  # the inputs that were constant, and vary in the new rows
    targets: Mask[SPLITS, TARGETS]  # the targets that were constant, and vary in the new rows
    new_means: Floats[SPLITS, TARGETS]  # the means of those targets in the new rows


def target_unit(y_scale: Floats) -> Floats:
    """Return the number that engines divide a centred target by."""
    return np.where(y_scale > 0, y_scale, 1.0)


def lacked_flags(inputs: Inputs, scaling: Scaling) -> Mask[SPLITS, INPUTS]:
    return is_flag(inputs.level) & (scaling.x_fill == NO_INPUT)


def take_scaling(
    scaling: Scaling,
    splits: int | Ints[SPLITS],
    inputs: Ints[INPUTS] | slice = slice(None),
    targets: slice = slice(None),
) -> Scaling:
    arrays = {
        name: getattr(scaling, name)[splits][..., inputs if name[0] == "x" else targets]
        for name in _PER_COLUMN
    }
    means = scaling.level_means[splits][..., targets, :, :]
    units = scaling.level_units[splits][..., targets, :]
    return Scaling(**arrays, level_means=means, level_units=units)


def warn_of_far_values(inputs: Inputs, far: Ints[INPUTS]) -> None:
    """Warn of the columns behind the inputs whose numbers are in `far`, if there are any."""
    if len(far):
        names = map(inputs.column_name, np.unique(inputs.source[far]))
        checks.warn(
            f"X has values over {FAR:,} standard deviations from the training rows, where a "
            f"network knows nothing, in these columns: {checks.some(names, 20)}. Check their "
            "units, and whether such a value stands for a missing one."
        )


def fit_scaling(
    inputs: Inputs,
    x: Floats[ROWS, COLUMNS],
    y: Floats[ROWS, TARGETS] | None,
    splits: Splits,
    standardize: bool,
    precisions: Floats[INPUTS],
    means: Means,
    is_robust: Mask[SPLITS],
) -> Scaling:
    """Fit a new scaling. `y` holds regression targets, or is None for classes."""
    found = _input_moments(inputs, x, splits, precisions)
    x_mean, x_scale, x_fill, x_spread = _input_scaling(inputs, found, standardize)
    statistics.fit_quantiles(inputs, x, splits, (x_mean, x_scale, x_fill))
    unscaled: Floats[SPLITS, TARGETS] = np.zeros((len(splits), 0))
    y_mean = y_scale = y_spread = unscaled
    if y is not None:
        mean, y_scale, std = target_statistics(y, splits, is_robust & standardize)
        y_mean, y_spread = _or_zero(mean), np.where(std > 0, std, 1.0)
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
    is_robust: Mask[SPLITS],
) -> Rescaled:
    """Keep the `old` scaling, except for what was constant and differs in these rows.

    A network has one ramp for a constant column, so such a column becomes a single bin.
    """
    found = _input_moments(inputs, x, splits, precisions)
    distance = np.abs(found.mean - old.x_fill)
    is_far = (distance > FAR * old.x_spread) | (found.reach > 2 * FAR * old.x_spread)
    warn_of_far_values(inputs, np.flatnonzero(is_far.any(axis=0)))
    # A constant that differs from the old one counts as varying: rows may come one at a time.
    has_moved = (found.std == 0) & _differs(found.mean, old.x_fill)
    mean = np.where(has_moved, (found.mean + old.x_fill) / 2, found.mean)
    std = np.where(has_moved, distance / 2, found.std)
    lacks, rows = lacked_flags(inputs, old), splits.count[:, TRAIN, None]
    is_new = lacks & (inputs.level >= 0) & is_common(np.round(found.mean * rows), rows)
    warn_of_new_levels(map(inputs.column_name, np.unique(inputs.source[is_new.any(axis=0)])))
    target_means.forget(means, inputs, lacks)
    x_varies = np.isinf(old.x_scale) & (std > 0) & (encodings.parts(inputs) == 0) & ~lacks
    fresh = _input_scaling(inputs, found._replace(mean=mean, std=std), standardize)
    if x_varies.any():
        statistics.fit_quantiles(inputs, x, splits, fresh[:3], most_bins=1)
    kept = old.x_mean, old.x_scale, old.x_fill, old.x_spread
    x_mean, x_scale, x_fill, x_spread = np.where(x_varies, fresh, kept)
    y_scale, y_spread, y_varies = old.y_scale, old.y_spread, old.y_scale == 0
    mean = old.y_mean
    if y_varies.any():
        mean, std, _ = target_statistics(y, splits, is_robust)
        y_varies &= (std > 0) | _differs(mean, old.y_mean)
        # The old mean is kept, so that the predictions do not change.
        new_scale = np.hypot(std, mean - old.y_mean)
        y_scale, y_spread = np.where(y_varies, new_scale, [y_scale, y_spread])
    scaling = Scaling(x_mean, x_scale, x_fill, old.y_mean, y_scale, y_spread, x_spread, *means)
    return Rescaled(scaling, x_varies, y_varies, mean)


def target_statistics(
    y: Floats[ROWS, TARGETS], splits: Splits, is_robust: Mask[SPLITS]
) -> tuple[Floats[SPLITS, TARGETS], ...]:
    """Return each target's mean, scale and standard deviation on each split's training rows.

    The mean and the scale of a robust split leave out outliers. Beside one extreme row, all the
    others would be scaled to less than a step of the optimizer, and a network would learn nothing.
    """
    mean, std, _ = moments(splits, y, np.arange(y.shape[1]), np.zeros(y.shape[1]))
    scale = std.copy()
    for split, target in np.argwhere((std > 0) & is_robust[:, None]):
        values = y[splits.of(split, TRAIN), target]
        if (middle := statistics.without_outliers(values, std[split, target])) is not None:
            mean[split, target] = middle.mean()
            scale[split, target] = max(statistics.std_of(middle), _LEAST_SHARE * std[split, target])
    return mean, scale, std


def _or_zero(values: Floats[SPLITS, COLUMNS]) -> Floats[SPLITS, COLUMNS]:
    return np.where(np.isnan(values), 0.0, values)


def _differs(new: Floats[SPLITS, COLUMNS], old: Floats[SPLITS, COLUMNS]) -> Mask[SPLITS, COLUMNS]:
    """Return where values differ by more than float32's rounding. NaN is no difference."""
    return np.abs(new - old) > 4 * np.finfo(np.float32).eps * np.abs(old)


def _input_moments(
    inputs: Inputs, x: Floats[ROWS, COLUMNS], splits: Splits, precisions: Floats[INPUTS]
) -> Moments:
    """Return the moments of each input. Robust inputs and ramps get those of their column."""
    values = np.flatnonzero(inputs.level == VALUE)
    columns = inputs.source[values]

    of_values = moments(splits, x, columns, precisions[values])
    if len(values) == len(inputs.level):
        return of_values
    mean, std, reach = found = np.zeros((3, len(splits), len(inputs.level)))
    if is_flag(inputs.level).any():
        mean[:] = encodings.flag_shares(inputs.source, inputs.level, x, splits)
        std[:] = _or_zero(np.sqrt(mean * (1 - mean)))
    numbers = np.flatnonzero(np.isin(inputs.level, (VALUE, ROBUST, RAMP)))
    value_of = np.zeros(inputs.width, np.intp)
    value_of[columns] = np.arange(len(values))
    found[:, :, numbers] = np.array(of_values)[:, :, value_of[inputs.source[numbers]]]
    return Moments(mean, std, reach)


def _input_scaling(
    inputs: Inputs, found: Moments, standardize: bool
) -> tuple[Floats[SPLITS, INPUTS], ...]:
    """Return x_mean, x_scale, x_fill and x_spread. Ramps after a column's first are turned off."""
    level, fill = inputs.level, _or_zero(found.mean)
    is_number = ~is_flag(level)
    # One-hot and is-missing inputs stay 0 or 1: scaling would blow up the rare ones.
    is_scaled = is_number & (standardize | (level != VALUE))
    is_unread = np.isnan(found.mean) | ((found.std == 0) & (is_scaled | ~is_number))
    scale = np.where(is_unread, np.inf, np.where(is_scaled, found.std, 1.0))
    # An unscaled constant has no standard deviation, so its size stands in for one.
    spread = np.where(found.std > 0, found.std, np.maximum(np.abs(fill), 1))
    spread[is_unread | ~is_number] = np.inf
    mean = np.where(is_scaled, fill, 0.0)
    if inputs.extras:
        scale[:, encodings.parts(inputs) > 0] = np.inf
        for array, value in zip((mean, scale, fill, spread), OF_MEANS, strict=True):
            array[:, level == MEAN] = value
    return mean, scale, fill, spread
