"""Builds the tables with which an engine turns a row of the data into inputs and targets.

All members share one data matrix. Engines select, scale and encode its columns as they gather a
batch, and `Member.encoded` in `_check/numpy_engine.py` shows how in plain NumPy.
"""

from typing import NamedTuple

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._data.encode import target_means
from vmapnets._data.encode.scaling import target_unit
from vmapnets._data.read.inputs import MEAN, RAMP, ROBUST, VALUE
from vmapnets._engines.host import round_up
from vmapnets._rules.encodings import ramp
from vmapnets._state.recipes import Recipes
from vmapnets._util.arrays import INPUTS, MEMBERS, TARGETS, Floats, Ints, N
from vmapnets._util.grouping import combinations, distinct, groups


class MemberInputs(NamedTuple):
    """Tables with one row for each distinct split, column selection and link function.

    With target encoding, each target has its own row too. Padded inputs have a factor of 0.

    A *flag*, which is a one-hot or is-missing input, is `x_factor` if it is set and otherwise 0.
    Any other input is scaled to `(x - x_mean) * x_factor`, and then encoded as its `level` says. A
    target mean is `level_means.flat[means + (INNER_FOLDS + 1) * scaled value + inner fold]`.
    """

    row: Ints[MEMBERS]  # the row of the other fields that each member uses
    source: Ints[N, INPUTS]  # int32: the column of X that each input reads
    level: Ints[N, INPUTS]  # the kind of input, such as VALUE or RAMP, or a one-hot input's level
    x_mean: Floats[N, INPUTS]  # float64
    x_factor: Floats[N, INPUTS]
    x_fill: Floats[N, INPUTS]  # float32: the scaled value that replaces a missing value
    means: Ints[N, INPUTS]  # int32
    direct: Ints[N]  # how many leading inputs are the leading columns of X, scaled in order
    y_mean: Floats[N, TARGETS]  # float64
    y_factor: Floats[N, TARGETS]


def member_inputs(recipes: Recipes, data: Dataset, width: int = 0) -> MemberInputs:
    """Build the tables for these members, padded to the widest one and to at least `width`."""
    links, link_of = distinct([architecture.loss.link for architecture in recipes.architectures])
    link = link_of[recipes["architecture"]]
    target = recipes["target"] * bool(data.scaling.level_means.size)
    first, row = combinations(recipes["split"], recipes["selection"], link, target)
    width = max(width, *map(len, recipes.selections))
    chosen = np.full((len(recipes.selections), width), -1)
    for padded, selection in zip(chosen, recipes.selections, strict=True):
        padded[: len(selection)] = selection
    inputs = chosen[recipes["selection"][first]]
    split = recipes["split"][first]
    scaling = data.scaling
    at, real = (split[:, None], inputs), inputs >= 0
    source, level = data.inputs.source[inputs], data.inputs.level[inputs]
    level[~real] = VALUE
    mean, factor = scaling.x_mean[at], real / scaling.x_scale[at]
    fill = (scaling.x_fill[at] - mean) * factor
    means, is_value = np.zeros(inputs.shape, np.int32), level == VALUE
    if data.inputs.extras:
        fill, is_value = np.where(level == RAMP, ramp(fill, np), fill), is_value | (level == ROBUST)
    if scaling.level_means.size:
        mean_at = (level == MEAN).nonzero()
        column, entry = target_means.places(data.inputs, inputs[mean_at])
        index = split[mean_at[0]], target[first][mean_at[0]] + column, entry, 0
        means[mean_at] = np.ravel_multi_index(index, scaling.level_means.shape)
    direct = np.cumprod(real & is_value & (source == np.arange(width)), axis=1).sum(axis=1)
    if scaling.y_mean.size:
        of_split = scaling.y_mean[split], target_unit(scaling.y_scale[split])
        by_link = np.array([each.units(*of_split) for each in links])
        y_mean, y_unit = by_link[link[first], :, np.arange(len(first))].swapaxes(0, 1)
        y_factor = 1 / y_unit
    else:
        y_mean = np.zeros((len(split), data.table.y.shape[1]))
        y_factor = y_mean + 1
    arrays = source, level, mean, factor, fill.astype(np.float32), means, direct, y_mean, y_factor
    return MemberInputs(row, *(np.ascontiguousarray(array) for array in arrays))


def inputs_by_width(
    recipes: Recipes, data: Dataset, multiple: int = 1, spare: int = 0
) -> list[tuple[Ints[MEMBERS] | slice, MemberInputs]]:
    """Return pairs of members and their tables, grouped so that padding less than doubles a width.

    Each width gets `spare` more inputs, and is then rounded up to a multiple of `multiple`.
    """
    widths = np.array([round_up(len(chosen) + spare, multiple) for chosen in recipes.selections])
    if widths.max() < 2 * widths.min():
        return [(slice(None), member_inputs(recipes, data, widths.max()))]
    width = widths[recipes["selection"]]
    alike = groups(np.frexp(width)[1])
    return [(some, member_inputs(recipes.take(some), data, width[some].max())) for some in alike]
