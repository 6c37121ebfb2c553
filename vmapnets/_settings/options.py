"""Defines `Halving` and `last`, the types of `train`'s arguments, and the records of them."""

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
    """The arguments of a call that decide its result. They are saved with the Study."""

    cv: bool
    folds: int
    paired: bool  # whether `mlps` was a mapping that gave each key its own MLP
    standardize: bool
    split_seed: int
    metric: str | None
    keep: Keep


class RunOptions(NamedTuple):
    """Where and how a call ran. `train_more` and `refit` reuse these, and files leave them out."""

    device: Devices = "auto"
    threads: int | None = None
    memory: int | None = None
    progress: bool = True
    engine: str = "auto"


@dataclass(frozen=True)
class Halving:
    """Successive halving, which stops the worse configurations early. Pass it as `prune=`.

    Only the best `1 / factor` of the configurations continue after `min_epochs` epochs, the same
    share of those after `factor` times as many epochs, and so on. They are compared on validation
    rows, within each key, target and fold.

    >>> mlps = vn.grid(hidden=8, lr=np.geomspace(1e-4, 0.1, 9), epochs=10)
    >>> study = vn.train(mlps, X, y, prune=vn.Halving(min_epochs=2, factor=3), progress=False)
    >>> sorted(study.table()["epochs_run"].tolist())
    [2, 2, 2, 2, 2, 2, 6, 6, 10]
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
    """The request for validation rows that `vn.last` returns."""

    fraction: float


def last(fraction: float) -> Last:
    """Validate on the last rows, as suits data in time order. Pass the result as `validation=`.

    `fraction` lies between 0 and 1, and is taken from the training rows of each key and fold.
    """
    return Last(checks.number("The fraction in vn.last", fraction, below=1, positive=True))


class SklearnSplitter(Protocol):
    """A cross-validation splitter, such as scikit-learn's `KFold`."""

    def split(self, X: Any, y: Any, groups: Any, /) -> Iterable[tuple[Data, Data]]: ...


class DaskClient(Protocol):
    def scatter(self, *args: Any, **named: Any) -> Any: ...


Validation = Literal["auto"] | float | Last | Data | tuple[Data, Data] | None
CrossValidation = int | SklearnSplitter | Iterable[tuple[Data, Data]] | None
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
