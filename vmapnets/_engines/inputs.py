"""How members read a row of the data, in the order of their own inputs."""

from typing import NamedTuple

import numpy as np

from vmapnets._arrays import INPUTS, MEMBERS, TARGETS, Floats, Ints, N
from vmapnets._data.dataset import Dataset
from vmapnets._data.inputs import VALUE
from vmapnets._data.scaling import target_unit
from vmapnets._engines.host import round_up
from vmapnets._members.recipes import Recipes
from vmapnets._settings.table import combinations, distinct, groups


class MemberInputs(NamedTuple):
    """A row for each distinct split, selection and link. Padded inputs have a factor of zero."""

    row: Ints[MEMBERS]
    source: Ints[N, INPUTS]  # int32
    level: Ints[N, INPUTS]
    x_mean: Floats[N, INPUTS]  # float64
    x_factor: Floats[N, INPUTS]
    x_fill: Floats[N, INPUTS]  # float32: the scaled value of a missing one
    direct: Ints[N]  # leading inputs that are the leading columns, as they are
    y_mean: Floats[N, TARGETS]  # float64
    y_factor: Floats[N, TARGETS]


def member_inputs(recipes: Recipes, data: Dataset, width: int = 0) -> MemberInputs:
    links, link_of = distinct([architecture.loss.link for architecture in recipes.architectures])
    link = link_of[recipes["architecture"]]
    first, row = combinations(recipes["split"], recipes["selection"], link)
    width = max(width, *map(len, recipes.selections))
    chosen = np.full((len(recipes.selections), width), -1)
    for padded, selection in zip(chosen, recipes.selections, strict=True):
        padded[: len(selection)] = selection
    inputs = chosen[recipes["selection"][first]]
    split = recipes["split"][first]
    scaling = data.scaling
    at, real = (split[:, None], inputs), inputs >= 0
    source, level = data.inputs.source[inputs], data.inputs.level[inputs]
    mean, factor = scaling.x_mean[at], real / scaling.x_scale[at]
    fill = ((scaling.x_fill[at] - mean) * factor).astype(np.float32)
    direct = np.cumprod(real & (level == VALUE) & (source == np.arange(width)), axis=1).sum(axis=1)
    if scaling.y_mean.size:
        of_split = scaling.y_mean[split], target_unit(scaling.y_scale[split])
        by_link = np.array([each.units(*of_split) for each in links])
        y_mean, y_unit = by_link[link[first], :, np.arange(len(first))].swapaxes(0, 1)
        y_factor = 1 / y_unit
    else:
        y_mean = np.zeros((len(split), data.table.y.shape[1]))
        y_factor = y_mean + 1
    arrays = map(
        np.ascontiguousarray, (source, level, mean, factor, fill, direct, y_mean, y_factor)
    )
    return MemberInputs(row, *arrays)


def inputs_by_width(
    recipes: Recipes, data: Dataset, multiple: int = 1
) -> list[tuple[Ints[MEMBERS] | slice, MemberInputs]]:
    """Members are padded to the widest among them, so those are kept within a factor of two."""
    widths = np.array([round_up(len(selection), multiple) for selection in recipes.selections])
    if widths.max() < 2 * widths.min():
        return [(slice(None), member_inputs(recipes, data, widths.max()))]
    own = widths[recipes["selection"]]
    alike = groups(np.frexp(own)[1])
    return [(some, member_inputs(recipes.take(some), data, own[some].max())) for some in alike]
