"""Tells the planner what the fused engine refuses, which members share lanes, and their cost.

Importing this module does not import Numba. `kernel/records.py` explains packs and lanes.
"""

import math
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import ClassVar

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._engines import startup
from vmapnets._engines.contract import (
    CPU,
    Cost,
    Description,
    Device,
    Found,
    Group,
    JobSpec,
    Request,
    Signals,
    Trainer,
    Unusable,
)
from vmapnets._engines.fused import trainer
from vmapnets._engines.fused.kernel.records import Reading
from vmapnets._engines.fused.layout import lay_out, shapes_of, weights_in_a_row
from vmapnets._engines.fused.parts import Part, needed
from vmapnets._engines.host import COMPILING_FOR_THE_CPU, LANES, has_cpu_kernel_file
from vmapnets._engines.kinds import custom_function_refusal
from vmapnets._engines.startup import Startup
from vmapnets._model.architecture import Architecture
from vmapnets._state.recipes import Recipes
from vmapnets._util.arrays import MEMBERS, Floats, Ints, Mask

_BYTES_PER_WEIGHT = 4 * 6  # last and best weights, two moments, and the previous state
_UNCOUNTED_BYTES = 2**17  # so much workspace counts as part of a thread, like its stack
# Lanes pay for networks whose layers, or whose batches, would leave a vector mostly empty.
_LANEWISE_INPUTS, _LANEWISE_SIZE = 64, 2000
# Other networks gain about a fifth while a pack's weights stay in the first-level cache. That is
# lost where members stop early and leave lanes idle, or where too few packs leave threads idle.
_CACHED_WEIGHTS, _MANY_PACKS = 8000, 64
_COMPILE_SECONDS, _LOAD_SECONDS = 0.5, 1e-3  # for one part of the kernel

_loaded: set[Part] = set()  # the parts that this process has


class FusedEngine:
    name = "fused"

    def devices(self, request: Request) -> Found:
        return Found([CPU] if request.kind == "cpu" else [])

    def refusals(self, recipes: Recipes, device: Device) -> list[str | None]:
        elsewhere = None if device == CPU else "runs on the CPU only"
        return [custom_function_refusal(a) or elsewhere for a in recipes.architectures]

    def groups(
        self, recipes: Recipes, data: Dataset, device: Device
    ) -> list[tuple[Group, Ints[MEMBERS]]]:
        """Put the most expensive members first, and keep together those that may share lanes."""
        suits, found = _suits_lanes(recipes, device), []
        for lanewise in (False, True):
            members = np.flatnonzero(suits == lanewise)
            if len(members):
                own = recipes.take(members)  # This also drops architectures that have no member.
                work = own.planned_steps() * (own["batch_size"] + LANES) * own.sizes()
                shape = own["architecture"] * lanewise
                group = Packing(lanewise, needed(own, data, lanewise))
                found.append((group, members[np.lexsort((-work, shape))]))
        return list(found)


@dataclass(frozen=True)
class Packing:
    """A group whose members train one at a time or, if `lanewise`, one in each vector lane."""

    lanewise: bool
    parts: frozenset[Part]  # the parts of the kernel that its members need
    engine: ClassVar[str] = FusedEngine.name

    @property
    def grain(self) -> int:
        return LANES if self.lanewise else 1

    @property
    def start_seconds(self) -> float:
        return _LOAD_SECONDS * len(self.parts - _loaded) + _COMPILE_SECONDS * self._uncompiled()

    def _uncompiled(self) -> int:
        return sum(not has_cpu_kernel_file(str(part)) for part in self.parts - _loaded)

    def cost(
        self, recipes: Recipes, steps: Ints[MEMBERS] | Floats[MEMBERS], device: Device
    ) -> Cost:
        """Estimate from the speed of one AVX2 core. No compile counts, since shapes share it."""
        shapes, shape = shapes_of(recipes, self.lanewise)
        size = recipes.sizes()
        needs = np.array([_needs(*each, self.lanewise) for each in shapes])
        multiplied, units, workspace = needs[shape].T
        rows = recipes["batch_size"].astype(float)
        if self.lanewise:
            overhead = 2e-7 / LANES + 2e-10 * rows
        else:
            rows = np.ceil(rows / LANES) * LANES
            overhead = 4e-7 + 1e-8 * rows
        step = overhead + rows * (multiplied * 8e-11 + units * 3e-10) + size * 6e-10
        return Cost(
            0.0, 0.0, steps * step, size * float(_BYTES_PER_WEIGHT), workspace, spreads=True
        )

    def describe(self, device: Device) -> Description:
        lanes = ", and small enough for a member in each vector lane" * self.lanewise
        return Description(f"cheapest on the CPU, with no compile for each shape{lanes}")

    def start(self, device: Device, needs_test: bool) -> list[Startup]:
        """Compile in the background, so that no thread holds a job that a GPU could train."""
        if not self._uncompiled():
            return []
        load = partial(_load, self.parts, Signals(), device.threads)
        return [startup.begin(self.parts, COMPILING_FOR_THE_CPU, load)]

    def warm_up(self, members: int, data: Dataset, device: Device) -> None:
        """Do nothing: the first job loads the kernel, and a job needs nothing else."""

    def open(self, job_spec: JobSpec) -> Trainer:
        load = partial(_load, signals=job_spec.signals, threads=job_spec.device.threads)
        return trainer.FusedTrainer(job_spec, load, self.parts, self.lanewise)


def _load(parts: frozenset[Part], signals: Signals, threads: int) -> dict[Part, int]:
    try:  # the kernel is built with parts of Numba that are not public
        from vmapnets._engines.fused import cache

        addresses = cache.load(parts, signals, threads)
    except Exception as error:
        cause = f"its kernel does not build ({type(error).__name__}: {error})."
        raise Unusable(FusedEngine.name, cause) from error
    _loaded.update(parts)
    return addresses


@lru_cache(maxsize=2**16)
def _needs(architecture: Architecture, reading: Reading, lanewise: bool) -> tuple[int, int, float]:
    """Return the weights and the units that a row passes, and the workspace's counted bytes."""
    units = reading.multiplied + reading.lookups + sum(architecture.widths[1:])
    workspace = 4.0 * lay_out(architecture, reading, lanewise).floats
    return weights_in_a_row(architecture, reading), units, max(0.0, workspace - _UNCOUNTED_BYTES)


def _suits_lanes(recipes: Recipes, device: Device) -> Mask[MEMBERS]:
    """Choose the members that train faster lanewise, if such a pack fits in memory."""
    size, which = recipes.sizes(), recipes["architecture"]
    is_narrow = recipes.by_architecture(
        lambda a: max(a.widths[1:]) <= LANES and a.inputs <= _LANEWISE_INPUTS
    )
    has_few_rows = (recipes["batch_size"] <= LANES // 2) & (size <= _LANEWISE_SIZE)
    gains_much = (is_narrow | has_few_rows) & (np.bincount(which)[which] >= LANES // 2)
    patience, epochs = recipes["patience"], recipes["last_epoch"] - recipes["first_epoch"]
    is_steady = (LANES * size <= _CACHED_WEIGHTS) & ((patience == 0) | (patience >= epochs))
    gains_some = is_steady & (np.bincount(which, is_steady)[which] >= _MANY_PACKS * LANES)
    suits = gains_much | gains_some
    if device.memory < math.inf:
        shapes, shape = shapes_of(recipes, True)
        workspace = np.array([_needs(*each, True)[2] for each in shapes])[shape]
        suits &= LANES * _BYTES_PER_WEIGHT * size + workspace <= device.memory
    return suits
