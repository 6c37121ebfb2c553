"""Names custom functions and scikit-learn's scorers, and defines their placeholders in a file.

This is the only file that reads the attributes of scorers, which are not public.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

Function = Callable[..., Any]


class Traced(NamedTuple):
    """What JAX found when it traced a function for arguments of one shape."""

    shape: tuple[int, ...]
    # A Network has three digests: for `init`, training and prediction. A Loss has the last two.
    digests: tuple[str, ...]
    # Only a Network has these. They describe its arrays, and give its outputs for fixed weights.
    paths: tuple[str, ...] = ()
    array_shapes: tuple[tuple[int, ...], ...] = ()
    probe: tuple[float, ...] = ()


@dataclass(frozen=True, repr=False)
class SavedFunction:
    """A placeholder for a custom function after loading, since a file never holds code."""

    name: str
    digest: str = ""  # of the Python code, for where traces cannot be compared
    traces: tuple[Traced, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "traces", tuple(Traced(*each) for each in self.traces))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.name, self.digest, tuple(map(tuple, self.traces)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def __call__(self, *args: object) -> NoReturn:
        raise ValueError(self.why_missing())

    def why_missing(self) -> str:
        return f"{self.name!r} was saved by name only. Pass it in vn.load(path, functions=[...])."

    def traced_for(self, shape: tuple[int, ...]) -> Traced | None:
        return next((each for each in self.traces if each.shape == shape), None)


class SavedNetwork(SavedFunction):
    """A placeholder for a `Network` after loading."""


@dataclass(frozen=True, repr=False)
class SavedLoss(SavedFunction):
    """A placeholder for a `Loss` after loading. It has the sizes that tables and weights need."""

    outputs: int | None = None
    shape: tuple[int, ...] | None = None  # that of what `predict` returns, or None without one

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (*super().__reduce__()[1], self.outputs, self.shape)

    @property
    def predict(self) -> Function | None:
        """A function that says what is missing, if the Loss had a `predict`."""
        return None if self.shape is None else self


def function_name(function: Function) -> str:
    if isinstance(function, SavedFunction):
        return function.name
    if isinstance(function, partial):
        return function_name(function.func)
    return getattr(function, "__name__", type(function).__name__)


def is_scorer(value: object) -> bool:
    return hasattr(value, "_score_func")


def function_of(scorer: Any) -> Function:
    return scorer._score_func


def name_of(scorer: Any) -> str:
    return "neg_" * (scorer._sign < 0) + function_name(scorer._score_func).strip("<>")


def description_of(scorer: Any) -> str:
    """Return the scorer's name with its arguments, as in "neg_mean_pinball_loss(alpha=0.9)"."""
    given = getattr(scorer._score_func, "keywords", {}) | scorer._kwargs  # a partial has keywords
    if scorer._response_method != "predict":
        given["response_method"] = scorer._response_method
    shown = {n: function_name(v) if callable(v) else repr(v) for n, v in sorted(given.items())}
    return f"{name_of(scorer)}({', '.join(f'{name}={text}' for name, text in shown.items())})"
