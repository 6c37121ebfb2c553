"""`sample_weight` as the float32 ratios that engines read."""

import numpy as np

from vmapnets._data.read.frames import one_column
from vmapnets._util.arrays import ROWS, Data, Floats, Ints

# Less than this share of a problem's largest weight is no weight. It leaves the products of a
# backward pass clear of float32's denormals.
_NEGLIGIBLE = 2.0**-100


def checked_weights(sample_weight: Data, rows: int) -> Floats[ROWS]:
    column = one_column("sample_weight", sample_weight, rows)
    if not column.is_numeric:
        raise TypeError(f"sample_weight must be numbers; got {column.values[0]!r}.")
    weight = column.floats()
    if (bad := np.flatnonzero(~np.isfinite(weight) | (weight < 0))).size:
        raise ValueError(
            f"sample_weight must be finite and not negative; got {weight[bad[0]]} in row {bad[0]}."
        )
    if not weight.any():
        raise ValueError("sample_weight must be above zero in some row; got all zeros.")
    return weight


def below_one(weight: Floats[ROWS], largest: float | Floats[ROWS]) -> Floats[ROWS]:
    """A power of two brings weights into float32's range, and changes no ratio."""
    return np.ldexp(weight, -np.frexp(largest)[1]).astype(np.float32)


def ratios(weight: Floats[ROWS], keys: Ints[ROWS] | None) -> Floats[ROWS]:
    """Each key's weights on a scale of their own."""
    largest = weight.max()
    if keys is not None:
        np.maximum.at(by_key := np.zeros(keys.max() + 1), keys, weight)
        largest = by_key[keys]
    result = below_one(weight, largest)
    result[result < _NEGLIGIBLE] = 0
    return result
