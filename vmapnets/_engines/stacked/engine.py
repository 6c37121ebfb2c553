"""Tells the planner the stacked engine's devices, its stacks, their cost and their tile sizes."""

import importlib.util
import math
import os
import sys
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._engines import installation, self_test, startup
from vmapnets._engines.contract import (
    CPU,
    TOO_LATE,
    Cost,
    Description,
    Device,
    Found,
    Group,
    JobSpec,
    Request,
    Trainer,
    Unusable,
    error_text,
)
from vmapnets._engines.host import LANES
from vmapnets._engines.stacked import cache, costs, options
from vmapnets._engines.stacked.stacks import ProgramSpec, stacks
from vmapnets._engines.startup import Startup
from vmapnets._model.custom.identity import digests_of
from vmapnets._state.recipes import LEAST_FLOAT32_SPREAD, Recipes
from vmapnets._util import jax_runtime
from vmapnets._util.arrays import MEMBERS, Floats, Ints
from vmapnets._util.grouping import bucket

# A tile should about fit a core's own caches, which are larger where the vectors are wider.
_TILE_BYTES, _LARGEST_TILE = 4.5e6 if LANES == 16 else 1.6e6, 256
# XLA gives a product one core for this many multiplications, and uses this share of each core.
_WORK_FOR_A_CORE, _SHARE_OF_A_CORE = 2e7, 0.8

_TOO_SMALL = (
    f"reads the data as float32, in which a column of X or y that varies by under "
    f"{LEAST_FLOAT32_SPREAD:g} is lost unless you multiply it first"
)


class StackedEngine:
    name = options.ENGINE

    def devices(self, request: Request) -> Found:
        if request.kind == "cpu":
            return Found([CPU] if request.seconds > costs.CPU_COMPILE_SECONDS else [])
        start = costs.GPU_START_SECONDS + costs.GPU_COMPILE_SECONDS
        if not _has_gpu_back_end():  # A plan mentions this only if a card would have helped.
            is_mendable = request.seconds >= start and _may_have_a_card()
            is_told = is_mendable or request.seconds == math.inf
            return Found([], _why_no_back_end() if is_told else "", is_mendable)
        if request.seconds < start and not cache.has_gpu_programs():
            return Found([], TOO_LATE)
        try:
            from vmapnets._engines.stacked import devices

            objections = {Device.of_jax(gpu): options.objection(gpu) for gpu in devices.gpus()}
            if not objections:
                return Found([], devices.why_no_gpu(), _may_have_a_card())
        except Exception as error:
            symptom = f"JAX does not start ({error_text(error)})"
            return Found([], installation.diagnosis("jax", symptom), _may_have_a_card())
        return Found.without_objections(objections, request)

    def refusals(self, recipes: Recipes, device: Device) -> list[str | None]:
        return [_TOO_SMALL if recipes.has_tiny_values else None] * len(recipes.architectures)

    def groups(
        self, recipes: Recipes, data: Dataset, device: Device
    ) -> list[tuple[Group, Ints[MEMBERS]]]:
        steps = recipes.planned_steps()
        return [
            (Stacking.of(_checked(spec), steps[members], data, device, len(recipes)), members)
            for spec, members in stacks(recipes, data, device)
        ]


