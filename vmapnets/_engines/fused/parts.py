"""Says which parts of the kernel some members need, so that a first call compiles no others.

The parts call each other by address (`kernel/calls.py`). The address of one that is not listed here
is null, so each condition below must cover that of the kernel's call.
"""

from typing import NamedTuple

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._data.read.inputs import VALUE
from vmapnets._engines.fused.layout import reading_of, scaled_floats
from vmapnets._model.architecture import Architecture, DenseArchitecture
from vmapnets._state.recipes import Recipes

# Two processes compile from the two ends of this list. Neighbours share code, and the quickest
# parts are in the middle, where both may compile the same one.
ORDER = (
    *("train", "step", "sweep", "update", "gather", "encode", "read_numbers", "scale_rows"),
    *("gather_scaled", "activate", "scheduled_rate", "pick", "add_picked_rows", "scatter", "loss"),
    *("add_sums", "judge", "forward", "backward", "keep_best", "close_pack", "open_pack"),
)
_ALWAYS = ("train", "judge", "open_pack", "close_pack", "sweep", "gather", "update")


class Part(NamedTuple):
    name: str
    variant: str = ""  # such as the name of an activation, if the part is compiled for each

    def __str__(self) -> str:
        return "-".join(filter(None, self))


READERS = {size: Part("read_numbers", f"float{8 * size}") for size in (4, 8)}  # by X's item size
FEEDING = frozenset([Part("step"), *READERS.values()])  # A learner needs these besides.


def of_architecture(architecture: Architecture) -> list[Part]:
    """Return the variants that networks of one job may differ in."""
    assert isinstance(architecture, DenseArchitecture)
    loss = architecture.loss.rule_name
    return [Part("loss", loss), Part("add_sums", loss), Part("activate", architecture.activation)]


def needed(recipes: Recipes, data: Dataset, lanewise: bool) -> frozenset[Part]:
    readings = [reading_of(counts, lanewise) for counts in recipes.input_counts_by_selection]
    looks_up = any(reading.lookups for reading in readings)
    source, level = data.inputs.source, data.inputs.level
    is_direct = (source == np.arange(len(source))) & (level == VALUE)
    wanted = {
        "keep_best": recipes["patience"].any(),
        "scheduled_rate": recipes["schedule"].any() or recipes["warmup"].any(),
        "encode": not all(
            (is_direct[own] & (own == np.arange(len(own)))).all() for own in recipes.selections
        ),
        **dict.fromkeys(("pick", "add_picked_rows", "scatter"), looks_up),
        **dict.fromkeys(("scale_rows", "gather_scaled"), scaled_floats(recipes, lanewise).any()),
    }
    parts = {Part(name) for name in (*_ALWAYS, *filter(wanted.get, wanted))}
    parts |= {Part(name, "lanewise" if lanewise else "wide") for name in ("forward", "backward")}
    for table in filter(None, (data.table, data.validation_data)):
        parts.add(READERS[table.x.itemsize])
    for architecture in recipes.architectures:
        parts.update(of_architecture(architecture))
    if not (looks_up or recipes["drop_below"].any()):  # The product then applies ReLU itself.
        parts.discard(Part("activate", "relu"))
    return frozenset(parts)
