"""Defines the interface between an engine and the rest of the package.

A *member* is one network that is being trained. The planner asks each `Engine` for its devices, and
has it sort members into `Group`s that can train together. A group estimates its `Cost`, is cut into
*jobs* of one worker each, and opens a `Trainer` for each job's `JobSpec`. The trainer trains in
*rounds* of a fraction of a second, evaluates ("judges") its members when asked, and returns a
`State` that any engine can continue. A learner instead gives it rows step by step, through a
`Feed`.
"""

import math
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, get_args

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._engines.startup import Startup
from vmapnets._model.vectors import Vectors
from vmapnets._rules.stopping import RUNNING, is_active
from vmapnets._state.recipes import Recipes
from vmapnets._state.state import State, copied, has_best
from vmapnets._util.arrays import EPOCHS, MEMBERS, OUTPUTS, ROWS, TARGETS, Floats, Ints, Mask, N
from vmapnets._util.checks import machine_memory, warn

if TYPE_CHECKING:
    import jax

TOO_LATE = "the CPU is done before a GPU could start and compile"
ALL_ROWS = 2**31 - 1
_SPARE_VALUES = 2**16  # unused values that a view may keep alive before it is copied instead

ERROR, RIGHT, LOSS = SUMS = range(3)  # see `Judged`

VectorName = Literal["weights", "best", "moments"]


@dataclass(frozen=True)
class Device:
    """A CPU or GPU. Devices of one kind and index are equal, so engines share a card."""

    kind: str  # "cpu" or "gpu"
    index: int | None = None  # None for the CPU's threads
    memory: float = field(default=math.inf, compare=False)  # bytes that members may use
    threads: int = field(default=1, compare=False)  # how many threads work on it at once
    handle: "jax.Device | None" = field(default=None, compare=False)  # JAX's device, if it is known

    @classmethod
    def of_jax(cls, handle: "jax.Device") -> "Device":
        memory = (handle.memory_stats() or {}).get("bytes_limit") or machine_memory()
        return cls(handle.platform, handle.id, memory, handle=handle)

    @property
    def name(self) -> str:
        return self.kind if self.index is None else f"{self.kind}:{self.index}"

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"


CPU = Device("cpu")
ANY_GPU = Device("gpu", 0)  # stands for a GPU in questions that come before one is found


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
    """Turn any error on a GPU but a lack of memory into Unusable, so that others take the work."""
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

    part: int  # TRAIN, SAMPLE, VALIDATION or TEST, of `_data/splits.py`
    most: int = ALL_ROWS
    wants_outputs: bool = False


class Judged(NamedTuple):
    """The result of evaluating members on some rows, with their best or else their last weights.

    `sums` holds three sums over the rows for each target, weighted by the sample weights and
    without missing targets. A sum that belongs to whole rows stands under the first target, with
    zeros under the others.

    - ERROR sums the squared error of the prediction in scaled units, or the log loss. If
      predictions lack the shape of y, it repeats LOSS.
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
    threads: int = 1  # of the CPU, which this job has to itself: see `Cost.spreads`

    def blaming(self) -> AbstractContextManager[None]:
        return blaming(self.engine, self.device)


class Batch(NamedTuple):
    """The rows of one step of a learner. An array with a leading axis has rows for each member.

    The arrays are contiguous and unscaled, and every class and level in them is within its range.
    """

    x: Floats  # (..., rows, columns of X), float32 or float64
    y: Floats  # (..., rows, columns of y), likewise
    weight: Floats | None  # (..., rows), float32
    mean_weight: Floats[MEMBERS] | float  # takes the place of the recipe's

    def take(self, members: Ints[MEMBERS]) -> "Batch":
        own: Iterator[tuple[Any, int]] = zip(self, (3, 3, 2, 1), strict=True)
        return Batch._make(array[members] if np.ndim(array) == n else array for array, n in own)


class Feed(Protocol):
    """Trains on rows that are passed in, and keeps the trainer's `progress` and `vectors` current.

    The trainer's members are paused, and have one batch, no best weights and no schedule. A step
    is like an epoch whose number is the member's count of updates, which gives dropout its keys.
    Target means are those of rows that are not trained on. Of `progress`, only `status` and
    `updates` mean anything afterwards.
    """

    def step(self, batch: Batch) -> Floats[MEMBERS]:
        """Step the members that are running. Return the mean losses, NaN for any that is not.

        Ctrl-C must not leave some members stepped and others not.
        """

    def outputs(self, x: Floats) -> Floats[MEMBERS, OUTPUTS, ROWS]:
        """Return the raw outputs for rows like `Batch.x`."""


class Trainer(ABC):
    """Trains the members of one job, in whatever layout and on whatever device its engine likes.

    Validation, early stopping and divergence are decided for each member inside a round, so the
    length of a round changes no result.
    """

    def __init__(self, job_spec: JobSpec) -> None:
        self.job_spec, self.recipes, self.data = job_spec, job_spec.recipes, job_spec.data
        self.start, self.signals = job_spec.state, job_spec.signals
        self.progress, self.judged_on = copied(job_spec.state.progress), job_spec.judged_on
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

    def pause_at(self, epochs: Ints[MEMBERS]) -> None:
        """Move the members' pauses, to no later than they were when the trainer was made."""
        self.recipes["pause_epoch"][:] = epochs

    def wait(self) -> None:  # noqa: B027
        """Bring `progress` and `losses` up to date, if `advance` has not."""

    @abstractmethod
    def judge(self, members: Ints[MEMBERS], rows: Rows) -> Judged: ...

    @abstractmethod
    def feed(self) -> Feed:
        """Return the means to train on given rows, in place of the data. `advance` is then over."""

    @abstractmethod
    def vectors(self, name: VectorName, final: bool) -> Vectors:
        """Return this column of the State. Unless `final`, later rounds must not overwrite it."""

    def state(self, final: bool) -> State:
        """Return a State that training can continue from.

        Its scores are still those of `start`, and its losses are those of the epochs since.
        """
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
            _leading(self.losses[0], epochs, final),
            _leading(self.losses[1], epochs * (self.recipes["val_rows"] > 0), final),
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


