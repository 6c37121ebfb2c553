"""Finds the engines' GPUs, and decides each member's engine, group and cost on a device."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._engines.contract import CPU, Cost, Device, Engine, Group, Request
from vmapnets._state.recipes import Recipes
from vmapnets._util.arrays import MEMBERS, Ints, Mask

NONE = -1
# The engines that have failed in this run, each with its device, or with None for all devices.
Failed = frozenset[tuple[str, Device | None]]


class Assignment:
    """Each member's group and cost on one device. The group is NONE if no engine takes it.

    A member leaves an earlier engine only if it alone repays the later one's compile: estimates are
    too rough to move many members for a small gain each.
    """

    def __init__(
        self, recipes: Recipes, data: Dataset, device: Device, engines: Iterable[Engine]
    ) -> None:
        self._recipes, self._data, self._device = recipes, data, device
        self._steps = np.maximum(recipes.planned_steps(), 1)
        self._alone = np.full(len(recipes), math.inf)  # seconds by itself, compile included
        self.groups: list[Group] = []
        self.group = np.full(len(recipes), NONE)
        self.rank = np.zeros(len(recipes), np.int64)  # position in the group's cutting order
        self.step_seconds, self.bytes = np.zeros((2, len(recipes)))
        for engine in engines:
            self._consider(engine)

    def _consider(self, engine: Engine) -> None:
        members = np.flatnonzero(accepted(engine, self._recipes, self._device))
        if not len(members):
            return
        request = Request("cpu", float(self._alone[members].max()))
        if self._device == CPU and not engine.devices(request).devices:
            return
        found = self._grouped(engine, members)
        gains = [own[cost.each_alone() < self._alone[own]] for _, own, cost in found]
        gaining = np.concatenate(gains)
        if len(gaining) < len(members):  # These may group better without the others.
            found = self._grouped(engine, np.sort(gaining)) if len(gaining) else []
        for group, own, cost in found:
            self.group[own], self.rank[own] = len(self.groups), np.arange(len(own))
            self._alone[own], self.bytes[own] = cost.each_alone(), cost.bytes + cost.scratch
            self.step_seconds[own] = cost.seconds / self._steps[own]
            self.groups.append(group)

    def _grouped(
        self, engine: Engine, members: Ints[MEMBERS]
    ) -> list[tuple[Group, Ints[MEMBERS], Cost]]:
        recipes, steps, device = self._recipes, self._steps[members], self._device
        recipes = recipes if len(members) == len(recipes) else recipes.take(members)
        return [
            (group, members[own], group.cost(recipes.take(own), steps[own], device))
            for group, own in engine.groups(recipes, self._data, device)
        ]


def accepted(engine: Engine, recipes: Recipes, device: Device) -> Mask[MEMBERS]:
    """Return a mask of the members that `engine` can train on `device`."""
    refusals = engine.refusals(recipes, device)
    return np.array([refusal is None for refusal in refusals])[recipes["architecture"]]


class Search(NamedTuple):
    devices: dict[Device, list[Engine]]  # the engines that offer each device
    why_none: dict[str, str]  # each engine's `Found.why_none`
    mendable: list[Engine]  # the engines that leave out a card for a reason that the user can mend

    @property
    def reasons(self) -> str:
        return "; ".join(dict.fromkeys(filter(None, self.why_none.values())))


def search(
    engines: list[Engine], request: Request, recipes: Recipes, data: Dataset, failed: Failed
) -> Search:
    """Collect the engines' GPUs. Once one has them all, ask only those that would get a member."""
    found, has_all = Search({}, {}, []), False
    for engine in engines:
        if has_all and not _would_gain(engine, found, recipes, data):
            continue
        answer = engine.devices(request)
        usable = [device for device in answer.devices if (engine.name, device) not in failed]
        for device in usable:  # Engines that share a card may disagree about its memory.
            known = next((known for known in found.devices if known == device), device)
            shared = replace(known, memory=min(known.memory, device.memory))
            found.devices[shared] = [*found.devices.pop(known, []), engine]
        has_all |= bool(usable) and usable == answer.devices and not answer.why_none
        found.why_none[engine.name] = answer.why_none
        found.mendable.extend([engine] * answer.is_mendable)
    return found


def _would_gain(engine: Engine, found: Search, recipes: Recipes, data: Dataset) -> bool:
    """Return whether `engine` would get a member on a device that earlier engines have found."""
    device, earlier = next(iter(found.devices.items()))
    trial = Assignment(recipes, data, device, [*earlier, engine])
    used = np.unique(trial.group[trial.group != NONE])
    return any(trial.groups[number].engine == engine.name for number in used)
