"""A scale for y that a few extreme rows do not set.

Beside one such row, all the others would be scaled to almost nothing, and finer than a step of the
optimizer. A loss that ignores outliers would then learn only noise.
"""

import math
from dataclasses import replace

import numpy as np

from vmapnets._arrays import ROWS, TARGETS, Floats
from vmapnets._data.scaling import Scaling
from vmapnets._data.splits import TRAIN, Splits, spaced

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
