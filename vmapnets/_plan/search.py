"""Asks the engines for their GPUs, and starts no engine that no member would go to."""

import math
from typing import NamedTuple

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._engines.contract import Engine, Request
from vmapnets._engines.device import Device
from vmapnets._members.recipes import Recipes
from vmapnets._plan.assignment import NONE, Assignment


class Search(NamedTuple):
    devices: dict[Device, list[Engine]]  # each with the engines that have it
    why_none: dict[str, str]  # by engine, of those that were asked and have none

    @property
    def reasons(self) -> str:
        return "; ".join(dict.fromkeys(filter(None, self.why_none.values())))


def search(engines: list[Engine], request: Request, recipes: Recipes, data: Dataset) -> Search:
    found = Search({}, {})
    for engine in engines:
        if found.devices and not _would_gain(engine, found, recipes, data):
            continue
        answer = engine.devices(request)
        for device in answer.devices:
            found.devices.setdefault(device, []).append(engine)
        if not answer.devices:
            found.why_none[engine.name] = answer.why_none
    return found


def engines_for(named: Device, engines: list[Engine]) -> list[Engine]:
    """The last engine takes any device that the user names, and the others one that they offer."""
    *earlier, last = engines
    request = Request(named.kind, math.inf)
    return [*(engine for engine in earlier if named in engine.devices(request).devices), last]


def _would_gain(engine: Engine, found: Search, recipes: Recipes, data: Dataset) -> bool:
    """Whether it would get a member on a device that earlier engines have found."""
    device, earlier = next(iter(found.devices.items()))
    trial = Assignment(recipes, data, device, [*earlier, engine])
    used = np.unique(trial.group[trial.group != NONE])
    return any(trial.groups[number].engine == engine.name for number in used)