def _leading(matrix: Floats[MEMBERS, EPOCHS], counts: Ints[MEMBERS], final: bool) -> Vectors:
    """Return the first `counts` values of each row, copied if a view would waste much for good."""
    vectors = Vectors.within(matrix.reshape(-1), np.arange(len(matrix)) * matrix.shape[1], counts)
    is_wasteful = final and matrix.size > 2 * counts.sum() + _SPARE_VALUES
    return vectors.copy() if is_wasteful else vectors


class Request(NamedTuple):
    """A request for devices. An engine need not offer one that it cannot start in time."""

    kind: str  # "cpu" or "gpu"
    seconds: float  # how long the work takes without this engine; infinite if it is needed
    by_name: bool = False  # whether the user chose this engine
    # Starting a GPU serves later calls too, so these seconds also count towards repaying it: the
    # time that the CPU has trained alone so far, and the time that it needs for its own start.
    credit: float = 0.0


class Found(NamedTuple):
    """An engine's answer to a `Request`."""

    devices: list[Device]
    # Why there is no device, or why one is left out. The plan and error messages quote it.
    why_none: str = ""
    is_mendable: bool = False  # whether there is a card, and `why_none` tells how to get it used

    @classmethod
    def without_objections(cls, objections: dict[Device, str], request: Request) -> "Found":
        """Leave out the cards that failed a test. If the user named the engine, only warn."""
        said = list(dict.fromkeys(filter(None, objections.values())))
        if not request.by_name:
            usable = [device for device, objection in objections.items() if not objection]
            return cls(usable, "; ".join(said), bool(said))
        for objection in said:
            warn(f"Results may be wrong, since {objection}.")
        return cls(list(objections))


class Cost(NamedTuple):
    """A group's estimates of time and memory.

    The times need only rank the choices, since the queue corrects them as it goes. On the CPU they
    must not depend on the clock or on what is compiled, so that the same call makes the same plan.
    """

    compile: float  # seconds, once for the group
    fixed: float  # seconds for each job, however few its members
    seconds: Floats[MEMBERS]  # the time that each member adds to its job
    bytes: Floats[MEMBERS]  # the working memory of each member
    scratch: Floats[MEMBERS] | float = 0.0  # bytes that are reused, so a job needs only the largest
    # If members run side by side, these are the seconds that each takes even in a job by itself.
    alone: Floats[MEMBERS] | None = None
    spreads: bool = False  # whether a job can share its members among `JobSpec.threads` itself

    def with_the_slowest(self) -> "Cost":
        """Return a Cost whose `fixed` makes the job last at least as long as its slowest member."""
        if self.alone is None:
            return self
        return self._replace(fixed=max(self.fixed, self.alone.max() - self.seconds.sum()))

    def each_alone(self) -> Floats[MEMBERS]:
        """Return the seconds that each member takes in a job of its own, compile included."""
        return self.compile + (self.fixed + self.seconds if self.alone is None else self.alone)


class Description(NamedTuple):
    reason: str  # why members go to this group, as the printed plan says it
    padded_to: tuple[int, ...] | None = None  # the layer widths that they are padded to


class Group(Protocol):
    """One way for some members to train together. It must be hashable and picklable."""

    @property
    def engine(self) -> str: ...

    @property
    def grain(self) -> int:
        """The number of members at whose multiples jobs are best cut."""

    @property
    def start_seconds(self) -> float:
        """The time that the engine still needs to start on the CPU, which favours a GPU's start."""

    def cost(
        self, recipes: Recipes, steps: Ints[MEMBERS] | Floats[MEMBERS], device: Device
    ) -> Cost:
        """Estimate the cost of training each of these members for `steps` more steps."""

    def describe(self, device: Device) -> Description: ...

    def start(self, device: Device, needs_test: bool) -> list[Startup]:
        """Begin the slow preparations that must precede the first job, and return at once.

        With `needs_test`, they include the self-test if the card has no verdict yet. The device
        gets no job until all of them have ended, and is left out if one of them raises an error.
        """

    def warm_up(self, members: int, data: Dataset, device: Device) -> None:
        """Start compiling for a job of this many members that may come next. Do not wait."""

    def open(self, job_spec: JobSpec) -> Trainer: ...


class Engine(Protocol):
    """A backend that trains members. Importing one must not import JAX, Numba or CuPy."""

    @property
    def name(self) -> str: ...

    def devices(self, request: Request) -> Found: ...

    def refusals(self, recipes: Recipes, device: Device) -> list[str | None]:
        """Return why the engine cannot train each of `recipes.architectures`, or None if it can.

        A reason reads like "cannot run the loss 'x'". One that holds on every device takes priority
        over one such as "runs on the CPU only". `device` may be one that the engine never offered.
        """

    def groups(
        self, recipes: Recipes, data: Dataset, device: Device
    ) -> list[tuple[Group, Ints[MEMBERS]]]:
        """Put every member in one group, and list each group's in the order for cutting jobs."""
