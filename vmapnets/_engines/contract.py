"""All that the rest of the package knows about an engine. `trainer.py` has the other half."""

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
    """What an engine is asked for. It need not offer a device that it cannot start in time."""

    kind: str  # "cpu" or "gpu"
    seconds: float  # that the work takes without this engine; infinite if it is needed
    by_name: bool = False  # the user chose this engine
    # Further seconds that count against a start which serves every later call too: those that the
    # CPU has trained alone so far, and those that it needs for its own start.
    credit: float = 0.0


class Found(NamedTuple):
    devices: list[Device]
    # For the plan, or for the error where a GPU was required. Beside devices: why one is left out.
    why_none: str = ""
    is_mendable: bool = False  # a card is there, and `why_none` tells the user how to get it used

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
    """Estimates. They need only rank the choices, since the queue corrects them as it goes.

    On the CPU they must not depend on the clock or on what is compiled already, so that the same
    call makes the same plan.
    """

    compile: float  # seconds, once for the group
    fixed: float  # seconds for each job, however few its members
    seconds: Floats[MEMBERS]  # that each member adds
    bytes: Floats[MEMBERS]  # of working memory for each member
    scratch: Floats[MEMBERS] | float = 0.0  # bytes that members use in turn: jobs need the largest
    # Where members run side by side: the seconds that each takes however few the others are.
    alone: Floats[MEMBERS] | None = None

    def with_the_slowest(self) -> "Cost":
        """With as much of the slowest member's time in `fixed` as the others do not cover."""
        if self.alone is None:
            return self
        return self._replace(fixed=max(self.fixed, self.alone.max() - self.seconds.sum()))

    def each_alone(self) -> Floats[MEMBERS]:
        """The seconds that each member would take in a job of its own, with all of the compile."""
        return self.compile + (self.fixed + self.seconds if self.alone is None else self.alone)


class Description(NamedTuple):
    reason: str  # why members would go here
    padded_to: tuple[int, ...] | None = None  # widths


class Group(Protocol):
    """A way in which some members can train together. It is hashable, and pickled for executors."""

    @property
    def engine(self) -> str: ...

    @property
    def grain(self) -> int:
        """Jobs are best cut at multiples of this many members."""

    @property
    def start_seconds(self) -> float:
        """How long its engine has yet to prepare on the CPU. It decides only if a GPU is tried."""

    def cost(
        self, recipes: Recipes, steps: Ints[MEMBERS] | Floats[MEMBERS], device: Device
    ) -> Cost:
        """Of taking these of its members so many steps further."""

    def describe(self, device: Device) -> Description: ...

    def start(self, device: Device, needs_test: bool) -> list[Startup]:
        """Begin whatever is slow and comes before the first job, and return at once.

        With `needs_test`, that includes the self-test of a card that has no verdict. The device
        gets no job until all that is returned has ended, and is left out if any of it raises.
        """

    def warm_up(self, members: int, data: Dataset, device: Device) -> None:
        """So many members are likely to come next: start what takes long, and return at once."""

    def open(self, job_spec: JobSpec) -> Trainer: ...


class Engine(Protocol):
    """Importing one must import none of JAX, Numba and CuPy."""

    @property
    def name(self) -> str: ...

    def devices(self, request: Request) -> Found: ...

    def refusals(self, recipes: Recipes, device: Device) -> list[str | None]:
        """For each of `recipes.architectures`, None or why not, as in "cannot run the loss 'x'".

        `device` may be any, also one that the user named. A reason that holds on every device
        comes before one such as "runs on the CPU only".
        """

    def groups(
        self, recipes: Recipes, data: Dataset, device: Device
    ) -> list[tuple[Group, Ints[MEMBERS]]]:
        """Every member in one group, each group's members in the order in which to cut jobs."""
