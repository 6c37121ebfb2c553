"""Chooses the shapes that get a kernel compiled for them alone, and sizes their blocks.

The choice depends only on the call and the card. If it looked at what is compiled already, or at
measured speeds, the same call could round differently the next time.
"""

import os
from functools import lru_cache
from typing import Any

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._engines.cuda import work
from vmapnets._engines.cuda.data import encodes, needs_pairs
from vmapnets._engines.cuda.layout import BlockPlan, Shape, lay_out, step_seconds
from vmapnets._engines.cuda.records import FEATURES, HEADER, MOST_THREADS, WARP
from vmapnets._engines.cuda.source import ON_CHIP, shaped_kernel
from vmapnets._engines.cuda.work import Chip
from vmapnets._model.architecture import Architecture
from vmapnets._state.recipes import Recipes
from vmapnets._util.arrays import MEMBERS, Floats, Ints, N

SETTING = "VMAPNETS_CUDA_SHAPES"
COMPILE_SECONDS = 2.0
_LEAST_SHARE = 1 / 16  # of a call's members, so that a search over many shapes compiles none
_MOST_LAYERS = 4  # Each layer has its own code, and a step should fit the instruction cache.
# A lane's 255 registers must hold all the weights and their gradient, the lane's share of those and
# of the moments, one row's activations, and the columns of all the lane's rows.
_MOST_PARAMETERS, _MOST_OWNED, _MOST_UNITS, _MOST_COLUMNS, _MOST_ROWS = 64, 8, 20, 32, 4
_ROOMY_THREADS = 384  # on a multiprocessor, at 168 registers a thread
_REGISTER_WARPS = 8  # on a multiprocessor, at 255 registers a thread

# This pairs each shape that has its own kernel with its block. It is a tuple, to be hashable.
Shaped = tuple[tuple[Shape, BlockPlan], ...]


def asked_for() -> str:
    setting = os.environ.get(SETTING) or "auto"
    if setting not in ("auto", "always", "never"):
        raise ValueError(f"{SETTING} must be 'auto', 'always' or 'never'; got {setting!r}.")
    return setting


def choose(
    recipes: Recipes,
    data: Dataset,
    chip: Chip,
    shapes: list[Shape],
    which: Ints[MEMBERS],
    seconds: Floats[N, MEMBERS],
) -> Shaped:
    """Return the shapes whose own kernel would repay its compile, or that SETTING asks for.

    `seconds` is `step_seconds` of the general kernel, times the planned steps. An executor's worker
    chooses none by itself, since which members it sees depends on timing.
    """
    setting = asked_for()
    is_too_short = max(seconds[0].max(), seconds[1].sum()) < COMPILE_SECONDS
    if setting == "never" or (setting == "auto" and (is_too_short or recipes.is_part_of_a_call)):
        return ()
    least = _LEAST_SHARE * len(recipes) * (setting == "auto")
    chosen = []
    for number in np.flatnonzero(np.bincount(which) >= least):
        members, block = np.flatnonzero(which == number), block_for(*shapes[number], chip)
        if block is None:
            continue
        own = recipes.take(members)
        quicker = step_seconds([block], np.zeros_like(members), own["batch_size"], chip)
        # Members that run side by side with others count only their share of the time they take.
        before, after = (
            max(alone.max() * len(members) / len(recipes), crowded.sum())
            for alone, crowded in (seconds[:, members], quicker * own.planned_steps())
        )
        if setting == "always" or before - after > COMPILE_SECONDS:
            kernel = block.kernel.with_features(_features(own, data, block.chunk))
            chosen.append((shapes[number], block._replace(kernel=kernel)))
    return tuple(chosen)


def blocks_of(shapes: list[Shape], general: list[BlockPlan], shaped: Shaped) -> list[BlockPlan]:
    """Return the block that the members of each shape train in."""
    return list(map(dict(shaped).get, shapes, general)) if shaped else general


@lru_cache(maxsize=2**10)
def block_for(architecture: Architecture, batch: int, chip: Chip) -> BlockPlan | None:
    """Return the shape's own block, with every feature, or None if it can have none."""
    general, network, layers, _ = lay_out(architecture, batch, chip)
    if general.kernel.variant != ON_CHIP or len(layers) > _MOST_LAYERS:
        return None
    if not _fits_registers(architecture):
        # Unless shared memory has room for all the warps that 128 registers allow, they get 168.
        resident = general.resident
        if resident * general.threads < MOST_THREADS:
            resident = max(1, min(resident, _ROOMY_THREADS // general.threads))
        kernel = shaped_kernel(network, layers, general.threads, resident)
        works = general.chunk_work.shaped(), general.update_work.shaped()
        return BlockPlan(
            kernel, general.threads, general.shared_bytes, resident, general.chunk, *works
        )
    most_rows = min(_MOST_ROWS, _MOST_COLUMNS // (architecture.inputs + architecture.targets))
    needed = max(batch / most_rows, architecture.size / _MOST_OWNED)
    lanes = next((lanes for lanes in (4, 8) if lanes >= needed), 16)
    rows = min(most_rows, -(-batch // lanes))
    record = network.copy()
    record["chunk"] = chunk = lanes * rows
    kernel, members = shaped_kernel(record, layers, lanes, 1), WARP // lanes
    works = work.in_registers(architecture.size, rows, lanes)
    return BlockPlan(
        kernel, WARP, members * HEADER.itemsize, _REGISTER_WARPS, chunk, *works, members
    )


def _fits_registers(architecture: Architecture) -> bool:
    """Return whether the network fits. The sine's code is too long to repeat for every unit."""
    is_small = architecture.size <= _MOST_PARAMETERS and sum(architecture.widths) <= _MOST_UNITS
    return is_small and getattr(architecture, "activation", None) != "sine"


def _features(recipes: Recipes, data: Dataset, chunk: int) -> list[str]:
    """Return those of FEATURES that any of these members uses."""
    uses: dict[str, Any] = {
        "SHUFFLING": recipes["batches"] > 1,
        "LONG_BATCHES": recipes["batch_size"] > chunk,
        "VALIDATION": recipes["val_rows"],
        "BOOTSTRAP": recipes["bootstrap"],
        "DROPOUT": recipes["drop_below"],
        "CLIPPING": np.isfinite(recipes["clip"]),
        "SCHEDULE": (recipes["schedule"], recipes["warmup"]),
        "DECAY": (recipes["penalty"], recipes["decay"]),
        "ENCODINGS": encodes(recipes, data),
        "PAIRS": needs_pairs(data),
    }
    return [name for name in FEATURES if np.any(uses[name])]
