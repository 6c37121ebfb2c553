"""Lists of MLPs from a grid or a random search."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from vmapnets._settings import checks
from vmapnets._settings.mlp import CHECKS, DEFAULTS, MLP, check_name, from_checked

_TUPLE_FIELDS = ("hidden", "betas", "inputs")
_BYTES_PER_MLP = 200


def grid(**fields: Any) -> list[MLP]:
    """Every combination of the given fields; the last axis varies fastest.

    A list, range or array is an axis. Anything else, a tuple too, is one value.

    >>> grid(hidden=(8, 8), lr=[0.1, 0.01])
    [MLP(hidden=(8, 8), lr=0.1), MLP(hidden=(8, 8), lr=0.01)]
    """
    axes = {name: _axis(name, value) for name, value in fields.items()}
    _require_room(math.prod(map(_length, axes.values())))
    checked = [[CHECKS[name](name, value) for value in axis] for name, axis in axes.items()]
    return [_make(axes, values) for values in itertools.product(*checked)]


def sample(n: int, rng: int | np.random.Generator | None = 0, **fields: Any) -> list[MLP]:
    """`n` MLPs with each field drawn at random.

    A field is drawn from a list, a SciPy distribution or a function of a NumPy generator.
    Anything else is one value. A function given as `loss` or `optimizer` is that loss or
    optimizer; list several to draw among them.

    >>> len(sample(100, hidden=lambda rng: (rng.integers(8, 64),), lr=[0.1, 0.01]))
    100
    """
    _require_room(checks.integer("n", n, 1, 2**63))
    generator = np.random.default_rng(rng)
    draws = {name: _drawer(name, value) for name, value in fields.items()}
    return [
        _make(draws, [CHECKS[name](name, draw(generator)) for name, draw in draws.items()])
        for _ in range(n)
    ]


def _make(names: Iterable[str], values: Iterable[Any]) -> MLP:
    return from_checked((DEFAULTS | dict(zip(names, values, strict=True))).values())


def _require_room(count: int) -> None:
    way_out = "Use fewer values, or draw from the space with vn.sample."
    checks.require_memory(f"A list of {count:,} MLPs", count * _BYTES_PER_MLP, way_out)


def _length(axis: Any) -> int:
    """Like `len`, which overflows on a range of all 2**63 seeds."""
    if isinstance(axis, range):
        return max(0, -((axis.start - axis.stop) // axis.step))
    return len(axis)


def _axis(name: str, value: Any) -> Any:
    check_name(name)
    if isinstance(value, set | frozenset) or (
        isinstance(value, tuple) and name not in _TUPLE_FIELDS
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


def _drawer(name: str, value: Any) -> Callable[[np.random.Generator], Any]:
    axis = _axis(name, value)
    if hasattr(value, "rvs"):
        return lambda generator: value.rvs(random_state=generator)
    if hasattr(value, "icdf"):  # SciPy's newer random variables, such as scipy.stats.Uniform
        return lambda generator: value.sample(rng=generator)
    if callable(value) and name not in ("loss", "optimizer"):
        return value
    return lambda generator: axis[int(generator.integers(_length(axis)))]
