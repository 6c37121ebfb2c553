"""Tells the planner the CUDA engine's cards, its refusals, and its one group with its cost."""

import math
import sys
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from typing import ClassVar

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._engines import installation, self_test, startup, verdicts
from vmapnets._engines.contract import (
    TOO_LATE,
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
from vmapnets._engines.cuda import card, shaped
from vmapnets._engines.cuda.layout import lay_out, shapes_of, step_seconds
from vmapnets._engines.cuda.records import MEMBER, READER
from vmapnets._engines.cuda.source import ON_CHIP, OPTIONS, SHAPED, VARIANTS, Kernel, source
from vmapnets._engines.cuda.trainer import CudaTrainer
from vmapnets._engines.cuda.work import T4, Chip
from vmapnets._engines.kinds import custom_function_refusal
from vmapnets._engines.startup import Startup
from vmapnets._engines.verdicts import Paces, Subject
from vmapnets._model.architecture import Architecture
from vmapnets._state.recipes import Recipes
from vmapnets._util.arrays import MEMBERS, Floats, Ints

# One chunk of a larger network would outlast a launch, and its offsets could pass 32 bits.
MOST_WEIGHTS = 2**24
START_SECONDS = 1.5  # importing CuPy and opening the card
JOB_SECONDS = 0.002  # of copies and launches, however little is trained
_BYTES_PER_WEIGHT = 4 * 5  # the last and the best weights, two moments and a gradient


class CudaEngine:
    name = card.ENGINE

    def devices(self, request: Request) -> Found:
        if request.kind == "cpu":
            return Found([])
        if request.seconds < math.inf and (answer := _without_importing_cupy(request)):
            return answer
        try:
            cards = card.cards()
        except card.NoCard as missing:
            return Found([], str(missing), installation.has_card())
        objections = {
            Device("gpu", own.index, own.memory): _objection(own, request.by_name) for own in cards
        }
        return Found.without_objections(objections, request)

    def refusals(self, recipes: Recipes, device: Device) -> list[str | None]:
        elsewhere = _why_not_on(device)
        return [_refusal(architecture) or elsewhere for architecture in recipes.architectures]

    def groups(
        self, recipes: Recipes, data: Dataset, device: Device
    ) -> list[tuple[Group, Ints[MEMBERS]]]:
        """Return one group for all shapes, ordered so that the slowest members start first."""
        group = self.group_on(device)
        chip, (shapes, which) = group.chip, shapes_of(recipes)
        blocks = [lay_out(*shape, chip).block for shape in shapes]
        seconds = step_seconds(blocks, which, recipes["batch_size"], chip) * recipes.planned_steps()
        own = shaped.choose(recipes, data, chip, shapes, which, seconds)
        needed = {block.kernel for block in [*blocks, *dict(own).values()]}
        group = replace(group, kernels=tuple(sorted(needed)), own_blocks=own)
        return [(group, np.argsort(-seconds[0], kind="stable"))]

    def group_on(self, device: Device) -> "Blocks":
        for known in card.known_cards():
            if known.index == device.index:
                verdict = verdicts.of(subject(known, ON_CHIP))
                return Blocks(known.index, known.chip, verdict.paces if verdict else Paces())
        return Blocks(0, T4, Paces())  # An executor's worker plans anew, for the card that it has.


@dataclass(frozen=True)
class Blocks:
    """The group of all members on one card. Each has a block of threads, or a part of one."""

    index: int
    chip: Chip
    paces: Paces  # how far off `python -m vmapnets check` found the estimated times to be
    kernels: tuple[Kernel, ...] = ()  # the kernels that its members need
    own_blocks: shaped.Shaped = ()
    engine: ClassVar[str] = CudaEngine.name
    grain: ClassVar[int] = 1
    start_seconds: ClassVar[float] = 0.0

    def cost(
        self, recipes: Recipes, steps: Ints[MEMBERS] | Floats[MEMBERS], device: Device
    ) -> Cost:
        """Estimate a job, which lasts as long as its slowest member or as all sharing the card."""
        chip, paces = self.chip, self.paces
        shapes, which = shapes_of(recipes)
        layouts = [lay_out(*shape, chip) for shape in shapes]
        blocks = shaped.blocks_of(shapes, [layout.block for layout in layouts], self.own_blocks)
        by_itself, crowded = step_seconds(blocks, which, recipes["batch_size"], chip)
        alone = JOB_SECONDS + paces.alone * steps * by_itself
        share = paces.crowded * steps * crowded
        off_chip = np.array([layout.off_chip_floats for layout in layouts])[which]
        readers = READER.itemsize * recipes.by_architecture(lambda a: a.inputs + a.targets)
        sizes = _BYTES_PER_WEIGHT * recipes.sizes() + 4 * off_chip + readers + MEMBER.itemsize
        return Cost(0.0, JOB_SECONDS, share, sizes, alone=alone).with_the_slowest()

    def describe(self, device: Device) -> Description:
        if not (count := len(self.own_blocks)):
            return Description("a block of threads for each member, with no compile for each shape")
        shapes = "one shape" if count == 1 else f"each of {count} shapes"
        return Description(f"a kernel is compiled for {shapes}, where that pays or was asked for")

    def start(self, device: Device, needs_test: bool) -> list[Startup]:
        own, startups = card.cards()[self.index], []
        for variant, alike in groupby(self.kernels, lambda kernel: kernel.variant):
            tests = needs_test and not verdicts.has_passed(subject(own, variant))
            kernels = tuple(alike)
            if tests or not own.loaded.keys() >= set(kernels):
                notice = self_test.NOTICE if tests else card.LOADING
                prepare = partial(_prepare, own, kernels, tests)
                startups.append(startup.begin((own, kernels, tests), notice, prepare))
        return startups

    def warm_up(self, members: int, data: Dataset, device: Device) -> None:
        """Do nothing: `start` has loaded every kernel that a job needs."""

    def open(self, job_spec: JobSpec) -> Trainer:
        return CudaTrainer(job_spec, card.cards()[self.index], self.own_blocks)


def subject(own: card.Card, variant: str) -> Subject:
    software = f"driver {installation.driver_version()} for CUDA {own.driver}, NVRTC {own.compiler}"
    return Subject(card.ENGINE, variant, _code(), own.name, software)


@cache
def _code() -> str:
    return verdicts.digest(source(), *OPTIONS)


def _without_importing_cupy(request: Request) -> Found | None:
    """Answer a call that can do without a card, if the card is absent or not worth starting."""
    seconds, has_cupy = request.seconds + request.credit, card.has_cupy()
    if seconds < START_SECONDS and not card.known_cards():
        return Found([], TOO_LATE * has_cupy)
    if not has_cupy:  # A plan mentions this only on a machine with a card.
        return Found([], card.why_no_cupy(), True) if installation.has_card() else Found([])
    if "cupy" not in sys.modules and not installation.has_card():
        return Found([], installation.NO_CARD)
    return None


def _objection(own: card.Card, by_name: bool) -> str:
    """Return what speaks against this card, or "" if nothing does.

    A failed test always counts. One that could not be run is overlooked if the user named the
    engine, or if another variant of the kernel has passed on the card.
    """
    usable = (name for name in VARIANTS if name != SHAPED or shaped.asked_for() != "never")
    subjects = [subject(own, variant) for variant in usable]
    is_trusted = by_name or any(map(verdicts.has_passed, subjects))
    for tested in subjects:
        verdict = verdicts.of(tested)
        if verdict and (verdict.passed is False or not is_trusted):
            return verdicts.objection(tested, verdict)
    return ""


def _prepare(own: card.Card, kernels: tuple[Kernel, ...], tests: bool) -> None:
    """Run the self-test if asked, and then load the kernels, which it leaves in CuPy's cache."""
    if tests:
        verdict = self_test.verdict_on(tested := subject(own, kernels[0].variant), own.index)
        if cause := verdicts.objection(tested, verdict):
            raise Unusable(card.ENGINE, f"{cause}.")
    for kernel in kernels:
        own.load(kernel, Signals())


def _refusal(architecture: Architecture) -> str | None:
    if refusal := custom_function_refusal(architecture):
        return refusal
    if (size := architecture.size) > MOST_WEIGHTS:
        return f"takes networks of up to {MOST_WEIGHTS:,} weights, and one has {size:,}"
    return None


def _why_not_on(device: Device) -> str | None:
    """Return why the engine cannot use a device. A JAX device may be of any make."""
    if not device.is_gpu or (device.handle and device.handle.platform != "gpu"):
        return "runs on an NVIDIA GPU only"
    if device.handle is None:
        return None
    try:
        is_ours = any(own.index == device.index for own in card.cards())
    except card.NoCard as missing:
        return f"cannot use {device.name}: {missing}"
    return None if is_ours else f"finds no card {device.name}"
