"""Means and scales, each from the training rows of one split."""

from collections.abc import Callable
from dataclasses import dataclass, fields

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.inputs import VALUE, Inputs
from vmapnets._data.splits import TRAIN, Splits


@dataclass(frozen=True)
class Scaling:
    """A network reads `(x - x_mean) / x_scale`, and its output `o` means `o * y_scale + y_mean`.

    Attributes:
        x_mean: For each input.
        x_scale: Infinite for an input that was constant in training, which so becomes zero.
        x_fill: What stands in for a missing value: the training mean.
        y_mean: For each target.
        y_scale: For each target.
        y_spread: The standard deviation of each target, even where nothing is standardised.

    In a study every array has a leading axis of splits.
    """

    x_mean: np.ndarray
    x_scale: np.ndarray
    x_fill: np.ndarray
    y_mean: np.ndarray
    y_scale: np.ndarray
    y_spread: np.ndarray


def take_scaling(
    scaling: Scaling,
    splits: int | np.ndarray,
    inputs: np.ndarray | slice = slice(None),
    targets: slice = slice(None),
) -> Scaling:
    arrays = [getattr(scaling, field.name)[splits] for field in fields(scaling)]
    return Scaling(*(a[..., inputs] for a in arrays[:3]), *(a[..., targets] for a in arrays[3:]))


def standardised(values: np.ndarray, scaling: Scaling) -> np.ndarray:
    """Float64 inputs, which are overwritten, as the float32 that a network reads."""
    np.copyto(values, scaling.x_fill, where=np.isnan(values))
    values -= scaling.x_mean
    values /= scaling.x_scale
    return values.astype(np.float32)


def fit_scaling(
    inputs: Inputs, x: np.ndarray, y: np.ndarray | None, splits: Splits, standardize: bool
) -> Scaling:
    """`y` is the matrix of regression targets, or None for labels, which are not scaled."""
    everything, is_value = inputs.select(None), inputs.level == VALUE
    x_mean, x_std = _moments(splits, len(everything), lambda r: inputs.expand(x[r], everything))
    # One-hot and is-missing inputs stay 0 or 1: scaling would blow up the rare ones.
    scaled = is_value & standardize
    x_scale = np.where(scaled, x_std, 1.0)
    x_scale[(x_std == 0) & (scaled | ~is_value)] = np.inf
    x_scale[np.isnan(x_mean)] = np.inf
    x_mean = _or_zero(x_mean)
    x_part = np.where(scaled, x_mean, 0.0), x_scale, x_mean
    if y is None:
        return Scaling(*x_part, *np.zeros((3, len(splits), 0)))
    y_mean, y_std = _moments(splits, y.shape[1], lambda rows: y[rows].astype(np.float64))
    spread = np.where(y_std > 0, y_std, 1.0)
    if not standardize:
        return Scaling(*x_part, np.zeros_like(spread), np.ones_like(spread), spread)
    return Scaling(*x_part, _or_zero(y_mean), spread, spread)


def _or_zero(values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), 0.0, values)


def _moments(
    splits: Splits, width: int, read: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The mean (NaN if there is no value) and standard deviation, (splits, width), without NaN."""
    count, origin, total, squares = np.zeros((4, len(splits), width))
    for split in range(len(splits)):
        rows = splits.of(split, TRAIN)
        for part in matrices.chunks(len(rows), width):
            block = read(rows[part])
            missing = np.isnan(block)
            # Sums are taken around a column's first value, so that an offset costs no digits
            # and a constant column has a spread of exactly zero.
            if not count[split].all():
                first = _or_zero(block[missing.argmin(axis=0), np.arange(width)])
                origin[split] = np.where(count[split], origin[split], first)
            block -= origin[split]
            count[split] += len(block)
            if missing.any():
                block[missing] = 0
                count[split] -= missing.sum(axis=0)
            total[split] += np.einsum("rc->c", block)
            squares[split] += np.einsum("rc,rc->c", block, block)
    shift = total / np.maximum(count, 1)
    std = np.sqrt(np.maximum(squares / np.maximum(count, 1) - shift**2, 0))
    mean = np.where(count > 0, origin + shift, np.nan)
    std[std <= 2 * np.finfo(np.float64).eps * np.abs(mean)] = 0  # constant but for rounding
    return mean, std
