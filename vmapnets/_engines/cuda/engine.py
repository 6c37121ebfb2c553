"""The CUDA engine as the planner sees it."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from vmapnets._arrays import MEMBERS, Floats, Ints
from vmapnets._data.dataset import Dataset
from vmapnets._engines.contract import TOO_LATE, Cost, Description, Found, Group, Request
from vmapnets._engines.cuda import card, costs, verdicts
from vmapnets._engines.cuda.chip import T4, Chip
from vmapnets._engines.cuda.costs import Paces
from vmapnets._engines.cuda.trainer import CudaTrainer
from vmapnets._engines.device import Device
from vmapnets._engines.kinds import own_function_refusal
from vmapnets._engines.trainer import Task, Trainer
from vmapnets._members.architecture import Architecture
from vmapnets._members.recipes import Recipes
from vmapnets._settings.checks import warn

# One chunk of a larger network would outlast a launch, and its offsets could pass 32 bits.
MOST_WEIGHTS = 2**24

_CHECK = "`python -m vmapnets check`"
_UNCHECKED = f"the cuda engine waits until {_CHECK} has passed here, or engine='cuda' names it"


class CudaEngine:
    name = card.ENGINE

    def devices(self, request: Request) -> Found:
        if request.kind == "cpu":
            return Found([])
        if not card.has_cupy():  # which a plan need not mention
            return Found([], card.NO_CUPY if request.seconds == math.inf else "")
        if request.seconds < costs.START_SECONDS and not card.known_cards():
            return Found([], TOO_LATE)
        if request.seconds < math.inf and not verdicts.any_is_kept():  # spares CuPy's import
            return Found([], _UNCHECKED)
        try:
            doubts = {own: _doubt(own) for own in card.cards()}
        except card.NoCard as missing:
            return Found([], str(missing))
        if request.by_name:
            for failure in set(doubts.values()) - {"", _UNCHECKED}:
                warn(f"{failure[0].upper()}{failure[1:]}, so its results may be wrong.")
            doubts = dict.fromkeys(doubts, "")
        usable = [Device("gpu", own.index, own.memory) for own in doubts if not doubts[own]]
        return Found(usable, "; ".join(dict.fromkeys(filter(None, doubts.values()))))

    def refusals(self, recipes: Recipes, device: Device) -> list[str | None]:
        elsewhere = _why_not_on(device)
        return [_refusal(architecture) or elsewhere for architecture in recipes.architectures]

    def groups(
        self, recipes: Recipes, data: Dataset, device: Device
    ) -> list[tuple[Group, Ints[MEMBERS]]]:
        """One for all shapes. The slowest members come first, so that their blocks start first."""
        group = self.group_on(device)
        alone = group.cost(recipes, recipes.planned_steps(), device).each_alone()
        return [(group, np.argsort(-alone, kind="stable"))]

    def group_on(self, device: Device) -> "Blocks":
        for known in card.known_cards():
            if known.index == device.index:
                verdict = verdicts.of(known)
                return Blocks(known.index, known.chip, verdict.paces if verdict else Paces())
        return Blocks(0, T4, Paces())  # an executor's worker plans anew, for the card that it has


@dataclass(frozen=True)
class Blocks:
    """Members of any shapes on one card, with a block of threads each."""

    index: int
    chip: Chip
    paces: Paces
    engine: ClassVar[str] = CudaEngine.name
    grain: ClassVar[int] = 1

    def cost(
        self, recipes: Recipes, steps: Ints[MEMBERS] | Floats[MEMBERS], device: Device
    ) -> Cost:
        return costs.cost(recipes, steps, self.chip, self.paces)

    def describe(self, device: Device) -> Description:
        return Description("a block of threads for each member, with no compile for each shape")

    def warm_up(self, members: int, data: Dataset, device: Device) -> None:
        """The first job loads the kernel, which is all that any needs."""

    def open(self, task: Task) -> Trainer:
        own = card.cards()[self.index]
        own.prepare(task.signals)
        return CudaTrainer(task, own)


def _doubt(own: card.Card) -> str:
    """Why the engine is not picked by itself on this card, if it is not."""
    if (verdict := verdicts.of(own)) is None:
        return _UNCHECKED
    return "" if verdict.passed else f"the cuda engine failed {_CHECK} on {own.name}"


def _refusal(architecture: Architecture) -> str | None:
    if refusal := own_function_refusal(architecture):
        return refusal
    if architecture.size > MOST_WEIGHTS:
        return (
            f"takes networks of up to {MOST_WEIGHTS:,} weights, and one has {architecture.size:,}"
        )
    return None


def _why_not_on(device: Device) -> str | None:
    """A device with a handle is one of JAX's that the user named, which may be of any make."""
    if not device.is_gpu or (device.handle and device.handle.platform != "gpu"):
        return "runs on an NVIDIA GPU only"
    if device.handle is None:
        return None
    try:
        is_ours = any(own.index == device.index for own in card.cards())
    except card.NoCard as missing:
        return f"cannot use {device.name}: {missing}"
    return None if is_ours else f"finds no card {device.name}"
