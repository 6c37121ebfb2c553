"""Lists of MLPs from a grid or a random search."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, TypeVar, Unpack

import numpy as np

from vmapnets._rules.activations import ActivationName
from vmapnets._rules.schedules import ScheduleName
from vmapnets._settings.functions import Function
from vmapnets._settings.losses import LossSetting
from vmapnets._settings.mlp import (
    CHECKS,
    DEFAULTS,
    MLP,
    CategoriesName,
    NumbersName,
    OptimizerName,
    check_layers,
    check_name,
    from_checked,
)
from vmapnets._settings.network import Network
from vmapnets._util import checks
from vmapnets._util.checks import require_memory

_TUPLE_FIELDS = ("hidden", "betas", "inputs")
_BYTES_PER_MLP = 200

T = TypeVar("T")


class _Distribution(Protocol):
    def rvs(self, *args: Any, **named: Any) -> Any: ...


class _RandomVariable(Protocol):
    def icdf(self, *args: Any, **named: Any) -> Any: ...


# The last three are for `sample` alone.
Axis: TypeAlias = (
    T | Iterable[T] | _Distribution | _RandomVariable | Callable[[np.random.Generator], object]
)


class Fields(TypedDict, total=False):
    """Those of MLP, for an editor to complete."""

    hidden: Axis[int | Sequence[int]]
    activation: Axis[ActivationName]
    dropout: Axis[float]
    loss: Axis[LossSetting]
    optimizer: Axis[OptimizerName | Function]
    lr: Axis[float]
    schedule: Axis[ScheduleName]
    betas: Axis[tuple[float, float]]
    momentum: Axis[float]
    weight_decay: Axis[float]
    clip_norm: Axis[float | None]
    batch_size: Axis[int | None]
    epochs: Axis[int]
    patience: Axis[int | Literal["auto"] | None]
    inputs: Axis[Sequence[str | int] | None]
    bootstrap: Axis[bool]
    seed: Axis[int]
    init_scale: Axis[float | tuple[float, ...]]
    warmup: Axis[float]
    numbers: Axis[NumbersName]
    bins: Axis[int]
    categories: Axis[CategoriesName]
    network: Axis[Network | None]


def grid(**fields: Unpack[Fields]) -> list[MLP]:
    """Every combination of the given fields; the last axis varies fastest.

    A list, range or array is an axis. Anything else, a tuple too, is one value.

    >>> grid(hidden=(8, 8), lr=[0.1, 0.01])
    [MLP(hidden=(8, 8), lr=0.1), MLP(hidden=(8, 8), lr=0.01)]
    """
    axes = {name: _axis(name, value) for name, value in fields.items()}
    _require_room(math.prod(map(_length, axes.values())))
    checked = [[CHECKS[name](name, value) for value in axis] for name, axis in axes.items()]
    return [_make(axes, values) for values in itertools.product(*checked)]


def sample(
    n: int,
    rng: int | np.random.Generator | None = 0,
    *,
    seeds: int | None = None,
    **fields: Unpack[Fields],
) -> list[MLP]:
    """`n` MLPs with each field drawn at random.

    A field is drawn from a list, a SciPy distribution or a function of a NumPy generator.
    Anything else is one value. A function given as `loss` or `optimizer` is that loss or
    optimizer; list several to draw among them. With `seeds=3`, each of the `n` comes three times
    in a row, with the seeds 0, 1 and 2.

    >>> len(sample(100, hidden=lambda rng: (rng.integers(8, 64),), lr=[0.1, 0.01]))
    100
    """
    if seeds is not None and "seed" in fields:
        raise ValueError("Pass seeds, to repeat each configuration, or seed, but not both.")
    repeats = 1 if seeds is None else checks.integer("seeds", seeds, 1)
    _require_room(checks.integer("n", n, 1, 2**63) * repeats)
    generator = np.random.default_rng(rng)
    draws = {name: _drawer(name, value) for name, value in fields.items()}
    drawn = (
        [CHECKS[name](name, draw(generator)) for name, draw in draws.items()] for _ in range(n)
    )
    if seeds is None:
        return [_make(draws, values) for values in drawn]
    return [_make([*draws, "seed"], [*values, seed]) for values in drawn for seed in range(repeats)]


def _make(names: Iterable[str], values: Iterable[object]) -> MLP:
    mlp = from_checked((DEFAULTS | dict(zip(names, values, strict=True))).values())
    check_layers(mlp)
    return mlp


def _require_room(count: int) -> None:
    way_out = "Use fewer values, or draw from the space with vn.sample."
    require_memory(f"A list of {count:,} MLPs", count * _BYTES_PER_MLP, way_out)


def _length(axis: Sized) -> int:
    """Like `len`, which overflows on a range of all 2**63 seeds."""
    if isinstance(axis, range):
        return max(0, -((axis.start - axis.stop) // axis.step))
    return len(axis)


def _axis(name: str, value: Any) -> Any:
    check_name(name)
    if isinstance(value, set | frozenset) or (
        isinstance(value, tuple) and name not in (*_TUPLE_FIELDS, "init_scale")
    ):
        raise TypeError(
            f"{name} must be one value, or a list, range or array of them; got {value!r}. "
            f"Write {name}={list(value)}."
        )
    if isinstance(value, Iterator):
        value = list(value)
    if not isinstance(value, list | range) and not getattr(value, "ndim", 0):
        return [value]
    if not _length(value):
        raise ValueError(f"{name} must have at least one value; got {value!r}.")
    if not isinstance(value, list | range):
        value = np.asarray(value)
    if name in _TUPLE_FIELDS and (isinstance(value, range) or all(map(np.isscalar, value))):
        items = [item.item() if isinstance(item, np.generic) else item for item in value[:100]]
        several = [tuple(items), ...] if name == "betas" else [(item,) for item in items]
        raise ValueError(
            f"{name}={items} is ambiguous. Write {name}={tuple(items)} for one value, or "
            f"{name}={str(several).replace('Ellipsis', '...')} for several to choose from."
        )
    return value


def _drawer(name: str, value: Any) -> Callable[[np.random.Generator], object]:
    axis = _axis(name, value)
    if hasattr(value, "rvs"):
        return lambda generator: value.rvs(random_state=generator)
    if hasattr(value, "icdf"):  # SciPy's newer random variables, such as scipy.stats.Uniform
        return lambda generator: value.sample(rng=generator)
    if callable(value) and name not in ("loss", "optimizer"):
        return value
    return lambda generator: axis[int(generator.integers(_length(axis)))]
