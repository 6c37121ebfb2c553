"""How the kernel reads a member's inputs: which it multiplies, and which it looks up."""

from typing import NamedTuple

import numpy as np

from vmapnets._arrays import INPUTS, MEMBERS, Ints, N
from vmapnets._data.encodings import Census
from vmapnets._data.flags import Flags
from vmapnets._engines.host import LANES
from vmapnets._members.architecture import Architecture
from vmapnets._members.recipes import Recipes
from vmapnets._settings.table import combinations, distinct

# What looking up costs, counted in inputs that are multiplied: for each column, and once.
LOOKUP_COST, _FIXED_COST = 2, 8


class Reading(NamedTuple):
    multiplied: int  # the leading inputs
    lookups: int  # the columns of the others, which are flags
    overrun: int  # floats past a row's inputs that may be written to

    @classmethod
    def of(cls, census: Census, lanewise: bool) -> "Reading":
        others, overrun = census.values + census.ramps + census.means, LANES * bool(census.ramps)
        if lanewise or census.flags < LOOKUP_COST * census.flag_columns + _FIXED_COST:
            return cls(others + census.flags, 0, overrun)
        return cls(others, census.flag_columns, overrun)


def shapes_of(
    recipes: Recipes, lanewise: bool
) -> tuple[list[tuple[Architecture, Reading]], Ints[MEMBERS]]:
    """What a layout depends on, each once, and which each member has."""
    readings, which = distinct([Reading.of(census, lanewise) for census in recipes.censuses])
    architecture, reading = recipes["architecture"], which[recipes["selection"]]
    first, shape = combinations(architecture, reading)
    pairs = zip(architecture[first].tolist(), reading[first].tolist(), strict=True)
    return [(recipes.architectures[a], readings[r]) for a, r in pairs], shape


def runs(source: Ints[N, INPUTS]) -> Ints[N, INPUTS]:
    """How many inputs from each on have the same column, up to a vector of them."""
    place = np.arange(source.shape[1], dtype=np.int32)
    is_last = np.diff(source, append=-1) != 0
    last = np.minimum.accumulate(np.where(is_last, place, len(place))[:, ::-1], axis=1)[:, ::-1]
    return np.ascontiguousarray(np.minimum(last - place + 1, LANES), np.int32)


def packed(flags: Flags) -> Ints[N]:
    """The source, start and last of each column, and then all their inputs."""
    heads = np.column_stack([flags.source, flags.start + 3 * len(flags.source), flags.last])
    return np.concatenate([heads.reshape(-1), flags.inputs], dtype=np.int32)
