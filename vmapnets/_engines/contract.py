"""The interface through which the planner uses an engine. `trainer.py` has the training half.

A *member* is one network that is being trained. The planner asks each `Engine` for its devices, and
has it sort members into `Group`s that can train together. A group estimates its `Cost`, is cut into
*jobs* of one worker each, and opens a `Trainer` for every job.
"""

from typing import NamedTuple, Protocol

from vmapnets._data.dataset import Dataset
from vmapnets._engines.device import Device
from vmapnets._engines.startup import Startup
from vmapnets._engines.trainer import JobSpec, Trainer
from vmapnets._state.recipes import Recipes
from vmapnets._util.arrays import MEMBERS, Floats, Ints
from vmapnets._util.checks import warn

TOO_LATE = "the CPU is done before a GPU could start and compile"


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
