"""Which inputs each member reads, by its columns, its encodings and its training rows."""

import numpy as np

from vmapnets._data.dataset import Schema
from vmapnets._data.encode import encodings, target_means
from vmapnets._data.encode.scaling import Scaling
from vmapnets._data.read.inputs import RAMP, ROBUST, Extra, Inputs
from vmapnets._settings.mlp_table import Settings
from vmapnets._util.arrays import INPUTS, MEMBERS, MLPS, Ints
from vmapnets._util.grouping import combinations, groups

_ENCODING = ["numbers", "bins", "categories"]


def _extras(settings: Settings, row: np.integer, schema: Schema) -> list[Extra]:
    numbers, bins, categories = (settings.value(name, row) for name in _ENCODING)
    found = {"standard": [], "robust": [Extra(ROBUST, 1)], "bins": [Extra(RAMP, bins)]}[numbers]
    if categories == "target":
        found.append(target_means.extra_of(schema.targets, schema.per_target))
    return found


def extras_of(settings: Settings, schema: Schema) -> list[Extra]:
    """All that these MLPs read."""
    return [
        e for row in settings.combinations(_ENCODING)[0] for e in _extras(settings, row, schema)
    ]


def selections_of(settings: Settings, schema: Schema) -> tuple[list[Ints[INPUTS]], Ints[MLPS]]:
    """The most inputs that MLPs may read, and which of these lists each has."""
    first, which = settings.combinations(["inputs", *_ENCODING])
    return [
        encodings.select(
            schema.inputs, settings.value("inputs", row), _extras(settings, row, schema)
        )
        for row in first
    ], which


def without_idle_ramps(
    selections: list[Ints[INPUTS]],
    selection: Ints[MEMBERS],
    split: Ints[MEMBERS],
    inputs: Inputs,
    scaling: Scaling,
) -> tuple[list[Ints[INPUTS]], Ints[MEMBERS]]:
    """Tied training rows leave a column fewer bins, but one at least."""
    is_spare = (inputs.level == RAMP) & (encodings.parts(inputs) > 0)
    narrowed: list[Ints[INPUTS]] = []
    which = np.zeros(len(selection), np.int32)
    for members in groups(selection):
        widest = selections[selection[members[0]]]
        first, of_member = combinations(split[members] * is_spare[widest].any())
        scales = scaling.x_scale[split[members[first], None], widest]
        is_read = np.ascontiguousarray(np.isfinite(scales) | ~is_spare[widest])
        _, examples, pattern = np.unique(is_read.view(f"V{len(widest)}")[:, 0], True, True)
        which[members] = len(narrowed) + pattern[of_member]
        narrowed += [widest[is_read[example]] for example in examples]
    return narrowed, which
