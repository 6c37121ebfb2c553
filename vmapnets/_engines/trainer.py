"""The base class of every engine's trainer, and the values that pass between it and the run.

A `Trainer` is made from a `JobSpec`. It trains the job's members in *rounds* of a fraction of a
second, evaluates ("judges") them when asked, and returns a `State` that any engine can continue.
"""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._engines.device import Device
from vmapnets._model.vectors import Vectors
from vmapnets._rules.stopping import RUNNING, is_active
from vmapnets._state.recipes import Recipes
from vmapnets._state.state import State, copied, has_best
from vmapnets._util.arrays import EPOCHS, MEMBERS, TARGETS, Floats, Ints, Mask, N

ALL_ROWS = 2**31 - 1
_SPARE_VALUES = 2**16  # unused values that a view may keep alive before it is copied instead

ERROR, RIGHT, LOSS = SUMS = range(3)  # see `Judged`

VectorName = Literal["weights", "best", "moments"]


class OutOfMemory(MemoryError):
    """The device cannot hold this many members at once."""

    def free_arrays(self) -> None:
        """Free what the failed attempt holds on the device, so that a smaller one can fit.

        From Python 3.12 on, the frames of an error that a context manager has translated are in a
        reference cycle, and would keep their arrays until the next garbage collection.
        """
        error: BaseException | None = self
        while error:
            traceback.clear_frames(error.__traceback__)
            error = error.__context__


class Unusable(Exception):
    """An engine cannot run on this device or, if none is given, anywhere in this process."""

    def __init__(self, engine: str, cause: str, device: Device | None = None) -> None:
        super().__init__(engine, cause, device and Device(device.kind, device.index))  # for pickle
        self.engine, self.cause, self.device = self.args

    def __str__(self) -> str:
        place = f"on {self.device.name}" if self.device else "here"
        return f"The {self.engine} engine cannot run {place}: {self.cause}"


@contextmanager
def blaming(engine: str, device: Device) -> Iterator[None]:
    """Turn any error of an engine on a GPU into Unusable, so that other devices take its work."""
    try:
        yield
    except Exception as error:
        if not device.is_gpu or isinstance(error, MemoryError):
            raise
        cause = error.cause if isinstance(error, Unusable) else f"{error_text(error)}."
        raise Unusable(engine, cause, device) from error


def error_text(error: BaseException) -> str:
    """Return the error's type and message on one line, to be quoted in a sentence."""
    words = (word for word in str(error).split() if word.strip("=-"))  # drops CuPy's dividers
    return f"{type(error).__name__}: {' '.join(words)}".rstrip(".: ")


@dataclass(frozen=True)
class Signals:
    """The channels between a running engine and its caller."""

    # The caller sets this to 1 to end a round early. It is an array so that kernels can watch it.
    stop: Ints[N] = field(default_factory=lambda: np.zeros(1, np.int32))
    # The engine enters this context while it compiles, and passes a few words for the user.
    compiling: Callable[[str], AbstractContextManager[object]] = nullcontext


class Rows(NamedTuple):
    """The rows to evaluate members on: at most `most` evenly spaced rows of a part of the split."""

    part: int  # an index of PARTS: the training, validation or test rows
    most: int = ALL_ROWS
    wants_outputs: bool = False


class Judged(NamedTuple):
    """The result of evaluating members on some rows, with their best or else their last weights.

    `sums` holds three sums over the rows for each target, weighted by the sample weights and
    without missing targets. A sum that belongs to whole rows is stored under the first target.

    - ERROR sums the squared error of the prediction in scaled units, or the log loss.
    - RIGHT counts the rows whose labels are all predicted correctly.
    - LOSS sums the member's loss, if that `is_judged`. A custom loss belongs to whole rows.

    Quantiles are sorted first, as they are for a prediction.
    """

    sums: Floats[MEMBERS, N, TARGETS]  # the middle axis is SUMS
    outputs: Vectors | None  # each member's raw outputs as (outputs, rows), if they were wanted


