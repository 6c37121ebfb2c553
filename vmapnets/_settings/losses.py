"""Checks the field `loss` of an MLP, and finds the LossSpec and the task that its value stands for."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from vmapnets._rules import losses
from vmapnets._rules.losses import LOSSES, LossName, LossSpec, TaskName
from vmapnets._settings.functions import Function, function_name
from vmapnets._util import checks

_MOST_LEVELS = 999  # Engines sort a row's outputs pair by pair.


@dataclass(frozen=True, init=False, repr=False)
class Quantiles:
    """The mean pinball loss, with an output for each level and target. Pass it as an MLP's `loss`.

    `levels` are up to 999 rising numbers between 0 and 1. `predict_quantiles` returns all the
    quantiles, sorted so that they never cross, and `predict` the one whose level is nearest 0.5.

    >>> mlp = vn.MLP(hidden=8, loss=vn.Quantiles([0.1, 0.5, 0.9]), epochs=5)
    >>> vn.train(mlp, X, y, progress=False).best().predict_quantiles(X).shape
    (100, 3)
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


def loss_of(setting: LossSetting, task: TaskName) -> LossSpec:
    if isinstance(setting, Quantiles):
        return losses.QUANTILES._replace(levels=setting.levels)
    if callable(setting):
        return losses.custom_loss(setting, task)
    return LOSSES[losses.DEFAULT_LOSSES[task] if setting == "auto" else setting]


def task_of_losses(settings: Collection[LossSetting], task: TaskName | None) -> TaskName | None:
    """Return the task that a call's losses imply. `task` is the one that was asked for, if any."""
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
