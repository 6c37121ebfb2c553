"""The small objects that arguments of `train` take, and those arguments once checked."""

import concurrent.futures
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from vmapnets._util import checks
from vmapnets._util.arrays import Data

Keep = Literal["all", "weights", "scores"]


class JaxDevice(Protocol):
    @property
    def platform(self) -> str: ...


OneDevice = Literal["auto", "cpu", "gpu"] | JaxDevice
Devices = OneDevice | Sequence[OneDevice]


class StudyOptions(NamedTuple):
    """The arguments of a call that decide its result. They are saved with it."""

    cv: bool
    folds: int
    paired: bool
    standardize: bool
    split_seed: int
    metric: str | None
    keep: Keep


class RunOptions(NamedTuple):
    """Where and how a call ran, which `train_more` and `refit` take over. Files leave them out."""

    device: Devices = "auto"
    threads: int | None = None
    memory: int | None = None
    progress: bool = True
    engine: str = "auto"


@dataclass(frozen=True)
class Halving:
    """Successive halving, for `prune=`.

    After `min_epochs`, then `factor` times as many, and so on, only the best `1 / factor` of the
    configurations go on, judged on validation rows within each problem and fold.
    """

    min_epochs: int = 5
    factor: float = 3

    def __post_init__(self) -> None:
        object.__setattr__(self, "min_epochs", checks.integer("min_epochs", self.min_epochs, 1))
        object.__setattr__(self, "factor", checks.number("factor", self.factor))
        if self.factor <= 1:
            raise ValueError(f"factor must be above 1; got {self.factor}.")


@dataclass(frozen=True)
class Last:
    """What `vn.last` returns."""

    fraction: float


def last(fraction: float) -> Last:
    """For `validation=`: the last `fraction` of each key's and fold's rows, in their order."""
    return Last(checks.number("The fraction in vn.last", fraction, below=1, positive=True))


class Splitter(Protocol):
    """Such as scikit-learn's `KFold`."""

    def split(self, X: Any, y: Any, groups: Any, /) -> Iterable[tuple[Data, Data]]: ...


class DaskClient(Protocol):
    def scatter(self, *args: Any, **named: Any) -> Any: ...


Validation = Literal["auto"] | float | Last | Data | tuple[Data, Data] | None
CrossValidation = int | Splitter | Iterable[tuple[Data, Data]] | None
Executor = concurrent.futures.Executor | DaskClient | None
Unknown = Literal["error", "nan"]


class DataArguments(NamedTuple):
    """The arguments of a call that give its rows and split them, as the user passed them."""

    X: Any
    y: Data
    per: Data | None = None
    sample_weight: Data | None = None
    validation: Validation = None
    groups: Data | None = None
    cv: CrossValidation = None
