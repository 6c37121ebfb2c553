"""Finds the devices, assigns each member an engine on each of them, and cuts members into jobs."""

import math
from dataclasses import replace

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._engines.contract import ANY_GPU, CPU, Device, Engine, Request, Unusable
from vmapnets._engines.table import ENGINES, GENERAL, runs_on_the_cpu
from vmapnets._run.planning import idle_gpu, queue
from vmapnets._run.planning.assignment import NONE, Assignment, Failed, Search, accepted, search
from vmapnets._run.planning.hardware import Hardware, Worker
from vmapnets._run.planning.idle_gpu import Notice
from vmapnets._run.planning.queue import Job, Offer
from vmapnets._state.recipes import Recipes
from vmapnets._util.arrays import MEMBERS, Floats, Ints
from vmapnets._util.checks import require_memory, size_text
from vmapnets._util.grouping import groups

_USABLE_SHARE = 0.8  # of a device's memory; its libraries and programs need some too
_PIECES_PER_WORKER = 8  # small enough for workers of unknown speeds to finish a group together
# Work that takes each thread less than this stays one job, since every job costs time in Python.
_SHORT_SECONDS = 0.5


class EngineError(RuntimeError, ValueError):
    """An engine has failed, and nothing else that the call allows can take its work.

    Programs may catch it as either of its bases.
    """