@dataclass(frozen=True)
class JobSpec:
    """Everything that an engine is given for a job. Members without weights have not begun."""

    engine: str
    recipes: Recipes
    state: State
    data: Dataset
    device: Device
    signals: Signals
    round_seconds: float
    # What the run will ask for once the members end. A GPU queues that work behind the last round.
    judged_on: list[Rows]
    keep: str

    def blaming(self) -> AbstractContextManager[None]:
        return blaming(self.engine, self.device)


class Trainer(ABC):
    """Trains the members of one job, in whatever layout and on whatever device its engine likes.

    Validation, early stopping and divergence are decided for each member inside a round, so the
    length of a round changes no result.
    """

    def __init__(self, job_spec: JobSpec) -> None:
        self.job_spec, self.recipes, self.data = job_spec, job_spec.recipes, job_spec.data
        self.start, self.signals = job_spec.state, job_spec.signals
        self.progress = copied(job_spec.state.progress)
        epochs = (self.recipes["pause_epoch"].astype(np.int64) - self.progress["epoch"]).max()
        # The engine fills this in. Its axes are (train or validation, member, epoch since `start`).
        self.losses = np.empty((2, len(self.progress), max(1, epochs)), np.float32)

    @property
    def active(self) -> Mask[MEMBERS]:
        """A mask of the members that have steps left before their end or their next pause."""
        progress = self.progress
        return is_active(progress["status"], progress["epoch"], self.recipes["pause_epoch"])

    @abstractmethod
    def advance(self) -> None:
        """Train the active members for one round, or queue that round on the device."""

    def wait(self) -> None:  # noqa: B027
        """Bring `progress` and `losses` up to date, if `advance` has not."""

    @abstractmethod
    def judge(self, members: Ints[MEMBERS], rows: Rows) -> Judged: ...

    @abstractmethod
    def vectors(self, name: VectorName, final: bool) -> Vectors:
        """Return this column of the State. Unless `final`, later rounds must not overwrite it."""

    def state(self, final: bool) -> State:
        """Return a State that training can continue from. Its scores are still those of `start`."""
        wanted = self.wanted_vectors(has_best(self.progress), self.progress["status"] == RUNNING)
        weights, best, moments = (
            self.vectors(name, final) if name in wanted else Vectors.empty(len(self.progress))
            for name in get_args(VectorName)
        )
        epochs = self.progress["epoch"].astype(np.int64) - self.start.progress["epoch"]
        state = State(
            copied(self.progress),
            self.start.scores,
            self.start.engine,
            self.start.device,
            self.start.fault,
            weights,
            best,
            moments,
            self.start.train_losses.followed_by(_leading(self.losses[0], epochs)),
            self._val_losses(epochs),
            self.start.held_out,
        )
        state.drop(~has_best(self.progress), "best")
        return state

    def wanted_vectors(self, has_best: Mask[MEMBERS], goes_on: Mask[MEMBERS]) -> list[VectorName]:
        """Return the State's columns that `keep` asks for, or that continued training needs."""
        best: list[VectorName] = ["best"] if has_best.any() else []
        if self.job_spec.keep == "all" or goes_on.any():
            return [*best, "weights", "moments"]
        if self.job_spec.keep == "weights":
            return best if has_best.all() else [*best, "weights"]
        return []

    def _val_losses(self, epochs: Ints[MEMBERS]) -> Vectors:
        validates, earlier = self.recipes["val_rows"] > 0, self.start.val_losses
        missing = (self.start.progress["epoch"] - earlier.lengths) * validates
        if missing.any():  # Some earlier epochs were trained without validation rows.
            nans = Vectors.packed(np.full(missing.sum(), np.nan, "f4"), missing)
            earlier = earlier.followed_by(nans)
        return earlier.followed_by(_leading(self.losses[1], epochs * validates))


def _leading(matrix: Floats[MEMBERS, EPOCHS], counts: Ints[MEMBERS]) -> Vectors:
    """Return the first `counts` values of each row, copied if a view would waste much memory."""
    vectors = Vectors.within(matrix.reshape(-1), np.arange(len(matrix)) * matrix.shape[1], counts)
    return vectors.copy() if matrix.size > 2 * counts.sum() + _SPARE_VALUES else vectors
