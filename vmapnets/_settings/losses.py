"""Defines `Quantiles` and `Loss`, and finds what the field `loss` of an MLP stands for."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from typing import Any, Literal, TypeGuard

from vmapnets._rules import losses
from vmapnets._rules.losses import LOSSES, LossKind, LossName, LossSpec, TaskName
from vmapnets._settings.functions import Function, SavedLoss, function_name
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


@dataclass(frozen=True, repr=False)
class Loss:
    """A custom loss with outputs of its own, such as a likelihood. Pass it as an MLP's `loss`.

    It is given y unscaled, and the columns of y may mean anything: a time and an event, a count and
    its exposure, or probabilities. A row in which any of them is missing is left out.

    Attributes:
        function: A JAX function `(outputs, y) -> scalar` of one row. Both arguments are vectors,
            even if they have a single value.
        outputs: The number of outputs. By default there is one for each column of y.
        predict: A JAX function from one row's outputs to what `predict` returns for that row. By
            default that is the outputs themselves. An Ensemble averages these predictions.
        name: What tables and files call the loss. By default it is the name of `function`.

    >>> import jax.numpy as jnp
    >>> def poisson(outputs, y):  # The columns of y are a count and its exposure.
    ...     return jnp.exp(outputs[0]) * y[1] - outputs[0] * y[0]
    >>> loss = vn.Loss(poisson, outputs=1, predict=lambda outputs: jnp.exp(outputs[0]))
    >>> counts = np.column_stack([np.arange(100) % 5, np.full(100, 2.0)])
    >>> study = vn.train(vn.MLP(hidden=8, loss=loss, epochs=5), X, counts, progress=False)
    >>> study.best().predict(X).shape
    (100,)
    """

    function: Callable[[Any, Any], Any]
    _: KW_ONLY
    outputs: int | None = None
    predict: Callable[[Any], Any] | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        checks.function("function", "(outputs, y) -> scalar", self.function)
        if self.predict is not None:
            checks.function("predict", "(outputs) -> prediction", self.predict)
        if not isinstance(self.name, str | None):
            raise TypeError(f"name must be text or None; got {self.name!r}.")
        outputs = None if self.outputs is None else checks.integer("outputs", self.outputs, 1)
        vars(self).update(outputs=outputs, name=self.name or function_name(self.function))

    def __call__(self, outputs: Any, y: Any) -> Any:
        """Return the loss of one row, from its `outputs` and its `y`."""
        return self.function(outputs, y)

    @property
    def __name__(self) -> str:
        return str(self.name)

    def __repr__(self) -> str:
        return f"Loss({self.name!r})"


LossSetting = Literal["auto"] | LossName | Quantiles | Loss | Function


def has_own_outputs(setting: object) -> TypeGuard[Loss | SavedLoss]:
    return isinstance(setting, Loss | SavedLoss)


def checked_loss(name: str, value: object) -> LossSetting:
    is_spelt_out = isinstance(value, str) and value.lower().startswith(("quantile", "pinball"))
    if value is Quantiles or is_spelt_out:
        raise ValueError(
            f"Quantiles need their levels: write {name}=vn.Quantiles([0.1, 0.5, 0.9])."
        )
    if value is Loss:
        raise ValueError(f"A Loss needs its function: write {name}=vn.Loss(function, outputs=...).")
    if isinstance(value, Quantiles) or callable(value):
        return value
    names: list[Literal["auto"] | LossName] = ["auto", *LOSSES]
    return checks.choice(name, value, names)


def loss_of(setting: LossSetting, task: TaskName) -> LossSpec:
    """The result lacks the sizes of a `Loss`, which `sized_loss` in `_model/` adds."""
    if isinstance(setting, Quantiles):
        return losses.QUANTILES._replace(levels=setting.levels)
    if callable(setting):
        link = losses.UNSCALED if has_own_outputs(setting) else losses.IDENTITY
        return LossSpec(task, LossKind.CUSTOM, setting, link, ranks=True)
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
    if task not in (None, "regression") and any(map(has_own_outputs, settings)):
        raise ValueError(
            f"A vn.Loss is given y as numbers, so it cannot be used for task={task!r}, or beside a "
            "loss for that task. Leave out task, and pass y as class numbers or probabilities."
        )
    for function in filter(callable, settings):
        if task == "multilabel":
            raise ValueError(
                f"A custom loss, such as {function_name(function)!r}, is for "
                "task='regression' or 'classification'; got task='multilabel'. "
                "For a loss over all the labels, use vn.Loss and leave out task."
            )
        return task or "regression"
    return task