@dataclass(frozen=True)
class Stacking:
    """A group of members with one spec. They are mapped a *tile* at a time, of a compiled size."""

    spec: ProgramSpec
    grain: int  # the tile size on a CPU; a GPU picks one for each job
    members: int  # the size of the whole stack
    steps: float  # the most steps that any member takes
    latency: float  # the seconds of a step, however few the members
    member_step: float  # the seconds that each member adds to a step
    member_bytes: float
    cores: float  # how many CPU cores XLA keeps busy with one member
    engine: ClassVar[str] = StackedEngine.name
    start_seconds: ClassVar[float] = 0.0  # The compiles count in each stack's cost.

    @classmethod
    def of(
        cls, spec: ProgramSpec, steps: Floats[MEMBERS], data: Dataset, device: Device, everyone: int
    ) -> "Stacking":
        """Plan a stack. `everyone` also counts other stacks' members, which share the cores."""
        size, batch, tile = costs.NetworkSize.of(spec.architecture), spec.batch, 1
        member_bytes = costs.member_bytes(size, batch, data.table.row_bytes)
        if not device.is_gpu:
            in_cache = _TILE_BYTES / costs.cached_bytes(size, batch)
            for_each_thread = max(4, bucket(-(-len(steps) // device.threads), 1))
            in_memory = device.memory / member_bytes
            tile = _power_of_two(min(in_cache, in_memory, for_each_thread, _LARGEST_TILE))
        cores = min(device.threads / everyone, spec.architecture.size * batch / _WORK_FOR_A_CORE)
        seconds = costs.latency(device, size), float(costs.member_step(device, size, batch))
        return cls(spec, tile, len(steps), float(steps.max()), *seconds, member_bytes, cores)

    def cost(
        self, recipes: Recipes, steps: Ints[MEMBERS] | Floats[MEMBERS], device: Device
    ) -> Cost:
        sizes = np.full(len(steps), self.member_bytes)
        if device.is_gpu:
            is_compiled = self._tile(len(steps), device) in cache.tiles(self.spec, device)
            compiling = 0.0 if is_compiled else costs.GPU_COMPILE_SECONDS
            return Cost(compiling, steps.max() * self.latency, steps * self.member_step, sizes)
        step = self._step_seconds(self.grain) / self.grain / max(_SHARE_OF_A_CORE * self.cores, 1)
        return Cost(costs.CPU_COMPILE_SECONDS, 0.0, steps * step, sizes)

    def describe(self, device: Device) -> Description:
        reason = "few large networks: XLA shares each product among the cores"
        if device != CPU:
            reason = "the device's end of the queue, where the large stacks are"
        return Description(reason, self.spec.architecture.widths)

    def start(self, device: Device, needs_test: bool) -> list[Startup]:
        if not (needs_test and device.is_gpu):
            return []
        from vmapnets._engines.stacked import devices

        handle = devices.handle(device)
        if handle.platform != "gpu":
            return []
        if options.is_tested(handle):
            options.require_no_objection(handle)
            return []
        test = partial(options.test, handle, handle.id)
        return [startup.begin((self.engine, handle.id), self_test.NOTICE, test)]

    def warm_up(self, members: int, data: Dataset, device: Device) -> None:
        from vmapnets._engines.stacked.compiled import Programs

        Programs(self.spec, self._tile(members, device), data, device).compile_ahead()

    def open(self, job_spec: JobSpec) -> Trainer:
        try:
            jax_runtime.require_threads()
        except jax_runtime.Forked as error:
            raise Unusable(self.engine, str(error)) from None
        from vmapnets._engines.stacked.trainer import StackedTrainer

        tile = self._tile(len(job_spec.recipes), job_spec.device)
        round_steps = max(1, int(job_spec.round_seconds / self._step_seconds(tile)))
        return StackedTrainer(job_spec, self.spec, tile, round_steps)

    def _tile(self, members: int, device: Device) -> int:
        """Return a job's tile size. A GPU reuses a compiled size if that is quicker overall."""
        fitting = device.memory / self.member_bytes
        if not device.is_gpu:
            return _power_of_two(min(self.grain, fitting))
        fitting = max(1, fitting + 1e-6)  # The queue sums bytes, and so rounds differently.
        suited = int(min(bucket(members), fitting))
        ready = sorted(tile for tile in cache.tiles(self.spec, device) if tile <= fitting)
        if members == self.members and len(ready) <= 2:
            # A whole stack is likely to come again, so it deserves a size that suits it.
            ready = [tile for tile in ready if members <= tile <= 2 * suited]

        def seconds(tile: int) -> float:
            training = self.steps * -(-members // tile) * self._step_seconds(tile)
            return training + (tile not in ready) * costs.GPU_COMPILE_SECONDS

        return min([*ready, suited], key=seconds)

    def _step_seconds(self, tile: int) -> float:
        return self.latency + tile * self.member_step


def _checked(spec: ProgramSpec) -> ProgramSpec:
    """Trace any custom functions, so that a mistake in them shows before training."""
    if network := spec.architecture.functions.get("network"):
        from vmapnets._model.custom.tracing import require_unchanged

        require_unchanged(network)
    return spec._replace(traced=digests_of([spec.architecture]))


def _power_of_two(most: float) -> int:
    return 2 ** int(np.log2(max(most, 1)))


def _may_have_a_card() -> bool:
    """Return whether JAX could use a card here, and the user has not told it to leave it alone."""
    is_wanted = os.environ.get("JAX_PLATFORMS") != "cpu"
    return is_wanted and installation.jax_supports_cuda() and installation.has_card()


def _why_no_back_end() -> str:
    symptom = "JAX finds no GPU, since it has no back end for one"
    if not installation.jax_supports_cuda():
        return f"{symptom}. Its CUDA back end is for Linux only, which includes WSL on Windows"
    return installation.diagnosis("jax", symptom) if installation.driver() else symptom


def _has_gpu_back_end() -> bool:
    """JAX's GPU back ends are plug-ins, which can be looked for without importing JAX."""
    return "jax_plugins" in sys.modules or importlib.util.find_spec("jax_plugins") is not None
