"""Asks the engines for their GPUs, and starts no engine that no member would go to."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._engines.contract import Engine, Request
from vmapnets._engines.device import Device
from vmapnets._engines.table import GENERAL
from vmapnets._run.planning.assignment import NONE, Assignment
from vmapnets._state.recipes import Recipes

# The engines that have failed in this run, each with its device, or with None for all devices.
Failed = frozenset[tuple[str, Device | None]]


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


def engines_for(
    named: Device, engines: list[Engine], by_name: bool, failed: Failed
) -> list[Engine]:
    """Return the engines that may use a device that the user named.

    Even an engine that is sure to have the device is asked, so that it can warn of a failed test.
    """
    request = Request(named.kind, math.inf, by_name)
    return [
        engine
        for engine in engines
        if (engine.name, named) not in failed
        and (named in engine.devices(request).devices or by_name or engine.name == GENERAL)
    ]


def _would_gain(engine: Engine, found: Search, recipes: Recipes, data: Dataset) -> bool:
    """Return whether `engine` would get a member on a device that earlier engines have found."""
    device, earlier = next(iter(found.devices.items()))
    trial = Assignment(recipes, data, device, [*earlier, engine])
    used = np.unique(trial.group[trial.group != NONE])
    return any(trial.groups[number].engine == engine.name for number in used)
