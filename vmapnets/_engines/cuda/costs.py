"""Estimates of time and memory. `python -m vmapnets check` measures how far off the times are."""

from typing import NamedTuple

import numpy as np

from vmapnets._arrays import MEMBERS, Floats, Ints
from vmapnets._engines.contract import Cost
from vmapnets._engines.cuda.chip import CYCLES_A_SECOND, Chip
from vmapnets._engines.cuda.layout import layouts_of
from vmapnets._engines.cuda.records import MEMBER, READER
from vmapnets._members.recipes import Recipes

START_SECONDS = 1.5  # importing CuPy and opening the card
JOB_SECONDS = 0.002  # of copies and launches, however little is trained
# A warp alone waits for its own results, and a multiprocessor seldom fills its four issue slots.
_CYCLES_ON_A_PATH, _ISSUED_A_CYCLE = 2.5, 2.4
_OFF_CHIP_SLOWDOWN = 2.0
_BYTES_PER_WEIGHT = 4 * 5  # the last and the best weights, two moments and a gradient


class Paces(NamedTuple):
    """Real seconds to each estimated one."""

    alone: float = 1.0  # of a member that has the card to itself
    crowded: float = 1.0  # and on a full card


def cost(
    recipes: Recipes, steps: Ints[MEMBERS] | Floats[MEMBERS], chip: Chip, paces: Paces
) -> Cost:
    """A job lasts as long as its slowest member, or as all of them sharing the card."""
    layouts, which = layouts_of(recipes, chip)
    by_layout = [
        (*p.chunk_work, *p.update_work, p.chunk, p.resident, p.is_on_chip, p.off_chip_floats)
        for p in layouts
    ]
    columns = np.array(by_layout, float).take(which, 0).T
    chunk_work, update_work, (chunk, resident, is_on_chip, off_chip) = np.split(columns, [2, 4])
    path, total = np.ceil(recipes["batch_size"] / chunk) * chunk_work + update_work
    cycle = steps * np.where(is_on_chip, 1, _OFF_CHIP_SLOWDOWN) / CYCLES_A_SECOND
    issuing = cycle * total / _ISSUED_A_CYCLE
    by_itself = np.maximum(cycle * path * _CYCLES_ON_A_PATH, issuing)
    share = paces.crowded * np.maximum(issuing, by_itself / resident) / chip.multiprocessors
    alone = JOB_SECONDS + paces.alone * by_itself
    readers = READER.itemsize * recipes.by_architecture(lambda a: a.inputs + a.targets)
    sizes = _BYTES_PER_WEIGHT * recipes.sizes() + 4 * off_chip + readers + MEMBER.itemsize
    # The slowest member runs beside the others, so only what they do not cover is added.
    fixed = max(JOB_SECONDS, alone.max() - share.sum())
    return Cost(0.0, fixed, share, sizes, alone=alone)
