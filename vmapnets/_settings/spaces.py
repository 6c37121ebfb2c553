"""Makes lists of MLPs for a grid search or a random search."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, TypeVar, Unpack

import numpy as np

from vmapnets._rules.activations import ActivationName
from vmapnets._rules.schedules import ScheduleName
from vmapnets._settings import mlp
from vmapnets._settings.functions import Function
from vmapnets._settings.losses import LossSetting
from vmapnets._settings.mlp import MLP, CategoriesName, NumbersName, OptimizerName
from vmapnets._settings.network import Network
from vmapnets._util import checks

_TUPLE_FIELDS = ("hidden", "betas", "inputs")
_BYTES_PER_MLP = 200

T = TypeVar("T")


class _Distribution(Protocol):
    def rvs(self, *args: Any, **named: Any) -> Any: ...


class _RandomVariable(Protocol):
    def icdf(self, *args: Any, **named: Any) -> Any: ...


# Only `sample` takes the last three kinds.
Axis: TypeAlias = (
    T | Iterable[T] | _Distribution | _RandomVariable | Callable[[np.random.Generator], object]
)


class Fields(TypedDict, total=False):
    """The fields of `MLP` as arguments of `grid` and `sample`, so that an editor completes them."""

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
    """Return an MLP for every combination of the given values. The last axis varies fastest.

    `fields` are fields of `MLP`. A list, range or array is an axis of the grid. Anything else is a
    single value, and so is a tuple.

    >>> vn.grid(hidden=(8, 8), lr=[0.1, 0.01])
    [MLP(hidden=(8, 8), lr=0.1), MLP(hidden=(8, 8), lr=0.01)]
    """
    axes = {name: _axis(name, value) for name, value in fields.items()}
    _require_memory_for(math.prod(map(_length, axes.values())))
    checked = [[mlp.CHECKS[name](name, value) for value in axis] for name, axis in axes.items()]
    return [_make(axes, values) for values in itertools.product(*checked)]


def sample(
    n: int,
    rng: int | np.random.Generator | None = 0,
    *,
    seeds: int | None = None,
    **fields: Unpack[Fields],
) -> list[MLP]:
    """Return MLPs whose fields are drawn at random.

    Args:
        n: The number of configurations to draw.
        rng: A seed or a NumPy generator. None gives different draws at each call.
        seeds: If given, each configuration comes this many times in a row, with seeds from 0.
        **fields: Fields of `MLP`. Each is drawn from a list, a SciPy distribution or a function of
            a NumPy generator, and anything else is a single value. A function given as `loss` or
            `optimizer` is that loss or optimizer, so list several to draw among them.

    >>> len(vn.sample(100, hidden=lambda rng: (rng.integers(8, 64),), lr=[0.1, 0.01], seeds=3))
    300
    """
    if seeds is not None and "seed" in fields:
        raise ValueError("Pass seeds, to repeat each configuration, or seed, but not both.")
    repeats = 1 if seeds is None else checks.integer("seeds", seeds, 1)
    _require_memory_for(checks.integer("n", n, 1, 2**63) * repeats)
    generator = np.random.default_rng(rng)
    draws = {name: _sampler(name, value) for name, value in fields.items()}
    drawn = (
        [mlp.CHECKS[name](name, draw(generator)) for name, draw in draws.items()] for _ in range(n)
    )
    if seeds is None:
        return [_make(draws, values) for values in drawn]
    return [_make([*draws, "seed"], [*values, seed]) for values in drawn for seed in range(repeats)]


def _make(names: Iterable[str], values: Iterable[object]) -> MLP:
    made = mlp.from_checked((mlp.DEFAULTS | dict(zip(names, values, strict=True))).values())
    mlp.check_layers(made)
    return made


def _require_memory_for(count: int) -> None:
    way_out = "Use fewer values, or draw from the space with vn.sample."
    checks.require_memory(f"A list of {count:,} MLPs", count * _BYTES_PER_MLP, way_out)


def _length(axis: Sized) -> int:
    """Return `len(axis)`, even for a range of all 2**63 seeds, on which `len` overflows."""
    if isinstance(axis, range):
        return max(0, -((axis.start - axis.stop) // axis.step))
    return len(axis)


def _axis(name: str, value: Any) -> Any:
    """Return the values that a field is to take, and refuse what could be meant in two ways."""
    mlp.check_name(name)
    is_stray_tuple = isinstance(value, tuple) and name not in (*_TUPLE_FIELDS, "init_scale")
    if isinstance(value, set | frozenset) or is_stray_tuple:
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


def _sampler(name: str, value: Any) -> Callable[[np.random.Generator], object]:
    axis = _axis(name, value)
    if hasattr(value, "rvs"):
        return lambda generator: value.rvs(random_state=generator)
    if hasattr(value, "icdf"):  # SciPy's newer random variables, such as scipy.stats.Uniform
        return lambda generator: value.sample(rng=generator)
    if callable(value) and name not in ("loss", "optimizer"):
        return value
    return lambda generator: axis[int(generator.integers(_length(axis)))]
