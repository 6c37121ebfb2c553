"""What the field `loss` may hold, and the Loss that each value stands for."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from vmapnets._rules.losses import (
    DEFAULT_LOSSES,
    LOSSES,
    QUANTILES,
    Loss,
    LossName,
    TaskName,
    custom_loss,
)
from vmapnets._settings.functions import Function, function_name
from vmapnets._util import checks

_MOST_LEVELS = 999  # engines sort a row's outputs pair by pair


@dataclass(frozen=True, init=False, repr=False)
class Quantiles:
    """For `loss=`: an output for each level and target, trained on the mean pinball loss.

    `levels` rise, and lie between 0 and 1. `predict_quantiles` gives all of them, sorted so that
    they never cross, and `predict` the one nearest 0.5.
    """

    levels: tuple[float, ...]

    def __init__(self, levels: float | Iterable[float]) -> None:
        name = "each level of Quantiles, such as 0.9 for 90%,"
        given = checks.items("The levels of Quantiles", levels)
        if not 1 <= len(given) <= _MOST_LEVELS:
            raise ValueError(f"Quantiles takes 1 to {_MOST_LEVELS} levels; got {len(given):,}.")
        found = tuple(checks.number(name, level, below=1, positive=True) for level in given)
        if any(low >= high for low, high in pairwise(found)):
            raise ValueError(
                f"The levels of Quantiles must rise, with each once; got {list(found)}. "
                f"Write {sorted(set(found))}."
            )
        object.__setattr__(self, "levels", found)

    def __repr__(self) -> str:
        return f"Quantiles({list(self.levels)})"


LossSetting = Literal["auto"] | LossName | Quantiles | Function


def checked_loss(name: str, value: object) -> LossSetting:
    is_spelt_out = isinstance(value, str) and value.lower().startswith(("quantile", "pinball"))
    if value is Quantiles or is_spelt_out:
        raise ValueError(
            f"Quantiles need their levels: write {name}=vn.Quantiles([0.1, 0.5, 0.9])."
        )
    if isinstance(value, Quantiles) or callable(value):
        return value
    names: list[Literal["auto"] | LossName] = ["auto", *LOSSES]
    return checks.choice(name, value, names)


def loss_of(setting: LossSetting, task: TaskName) -> Loss:
    if isinstance(setting, Quantiles):
        return QUANTILES._replace(levels=setting.levels)
    if callable(setting):
        return custom_loss(setting, task)
    return LOSSES[DEFAULT_LOSSES[task] if setting == "auto" else setting]


def task_of_losses(settings: Collection[LossSetting], task: TaskName | None) -> TaskName | None:
    """The task that these losses of one call settle, given the one that was asked for, if any."""
    if len(settings) > 1 and any(isinstance(setting, Quantiles) for setting in settings):
        raise ValueError(
            "Quantiles cannot share a call with other losses or levels, which predict other "
            f"things; got {checks.some(settings)}. Make a call for each."
        )
    named = {loss_of(s, "regression").task: s for s in settings if s != "auto" and not callable(s)}
    if len(named) > 1:
        raise ValueError(
            f"The losses of one call must be for one task; got {checks.some(named.values())}. "
            "Make a call for each task."
        )
    for implied, setting in named.items():
        if task not in (None, implied):
            raise ValueError(f"loss={setting!r} is for task={implied!r}; got task={task!r}.")
        task = implied
    for function in filter(callable, settings):
        if task == "multilabel":
            raise ValueError(
                f"A loss of your own, such as {function_name(function)!r}, is for "
                "task='regression' or 'classification'; got task='multilabel'. "
                "Train on each column of labels in a call of its own."
            )
        return task or "regression"
    return task
