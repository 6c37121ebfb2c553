"""Decides which of a member's inputs the kernel multiplies, and which it looks up.

A flag is a one-hot or is-missing input, and a ramp is the input of one bin.
"""

from typing import NamedTuple

import numpy as np

from vmapnets._data.encode.encodings import InputCounts
from vmapnets._data.encode.flags import Flags
from vmapnets._engines.host import LANES
from vmapnets._model.architecture import Architecture
from vmapnets._state.recipes import Recipes
from vmapnets._util.arrays import INPUTS, MEMBERS, Ints, N
from vmapnets._util.grouping import combinations, distinct

# The cost of lookups, in multiplied inputs: one cost for each column, and a fixed one.
LOOKUP_COST, _FIXED_COST = 2, 8


class Reading(NamedTuple):
    multiplied: int  # the number of leading inputs that are multiplied
    lookups: int  # the number of columns behind the other inputs, which are flags
    overrun: int  # floats past a row's inputs that may be written to

    @classmethod
    def of(cls, input_counts: InputCounts, lanewise: bool) -> "Reading":
        others = input_counts.values + input_counts.ramps + input_counts.means
        overrun = LANES * bool(input_counts.ramps)
        if lanewise or input_counts.flags < LOOKUP_COST * input_counts.flag_columns + _FIXED_COST:
            return cls(others + input_counts.flags, 0, overrun)
        return cls(others, input_counts.flag_columns, overrun)


def shapes_of(
    recipes: Recipes, lanewise: bool
) -> tuple[list[tuple[Architecture, Reading]], Ints[MEMBERS]]:
    """Return the distinct pairs that a layout depends on, and the index of each member's pair."""
    readings, which = distinct(
        [Reading.of(input_counts, lanewise) for input_counts in recipes.input_counts_by_selection]
    )
    architecture, reading = recipes["architecture"], which[recipes["selection"]]
    first, shape = combinations(architecture, reading)
    pairs = zip(architecture[first].tolist(), reading[first].tolist(), strict=True)
    return [(recipes.architectures[a], readings[r]) for a, r in pairs], shape


def runs(source: Ints[N, INPUTS]) -> Ints[N, INPUTS]:
    """Count at each input how many inputs from there on share its column, up to LANES."""
    place = np.arange(source.shape[1], dtype=np.int32)
    is_last = np.diff(source, append=-1) != 0
    last = np.minimum.accumulate(np.where(is_last, place, len(place))[:, ::-1], axis=1)[:, ::-1]
    return np.ascontiguousarray(np.minimum(last - place + 1, LANES), np.int32)


def packed(flags: Flags) -> Ints[N]:
    """Put each column's `source`, `start` and `last` in one array, followed by all `inputs`."""
    heads = np.column_stack([flags.source, flags.start + 3 * len(flags.source), flags.last])
    return np.concatenate([heads.reshape(-1), flags.inputs], dtype=np.int32)
