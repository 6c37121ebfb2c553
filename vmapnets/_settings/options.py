"""Defines `Halving`, `last`, `EACH` and `ALL`, the types of arguments, and records of them."""

import concurrent.futures
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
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
    independent: bool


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


class Per(Enum):
    """The two values of `per` that stand in for a key on every row.

    With `vn.EACH`, the data has a leading axis of datasets, and each dataset is a key. It may be an
    array, a list or a dict. With `vn.ALL`, every key predicts all the rows of X.

    >>> Xs, ys = X.reshape(4, 25, 4), y.reshape(4, 25)
    >>> best = vn.train(vn.MLP(epochs=5), Xs, ys, per=vn.EACH, progress=False).best()
    >>> best.predict(Xs, per=vn.EACH).shape, best.predict(X, per=vn.ALL).shape
    ((4, 25), (4, 100))
    """

    EACH = "EACH"
    ALL = "ALL"

    def __repr__(self) -> str:
        return f"vn.{self.name}"


EACH, ALL = Per.EACH, Per.ALL
Keys = Data | Per | None  # the type of the argument `per`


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
    """The arguments of a call that give its rows and split them.

    They are as the user passed them, until `_data/read/datasets.py` joins those of `vn.EACH`.
    """

    X: Any
    y: Any = None
    per: Any = None
    sample_weight: Any = None
    validation: Validation = None
    groups: Any = None
    cv: CrossValidation = None