class Planner:
    """The plan of a run: its devices, and each member's engine and group on each device.

    These are settled once, so that neither pruning nor a restart changes how a member rounds.
    """

    def __init__(
        self,
        recipes: Recipes,
        data: Dataset,
        hardware: Hardware,
        engine: str,
        scoring_bytes: float = 0,
        failed: Failed = frozenset(),
    ) -> None:
        """Make the plan. `scoring_bytes` is the memory that each CPU thread keeps for scoring."""
        self.recipes, self.hardware, self.forced = recipes, hardware, engine
        allowed = ENGINES.values() if engine == "auto" else [ENGINES[engine]]
        self.engines = [each for each in allowed if (each.name, None) not in failed]
        if not self.engines:
            raise ValueError("No engine is left.")
        self.scoring_bytes, self._failed = scoring_bytes, failed
        self.advice: Notice | None = None  # how the user could get an idle card to help
        self.waits_for_gpu = False  # whether the CPU's time counts towards starting one
        self.no_gpu = ""  # why no GPU is used, if there may be one
        self._passed_over: dict[str, str] = {}  # why each engine leaves a GPU out
        self._require_an_engine()
        self._require_scoring_memory()
        # The CPU comes first if it takes part. Each key has the memory that its worker may use.
        self.assignments: dict[Device, Assignment] = {}
        if hardware.cpu:
            self._add_cpu(data)
        for device, engines in self._find_devices(data).items():
            self._add_device(device, engines, data)
        self._require_members_to_fit()
        self.step_seconds = self._on_first_device("step_seconds")

    @property
    def devices(self) -> list[Device]:
        """The devices other than the CPU's threads."""
        return [device for device in self.assignments if device != CPU]

    @property
    def needs_tests(self) -> bool:
        """Whether engines must pass a self-test on a card. One that the user named need not."""
        return self.forced == "auto"

    def without(self, failure: Unusable, data: Dataset) -> tuple["Planner", Notice]:
        """Return a plan for what is left, and a warning. Raise if that cannot train everyone."""
        hardware, failed = self.hardware, self._failed | {(failure.engine, failure.device)}
        if hardware.cpu and hardware.gpus == "required":
            hardware = replace(hardware, gpus="if useful")
        try:
            if failed == self._failed:  # It failed in an executor's worker, which plans for itself.
                raise failure
            plan = Planner(self.recipes, data, hardware, self.forced, self.scoring_bytes, failed)
        except (ValueError, RuntimeError, MemoryError, Unusable):
            raise EngineError(str(failure)) from failure
        message = f"{failure} Training continues without it, and may be slower."
        return plan, Notice(failure.engine, message)

    def why_not(self, engine: Engine, member: Ints[MEMBERS]) -> str:
        """Return why `engine` does not train this one member on a GPU, or "" if it has not said."""
        if refusal := engine.refusals(self.recipes.take(member), ANY_GPU)[0]:
            return f"the {engine.name} engine {refusal}"
        return self._passed_over.get(engine.name, "")

    def workers(self) -> list[Worker]:
        return [
            Worker(device, device in self.hardware.named)
            for device in sorted(self.assignments, key=lambda device: device == CPU)
            for _ in range(device.threads if device == CPU else 1)
        ]

    def jobs(self, members: Ints[MEMBERS], steps: Ints[MEMBERS], slots: int) -> list[Job]:
        """Return jobs for `members`, which have `steps` left, to be shared by `slots` workers.

        The jobs that gain most from a GPU come first, and those that threads start on come last.
        """
        left = np.zeros(len(self.recipes))
        left[members] = np.maximum(steps, 1)
        total = float(left @ self.step_seconds)
        ways = {device: self._worthwhile_groups(device, left) for device in self.assignments}
        for_devices, for_threads = [], []
        for indices in groups(*(way[members] for way in ways.values())):
            whole = self._whole_job(members[indices], ways, left)
            is_all = len(indices) == len(members) and not self.hardware.has_executor
            cuts = self._cut(whole, total, slots, is_all)
            pieces = [whole] if len(cuts) == 1 else list(map(whole.part, cuts))
            if list(whole.offers) != [CPU]:
                for_devices.append((-_speedup(whole), pieces))
                continue
            # Threads begin on different compiles, and then take the longest jobs first.
            compiles = whole.offers[CPU].cost.compile > 0
            for rank, job in enumerate(pieces):
                for_threads.append(((compiles and rank == 0, job.offers[CPU].seconds), job))
        for_devices.sort(key=lambda pair: pair[0])
        for_threads.sort(key=lambda pair: pair[0])
        return [job for _, part in for_devices for job in part] + [job for _, job in for_threads]

    def _require_an_engine(self) -> None:
        """Raise ValueError, before any device is opened, if no engine takes some member."""
        hardware, recipes = self.hardware, self.recipes
        devices = [CPU] * hardware.cpu + [*hardware.named] + [ANY_GPU] * (hardware.gpus != "no")
        lacking = np.ones(len(recipes), bool)
        for device in devices:
            for engine in self.engines:
                lacking &= ~accepted(engine, recipes, device)
                if not lacking.any():
                    return
        engine, member = self.engines[0], recipes.take(np.flatnonzero(lacking)[:1])
        refusals = {e.name: e.refusals(member, devices[0])[0] for e in self.engines}
        if len(self.engines) > 1:
            reasons = "; ".join(f"the {name} one {refusal}" for name, refusal in refusals.items())
            raise ValueError(f"No engine can train every member: {reasons}.")
        has_device = any(accepted(engine, member, device)[0] for device in (CPU, ANY_GPU))
        culprit = "device" if has_device else "engine"
        raise ValueError(f"engine={engine.name!r} {refusals[engine.name]}. Pass {culprit}='auto'.")

    def _require_scoring_memory(self) -> None:
        what = "metric takes all of a member's predictions at once, which"
        way_out = "Leave out metric, or score on fewer rows."
        require_memory(what, self.scoring_bytes, way_out)
        if self.scoring_bytes >= self.hardware.memory:
            raise MemoryError(
                f"{what} would take about {size_text(self.scoring_bytes)}, and memory allows "
                f"{size_text(self.hardware.memory)}. {way_out}"
            )

    def _add_cpu(self, data: Dataset) -> None:
        """Add the CPU, with fewer threads than were asked for if the largest member needs that."""
        threads, memory = self.hardware.threads, self.hardware.memory
        device = replace(CPU, memory=memory / threads, threads=threads)
        assignment = Assignment(self.recipes, data, device, self.engines)
        if (assignment.group != NONE).any():
            largest = max(1.0, assignment.bytes.max()) + self.scoring_bytes
            way_out = "Use a smaller network or batch_size."
            require_memory("One member in training", largest, way_out)
            threads = int(np.clip(memory / largest, 1, threads))
            free = memory / threads - self.scoring_bytes
            self.assignments[replace(CPU, memory=free, threads=threads)] = assignment

    def _find_devices(self, data: Dataset) -> dict[Device, list[Engine]]:
        """Return each device with its engines. Start optional GPUs only if they may help."""
        gpus, by_name, failed = self.hardware.gpus, self.forced != "auto", self._failed
        named = {device: self._engines_for(device, by_name) for device in self.hardware.named}
        able = [e for e in self.engines if accepted(e, self.recipes, ANY_GPU).any()]
        if gpus == "no" or not (able or gpus == "required"):
            return named
        seconds = math.inf if gpus == "required" else self._cpu_seconds()
        if gpus == "elsewhere":
            # Jobs are cut for a GPU only where they must run on one, and then for an engine that
            # every worker has.
            sure = [engine for engine in able if engine.name == GENERAL] or able
            return {ANY_GPU: sure} if seconds == math.inf else {}
        counts = idle_gpu.LEAST_CALL_SECONDS <= seconds < math.inf
        earlier = idle_gpu.seconds() if counts else 0.0
        request = Request("gpu", seconds, by_name, earlier + self._cpu_start_seconds() * counts)
        found = search(able or list(ENGINES.values()), request, self.recipes, data, failed)
        self.waits_for_gpu = counts and not found.devices
        if found.mendable and seconds + earlier >= idle_gpu.WORTH_A_WARNING:
            self.advice = self._advice(found)
        self._passed_over = found.why_none
        if not found.devices:
            self.no_gpu = found.reasons
            self._require_no_need_of_a_gpu(seconds)
        return named | {d: e for d, e in found.devices.items() if able and d not in named}

    def _engines_for(self, named: Device, by_name: bool) -> list[Engine]:
        """Return the engines that may use a device that the user named."""
        request = Request(named.kind, math.inf, by_name)
        # Even an engine that is sure to have the device is asked, so that it warns of failed tests.
        left = [e for e in self.engines if (e.name, named) not in self._failed]
        return [
            e for e in left if named in e.devices(request).devices or by_name or e.name == GENERAL
        ]

    def _advice(self, found: Search) -> Notice | None:
        """Name the engines that the user can mend, and that would take members that lack a GPU."""
        lacking = np.ones(len(self.recipes), bool)
        for engine in {e.name: e for own in found.devices.values() for e in own}.values():
            lacking &= ~accepted(engine, self.recipes, ANY_GPU)
        helpful = (e for e in found.mendable if accepted(e, self.recipes, ANY_GPU)[lacking].any())
        if not (names := [engine.name for engine in helpful]):
            return None
        causes = ". Also, ".join(found.why_none[name] for name in names)
        return Notice(
            names[0],
            f"A GPU could speed this up, but {causes}. Pass device='cpu' to train on the CPU "
            "without this warning.",
        )

    def _require_no_need_of_a_gpu(self, cpu_seconds: float) -> None:
        if self.hardware.gpus == "required":
            raise RuntimeError(
                f"device='gpu', but {self.no_gpu}. To use whatever there is, pass device='auto'."
            )
        if cpu_seconds == math.inf:
            raise RuntimeError(
                f"engine={self.forced!r} needs a GPU, but {self.no_gpu}. Pass engine='auto'."
            )

    def _cpu_seconds(self) -> float:
        cpu = self.assignments.get(CPU)
        if cpu is None or (cpu.group == NONE).any():
            return math.inf
        return float(self.recipes.planned_steps() @ cpu.step_seconds) / self.hardware.threads

    def _cpu_start_seconds(self) -> float:
        cpu = self.assignments.get(CPU)
        return max(group.start_seconds for group in cpu.groups) if cpu else 0.0

    def _add_device(self, device: Device, engines: list[Engine], data: Dataset) -> None:
        free = _USABLE_SHARE * min(device.memory, self.hardware.memory) - data.nbytes
        if free <= 0:
            self.no_gpu = f"the data ({size_text(data.nbytes)}) is too large for {device.name}"
            return
        device = replace(device, memory=free, threads=1 if device.is_gpu else self.hardware.threads)
        assignment = Assignment(self.recipes, data, device, engines)
        if (assignment.group != NONE).any():
            self.assignments[device] = assignment

    def _require_members_to_fit(self) -> None:
        has_way, fits = np.zeros((2, len(self.recipes)), bool)
        for device, assignment in self.assignments.items():
            has_way |= assignment.group != NONE
            fits |= (assignment.group != NONE) & (assignment.bytes <= device.memory)
        if not has_way.all() and not self.no_gpu:
            raise ValueError(self._why_no_device(np.flatnonzero(~has_way)[:1]))
        if not has_way.all():
            engine = "" if runs_on_the_cpu(self.forced) else " and engine='auto'"
            raise MemoryError(
                f"The data must fit on the device, but {self.no_gpu}. Raise memory if it is "
                f"set, or pass device='auto'{engine}, with which the CPU reads it where it is."
            )
        if not fits.all():
            need = self._on_first_device("bytes")[~fits].max()
            free = max(device.memory for device in self.assignments)
            raise MemoryError(
                f"One member needs about {size_text(need)} of working memory, and there is "
                f"{size_text(free)}. Raise memory, or use a smaller network or batch_size."
            )

    def _why_no_device(self, member: Ints[MEMBERS]) -> str:
        reasons = [self.why_not(e, member) for e in self.engines if e.name in self._passed_over]
        why = f": {'; '.join(filter(None, reasons))}" if any(reasons) else ""
        return (
            f"No device that was asked for can train member {member[0]}{why}. Pass device='auto'."
        )

    def _on_first_device(self, name: str) -> Floats[MEMBERS]:
        """Return a column of the assignments, from the first device that takes each member."""
        values = np.zeros(len(self.recipes))
        for assignment in reversed(self.assignments.values()):
            values = np.where(assignment.group != NONE, getattr(assignment, name), values)
        return values

    def _worthwhile_groups(self, device: Device, left: Floats[MEMBERS]) -> Ints[MEMBERS]:
        """Return each member's group on `device`, or NONE if it does not fit or a thread wins."""
        assignment, cpu = self.assignments[device], self.assignments.get(CPU)
        way = np.where(assignment.bytes <= device.memory, assignment.group, NONE)
        if device == CPU or cpu is None or device in self.hardware.named:
            return way
        on_cpu = self._worthwhile_groups(CPU, left)
        for number, group in enumerate(assignment.groups):
            own = np.flatnonzero((way == number) & (left > 0))
            if len(own) and (on_cpu[own] != NONE).all():
                cost = group.cost(self.recipes.take(own), left[own], device)
                cpu_group = cpu.groups[on_cpu[own[0]]]
                first = cpu_group.cost(self.recipes.take(own[:1]), left[own[:1]], CPU)
                thread = first.compile + left[own] @ cpu.step_seconds[own]
                if thread < cost.compile + cost.fixed + cost.seconds.sum():
                    way[own] = NONE
        return way

    def _whole_job(
        self, members: Ints[MEMBERS], ways: dict[Device, Ints[MEMBERS]], left: Floats[MEMBERS]
    ) -> Job:
        """Return one job for members that share a group on every device."""
        numbers = {d: way[members[0]] for d, way in ways.items() if way[members[0]] != NONE}
        home = self.assignments[next(iter(numbers))]
        members = members[np.argsort(home.rank[members], kind="stable")]
        recipes, offers = self.recipes.take(members), {}
        for device, number in numbers.items():
            group = self.assignments[device].groups[number]
            cost = group.cost(recipes, left[members], device)
            offers[device] = Offer.of(group, cost, slice(None))
        return Job(members, left[members], offers)

    def _cut(self, whole: Job, total: float, slots: int, is_all: bool) -> list[slice]:
        """Cut a job for `slots` workers. `total` is the estimated seconds of all the jobs.

        If the job `is_all` that this process has to do, it has every thread to itself.
        """
        (home, offer), *others = whole.offers.items()
        # For a GPU of this process, the queue cuts further what does not fit.
        is_own_gpu = home.is_gpu and self.hardware.gpus != "elsewhere"
        free = math.inf if is_own_gpu else queue.thread_memory(home)
        shortest, grain = queue.shortest_job(total, slots), offer.group.grain
        if home == CPU and not others:
            if (
                offer.cost.spreads
                and is_all
                and total < _SHORT_SECONDS * slots
                and offer.bytes <= free
            ):
                return [slice(None)]
            return queue.cut(offer.cost, grain, free, shortest, slots)
        if slots == 1:
            return [slice(None)] if is_own_gpu else queue.cut(offer.cost, grain, free, math.inf)
        even = total / (_PIECES_PER_WORKER * slots)
        return queue.cut(offer.cost, grain, free, max(even, shortest * (home == CPU)))


def _speedup(job: Job) -> float:
    """Return how many times faster than one thread the best device is, compiles included."""
    seconds = {d: o.cost.compile + o.cost.fixed + o.seconds for d, o in job.offers.items()}
    return seconds.pop(CPU, math.inf) / min(seconds.values())
