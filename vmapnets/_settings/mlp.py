"""The settings of one network."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NoReturn, Self

import numpy as np

from vmapnets._settings import checks

ACTIVATIONS = ("relu", "leaky_relu", "tanh", "sigmoid", "gelu", "silu")
LOSS_TASKS = {
    "mse": "regression",
    "mae": "regression",
    "huber": "regression",
    "gaussian": "regression",
    "cross_entropy": "classification",
    "binary_cross_entropy": "multilabel",
}
OPTIMIZERS = ("adamw", "adam", "sgd")

Function = Callable[..., Any]


@dataclass(frozen=True, slots=True, repr=False)
class MLP:
    """The settings of one network. Every field may differ within one call of `train`.

    Attributes:
        hidden: Widths of the hidden layers; an int is one layer and `()` a linear model.
        activation: "relu", "leaky_relu", "tanh", "sigmoid", "gelu" or "silu".
        dropout: The share of units dropped after each hidden layer, in training only.
        loss: "auto", "mse", "mae", "huber", "gaussian", "cross_entropy",
            "binary_cross_entropy", or for regression a JAX function
            `(outputs, targets) -> scalar` of one standardised row.
        optimizer: "adamw", "adam", "sgd", or a function of the learning rate that returns an
            Optax transformation.
        lr: The learning rate.
        schedule: "constant", or "cosine" to zero over the member's steps.
        betas: Adam's decay rates; ignored by SGD.
        momentum: SGD's momentum; ignored by Adam.
        weight_decay: On weights, not biases; decoupled in "adamw", else added to the gradient.
        clip_norm: A limit on the norm of this network's gradient.
        batch_size: Rows in a step; None is all of them.
        epochs: Passes over the training rows; 0 gives the initial weights.
        patience: Stop after this many epochs without a better validation loss, and keep the
            best epoch's weights. "auto" is 16 where there are validation rows. None trains
            every epoch and keeps the last weights.
        inputs: The columns of X that this network sees, by name or position.
        bootstrap: Train on one fixed resample of the training rows.
        seed: Decides initial weights, row order, dropout and the resample.
    """

    hidden: tuple[int, ...] = (64, 64)
    activation: str = "relu"
    dropout: float = 0.0
    loss: str | Function = "auto"
    optimizer: str | Function = "adamw"
    lr: float = 3e-3
    schedule: str = "constant"
    betas: tuple[float, float] = (0.9, 0.999)
    momentum: float = 0.0
    weight_decay: float = 0.0
    clip_norm: float | None = None
    batch_size: int | None = 64
    epochs: int = 200
    patience: int | str | None = "auto"
    inputs: tuple[str | int, ...] | None = None
    bootstrap: bool = False
    seed: int = 0

    def __new__(cls, *values: Any, **named: Any) -> Self:
        for name in named:
            check_name(name)
        return object.__new__(cls)

    def __post_init__(self) -> None:
        for name, check in CHECKS.items():
            value = getattr(self, name)
            if value is not DEFAULTS[name]:
                object.__setattr__(self, name, check(name, value))

    def __repr__(self) -> str:
        changed = [n for n in FIELDS if n == "hidden" or getattr(self, n) != DEFAULTS[n]]
        return f"MLP({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"


DEFAULTS = {field.name: field.default for field in fields(MLP)}
FIELDS = tuple(DEFAULTS)

# Help and completion would otherwise show the catch-all arguments of __new__.
MLP.__new__.__signature__ = inspect.signature(MLP.__init__)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class SavedFunction:
    """Stands for a user's function in a file, which holds its name and never its code."""

    name: str

    @classmethod
    def of(cls, function: Function) -> "SavedFunction":
        return function if isinstance(function, cls) else cls(function_name(function))

    def __call__(self, *args: object) -> NoReturn:
        raise ValueError(f"The function {self.name!r} was saved by name only and cannot be run.")


def function_name(function: Function) -> str:
    if isinstance(function, SavedFunction):
        return function.name
    if isinstance(function, partial):
        return function_name(function.func)
    return getattr(function, "__name__", type(function).__name__)


def from_checked(values: Iterable[Any]) -> MLP:
    """An MLP from values, in the order of FIELDS, that have each passed their check."""
    mlp = object.__new__(MLP)
    for name, value in zip(FIELDS, values, strict=True):
        object.__setattr__(mlp, name, value)
    return mlp


def check_name(name: object) -> None:
    if name not in DEFAULTS:
        synonyms = {"learning_rate": "lr", "random_state": "seed", "max_iter": "epochs"}
        hint = checks.suggest(synonyms.get(str(name), name), FIELDS)
        raise TypeError(f"MLP has no field {name!r}.{hint} Its fields are {', '.join(FIELDS)}.")


def _items(name: str, value: Any) -> list[Any]:
    if isinstance(value, set | frozenset | Mapping):
        raise TypeError(f"{name} must be in a definite order; got {value!r}. Pass a tuple.")
    if hasattr(value, "ndim"):
        return list(np.atleast_1d(value))
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _hidden(name: str, value: Any) -> tuple[int, ...]:
    return tuple(checks.integer(f"each width in {name}", width, 1) for width in _items(name, value))


def _betas(name: str, value: Any) -> tuple[float, ...]:
    betas = _items(name, value)
    if len(betas) != 2:
        raise ValueError(f"{name} must be two numbers, such as (0.9, 0.999); got {value!r}.")
    return tuple(checks.number(f"each of {name}", beta, below=1) for beta in betas)


def _inputs(name: str, value: Any) -> tuple[str | int, ...]:
    columns = tuple(
        str(c) if isinstance(c, str) else checks.integer(f"each position in {name}", c, -(2**31))
        for c in _items(name, value)
    )
    if not columns or len(set(columns)) < len(columns):
        raise ValueError(f"{name} must name one column or more, each once; got {value!r}.")
    return columns


def _patience(name: str, value: Any) -> int | str:
    if isinstance(value, str):
        return checks.choice(name, value, ["auto"])
    return checks.integer(name, value, 1)


def _name_or_function(name: str, value: Any, valid: Iterable[str]) -> str | Function:
    if callable(value):
        return value
    if hasattr(value, "init") and hasattr(value, "update"):
        raise TypeError(
            f"{name} must be a name or a function; got a finished Optax transformation. "
            "Pass optax.lion rather than optax.lion(1e-3), and set lr."
        )
    return checks.choice(name, value, valid)


def _or_none(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if value is None else check(name, value)


CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "hidden": _hidden,
    "activation": partial(checks.choice, valid=ACTIVATIONS),
    "dropout": partial(checks.number, below=1),
    "loss": partial(_name_or_function, valid=("auto", *LOSS_TASKS)),
    "optimizer": partial(_name_or_function, valid=OPTIMIZERS),
    "lr": checks.number,
    "schedule": partial(checks.choice, valid=("constant", "cosine")),
    "betas": _betas,
    "momentum": partial(checks.number, below=1),
    "weight_decay": checks.number,
    "clip_norm": _or_none(partial(checks.number, positive=True)),
    "batch_size": _or_none(partial(checks.integer, low=1)),
    "epochs": partial(checks.integer, low=0),
    "patience": _or_none(_patience),
    "inputs": _or_none(_inputs),
    "bootstrap": checks.flag,
    "seed": partial(checks.integer, low=0, high=2**63 - 1),
}
