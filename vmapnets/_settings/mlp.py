"""Defines `MLP`, the settings of one network, and the check of each field."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

import numpy as np

from vmapnets._rules.activations import ACTIVATIONS, ActivationName
from vmapnets._rules.schedules import SCHEDULES, ScheduleName
from vmapnets._settings.functions import Function, SavedNetwork
from vmapnets._settings.losses import LossSetting, checked_loss
from vmapnets._settings.network import Network
from vmapnets._util import checks

OptimizerName = Literal["adamw", "adam", "sgd"]
NumbersName = Literal["standard", "robust", "bins"]
CategoriesName = Literal["one_hot", "target"]
LAYER_FIELDS = ("hidden", "activation", "dropout", "init_scale")  # A Network replaces these.
# Some fields count only if another field passes a test. Each entry is (field, other field, test).
CONDITIONS: list[tuple[str, str, Callable[[Any], bool]]] = [
    ("bins", "numbers", lambda numbers: numbers == "bins"),
    ("momentum", "optimizer", lambda optimizer: optimizer == "sgd"),
    ("betas", "optimizer", lambda optimizer: optimizer in ("adam", "adamw")),
    *((name, "hidden", bool) for name in ("activation", "dropout")),
    *((name, "network", lambda network: network is None) for name in LAYER_FIELDS),
]
MOST_BINS = 1000
_LARGEST_SCALE = 1e38  # so that the initial weights are finite in float32

if TYPE_CHECKING:

    class Widths:
        """Tells a type checker that a field takes an int or several, and holds a tuple."""

        def __get__(self, mlp: object, owner: type) -> tuple[int, ...]: ...
        def __set__(self, mlp: object, given: int | Iterable[int]) -> None: ...

else:
    Widths = tuple[int, ...]


@dataclass(frozen=True, slots=True, repr=False)
class MLP:
    """The settings of one network. Any field may differ between the MLPs of one call of `train`.

    An MLP is frozen and hashable, and its fields are checked when it is made.

    Attributes:
        hidden: The widths of the hidden layers. An int is one layer, and `()` a linear model.
            Weights start Glorot-uniform, and biases at zero.
        activation: "relu", "leaky_relu" (with a slope of 0.01), "tanh", "sigmoid", "gelu" (in its
            tanh form), "silu", "elu", "sine" or "identity".
        dropout: The share of units that are dropped after each hidden layer, in training only.
        loss: "auto", "mse", "mae", "huber", "gaussian", "poisson", "cross_entropy",
            "binary_cross_entropy", `vn.Quantiles(levels)`, a `vn.Loss`, or a JAX function of one
            row: `(outputs, targets) -> scalar` on scaled targets, or `(logits, label) -> scalar`.
        optimizer: "adamw", "adam", "sgd", or a function of the learning rate that returns an
            Optax transformation, such as `optax.lion`. A function trains on the stacked engine.
        lr: The learning rate.
        schedule: "constant", or "cosine", which takes the learning rate to zero over all the steps.
        betas: Adam's decay rates. Its epsilon is 1e-8. SGD ignores them.
        momentum: SGD's momentum. Adam ignores it.
        weight_decay: The decay of weights, but not of biases. It is decoupled in "adamw", and is
            otherwise added to the gradient.
        clip_norm: A limit on the norm of this network's gradient, or None for no limit.
        batch_size: The number of rows in a step, or None for all. A short last batch is used too.
        epochs: The number of passes over the training rows. 0 gives the initial weights.
        patience: Stop after this many epochs without a better validation loss, and keep the
            best epoch's weights, also if `epochs` ends first. "auto" is 16 where there are
            validation rows. None trains every epoch and keeps the last weights.
        inputs: The columns of X that this network reads, by name or position. None is all of them.
        bootstrap: Whether to train on one fixed resample of the training rows.
        seed: The seed of the initial weights, the order of the rows, dropout and the resample.
        init_scale: A factor on the initial weights: a number, or a tuple with one for each layer,
            the output layer included.
        warmup: The share of the steps, below 1, over which the learning rate rises linearly from
            zero. The schedule runs over the rest. Less than one step is no warm-up.
        numbers: How numeric columns become inputs. "standard" scales by mean and standard
            deviation. "robust" scales by median and quartiles, and bounds the result smoothly at
            ±3. "bins" makes an input for each quantile bin, which rises from 0 to 1 across the bin.
        bins: The most bins for a column, up to 1,000. It is ignored unless `numbers` is "bins".
        categories: "one_hot", or "target", which replaces a column of over 10 levels by each
            level's smoothed mean target. A training row's mean never includes that row.
        network: A `vn.Network`, in place of `hidden`, `activation`, `dropout` and `init_scale`.
            Setting one of those beside it is an error.

    >>> vn.MLP(hidden=32, activation="tanh", lr=0.01)
    MLP(hidden=(32,), activation='tanh', lr=0.01)
    """

    hidden: Widths = (64, 64)  # type: ignore[assignment]
    activation: ActivationName = "relu"
    dropout: float = 0.0
    loss: LossSetting = "auto"
    optimizer: OptimizerName | Function = "adamw"
    lr: float = 3e-3
    schedule: ScheduleName = "constant"
    betas: tuple[float, float] = (0.9, 0.999)
    momentum: float = 0.0
    weight_decay: float = 0.0
    clip_norm: float | None = None
    batch_size: int | None = 64
    epochs: int = 200
    patience: int | Literal["auto"] | None = "auto"
    inputs: Sequence[str | int] | None = None
    bootstrap: bool = False
    seed: int = 0
    init_scale: float | Sequence[float] = 1.0
    warmup: float = 0.0
    numbers: NumbersName = "standard"
    bins: int = 16
    categories: CategoriesName = "one_hot"
    network: Network | None = None

    if not TYPE_CHECKING:  # A type checker would take these for the arguments of MLP.

        def __new__(cls, *values: object, **named: object) -> Self:
            for name in named:
                check_name(name)
            return object.__new__(cls)

    def __post_init__(self) -> None:
        for name, check in CHECKS.items():
            value = getattr(self, name)
            if value is not DEFAULTS[name]:
                object.__setattr__(self, name, check(name, value))
        check_layers(self)

    def __repr__(self) -> str:
        first = "hidden" if self.network is None else "network"
        changed = dict.fromkeys([first, *(n for n in FIELDS if getattr(self, n) != DEFAULTS[n])])
        return f"MLP({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"


DEFAULTS = {field.name: field.default for field in fields(MLP)}
FIELDS = tuple(DEFAULTS)

# Help and completion would otherwise show the catch-all arguments of __new__.
MLP.__new__.__signature__ = inspect.signature(MLP.__init__)  # type: ignore[attr-defined]


def from_checked(values: Iterable[object]) -> MLP:
    """Make an MLP from values that have passed their checks, and are in the order of `FIELDS`."""
    mlp = object.__new__(MLP)
    for name, value in zip(FIELDS, values, strict=True):
        object.__setattr__(mlp, name, value)
    return mlp


def check_name(name: object) -> None:
    if name not in DEFAULTS:
        synonyms = {"learning_rate": "lr", "random_state": "seed", "max_iter": "epochs"}
        synonyms |= {"early_stopping": "patience"} | dict.fromkeys(["layers", "width"], "hidden")
        synonyms |= dict.fromkeys(["alpha", "l2"], "weight_decay")
        hint = checks.suggest(synonyms.get(str(name), name), FIELDS)
        raise TypeError(f"MLP has no field {name!r}.{hint} Its fields are {', '.join(FIELDS)}.")


def check_layers(mlp: MLP) -> None:
    hidden, init_scale = mlp.hidden, mlp.init_scale
    if mlp.network and (names := [n for n in LAYER_FIELDS if getattr(mlp, n) != DEFAULTS[n]]):
        raise ValueError(
            f"{' and '.join(names)} cannot be set beside network, which makes its own layers. To "
            "try both kinds, add two lists: vn.grid(hidden=...) + vn.grid(network=...)."
        )
    if isinstance(init_scale, tuple) and len(init_scale) != len(hidden) + 1:
        raise ValueError(
            f"init_scale must be a number, or have one for each layer and the output: "
            f"{len(hidden) + 1} for hidden={hidden}; got {init_scale}."
        )


def _hidden(name: str, value: object) -> tuple[int, ...]:
    widths = checks.items(name, value)
    return tuple(checks.integer(f"each width in {name}", width, 1) for width in widths)


def _betas(name: str, value: object) -> tuple[float, ...]:
    betas = checks.items(name, value)
    if len(betas) != 2:
        raise ValueError(f"{name} must be two numbers, such as (0.9, 0.999); got {value!r}.")
    return tuple(checks.number(f"each of {name}", beta, below=1) for beta in betas)


def _init_scale(name: str, value: Any) -> float | tuple[float, ...]:
    given = checks.items(name, value)
    scales = tuple(checks.number(name, scale, below=_LARGEST_SCALE) for scale in given)
    return scales if np.ndim(value) or isinstance(value, Iterator) else scales[0]


def _warmup(name: str, value: object) -> float:
    return checks.number(f"{name}, a share of the steps,", value, below=1)


def _inputs(name: str, value: object) -> tuple[str | int, ...]:
    columns = tuple(
        str(c) if isinstance(c, str) else checks.integer(f"each position in {name}", c, -(2**31))
        for c in checks.items(name, value)
    )
    if not columns or len(set(columns)) < len(columns):
        raise ValueError(f"{name} must name one column or more, each once; got {value!r}.")
    return columns


def _patience(name: str, value: object) -> int | str:
    if isinstance(value, str):
        return checks.choice(name, value, ["auto"])
    return checks.integer(name, value, 1)


def _optimizer(name: str, value: object) -> str | Function:
    if callable(value):
        return value
    if hasattr(value, "init") and hasattr(value, "update"):
        raise TypeError(
            f"{name} must be a name or a function; got a finished Optax transformation. "
            "Pass optax.lion rather than optax.lion(1e-3), and set lr."
        )
    return checks.choice(name, value, get_args(OptimizerName))


def _network(name: str, value: object) -> Network | SavedNetwork:
    if not isinstance(value, Network | SavedNetwork):
        raise TypeError(
            f"{name} must be None, vn.Network(init, apply), vn.Network.equinox(make) or "
            f"vn.Network.flax(make); got a {type(value).__name__}."
        )
    return value


def _or_none(check: Callable[[str, object], object]) -> Callable[[str, object], object]:
    return lambda name, value: None if value is None else check(name, value)


CHECKS: dict[str, Callable[[str, object], object]] = {
    "hidden": _hidden,
    "activation": partial(checks.choice, valid=ACTIVATIONS),
    "dropout": partial(checks.number, below=1),
    "loss": checked_loss,
    "optimizer": _optimizer,
    "lr": checks.number,
    "schedule": partial(checks.choice, valid=SCHEDULES),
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
    "init_scale": _init_scale,
    "warmup": _warmup,
    "numbers": partial(checks.choice, valid=get_args(NumbersName)),
    "bins": partial(checks.integer, low=1, high=MOST_BINS),
    "categories": partial(checks.choice, valid=get_args(CategoriesName)),
    "network": _or_none(_network),
}
