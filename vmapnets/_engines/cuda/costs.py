"""Estimates time and memory. `python -m vmapnets check` measures how far off the times are."""

import numpy as np

from vmapnets._engines.contract import Cost
from vmapnets._engines.cuda.chip import Chip
from vmapnets._engines.cuda.layout import lay_out, shapes_of, step_seconds
from vmapnets._engines.cuda.records import MEMBER, READER
from vmapnets._engines.cuda.shaped import Shaped, blocks_of
from vmapnets._engines.verdicts import Paces
from vmapnets._state.recipes import Recipes
from vmapnets._util.arrays import MEMBERS, Floats, Ints

START_SECONDS = 1.5  # importing CuPy and opening the card
JOB_SECONDS = 0.002  # of copies and launches, however little is trained
_BYTES_PER_WEIGHT = 4 * 5  # the last and the best weights, two moments and a gradient


def cost(
    recipes: Recipes,
    steps: Ints[MEMBERS] | Floats[MEMBERS],
    chip: Chip,
    paces: Paces,
    shaped: Shaped,
) -> Cost:
    """Estimate a job, which lasts as long as its slowest member or as all sharing the card."""
    shapes, which = shapes_of(recipes)
    layouts = [lay_out(*shape, chip) for shape in shapes]
    blocks = blocks_of(shapes, [layout.block for layout in layouts], shaped)
    by_itself, crowded = step_seconds(blocks, which, recipes["batch_size"], chip)
    alone, share = JOB_SECONDS + paces.alone * steps * by_itself, paces.crowded * steps * crowded
    off_chip = np.array([layout.off_chip_floats for layout in layouts])[which]
    readers = READER.itemsize * recipes.by_architecture(lambda a: a.inputs + a.targets)
    sizes = _BYTES_PER_WEIGHT * recipes.sizes() + 4 * off_chip + readers + MEMBER.itemsize
    return Cost(0.0, JOB_SECONDS, share, sizes, alone=alone).with_the_slowest()
