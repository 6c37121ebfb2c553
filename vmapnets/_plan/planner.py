"""Chooses each member's engine, and cuts members into jobs in the order of the queue."""

import math

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._engines.fused.host import LANES
from vmapnets._members.recipes import Recipes
from vmapnets._plan import costs
from vmapnets._plan.hardware import Hardware, Worker, may_have_gpu
from vmapnets._plan.jobs import Job
from vmapnets._plan.stacks import Stack, any_warm, make_stacks
from vmapnets._settings.checks import size_text
from vmapnets._settings.mlp import function_name

_JOB_BYTES = 2**26


class Planner:
    """Engines and stacks are settled once for all the members, so that neither pruning nor a
    restart from a checkpoint changes how the survivors are rounded."""

    def __init__(self, recipes: Recipes, data: Dataset, hardware: Hardware, engine: str) -> None:
        self.recipes, self.hardware, self.forced = recipes, hardware, engine
        architectures, which = recipes.architectures, recipes["architecture"]
        self.size = recipes.sizes().astype(float)
        self.units = np.array([sum(a.widths) for a in architectures], float)[which]
        self.batch = recipes["batch_size"].astype(float)
        self.custom = np.array([a.is_custom for a in architectures])[which]
        narrow = np.array([max(a.widths[1:]) <= LANES and a.widths[0] <= 64 for a in architectures])
        few_rows = (2 * self.batch <= LANES) & (self.size <= 2000)
        many = 2 * np.bincount(which)[which] >= LANES
        pack_fits = LANES * costs.fused_bytes(self.size) <= hardware.memory / hardware.threads
        self.lanewise = (narrow[which] | few_rows) & many & pack_fits
        self.fused_step = costs.fused_step(self.size, self.units, self.batch, self.lanewise)
        steps = (recipes["last_epoch"] - recipes["first_epoch"]) * recipes["batches"].astype(float)
        self._check_engine()
        self.spread = self._better_spread(steps)
        self.stacked = self.custom | self.spread | (engine == "stacked") | (not hardware.cpu)
        self.step = np.where(self.stacked, self._host_step(), self.fused_step)
        self.no_gpu = ""  # why not, if there may be one
        self.devices = self._devices(data, float((steps * self.step).sum()) / hardware.threads)
        kind = "gpu" if any(worker.kind == "gpu" for worker in self.devices) else "host"
        self.stacks = make_stacks(recipes, np.flatnonzero(self.stacked | bool(self.devices)), kind)
        self.threads = self._threads()

    def workers(self) -> list[Worker]:
        share = self.hardware.memory / max(1, self.threads)
        return [*self.devices, *(Worker("thread", "cpu", share) for _ in range(self.threads))]

    def jobs(self, members: np.ndarray, steps: np.ndarray, threads: int = 0) -> list[Job]:
        """Jobs for `members`, which have `steps` left: first those that suit a GPU best."""
        threads = threads or max(1, self.threads)
        left = np.zeros(len(self.recipes))
        left[members] = np.maximum(steps, 1)
        seconds = left * self.step
        target = max(costs.shortest_job(seconds.sum(), threads), seconds.sum() / (8 * threads))
        pooled = (left > 0) & ~self.stacked
        ranked: list[tuple[tuple[float, int], Job]] = []
        for stack in self.stacks:
            own = stack.members[left[stack.members] > 0]
            merit = self._merit(stack, own, left) if len(own) else 0
            if merit <= 1:
                own = own[self.stacked[own]]
            pooled[own] = False
            for rank, job in enumerate(self._stack_jobs(stack, own, left, target)):
                # Without a device, stacks take turns, so that threads compile different ones.
                ranked.append(((-merit if self.devices else -rank, len(ranked)), job))
        queue = [job for _, job in sorted(ranked, key=lambda pair: pair[0])]
        fused = []
        for lanewise in (False, True):
            own = np.flatnonzero(pooled & (self.lanewise == lanewise))
            fused += [self._job(p, None, left) for p in self._fused_pieces(own, seconds, threads)]
        return queue + sorted(fused, key=lambda job: job.thread_seconds)

    def cpu_tile(self, stack: Stack) -> int:
        if self.spread[stack.members].any():
            return 1
        return stack.cpu_tile(self.hardware.threads, self.hardware.memory / max(1, self.threads))

    def _check_engine(self) -> None:
        if self.forced != "fused":
            return
        for a in self.recipes.architectures:
            for name, value in (("loss", a.loss), ("optimizer", a.optimizer)):
                if callable(value):
                    raise ValueError(
                        f"engine='fused' has only the built-in settings, and cannot run the {name} "
                        f"{function_name(value)!r}. Pass engine='auto' or engine='stacked'."
                    )
        if not self.hardware.cpu:
            raise ValueError("engine='fused' runs on the CPU only. Pass device='cpu' or 'auto'.")

    def _host_step(self) -> np.ndarray:
        return costs.stacked_step("host", self.size, self.units, self.batch)

    def _better_spread(self, steps: np.ndarray) -> np.ndarray:
        """A fused member has one thread, while XLA can share a large product among idle ones."""
        cores = np.minimum(self.hardware.threads / len(steps), self.size * self.batch / 2e7)
        stacked = (
            steps * self._host_step() / np.maximum(0.8 * cores, 1) + costs.COMPILE_SECONDS["host"]
        )
        return (self.forced == "auto") & (stacked < steps * self.fused_step)

    def _devices(self, data: Dataset, cpu_seconds: float) -> list[Worker]:
        start = costs.GPU_START_SECONDS + costs.COMPILE_SECONDS["gpu"]
        wanted = any_warm() or cpu_seconds > start or bool(self.stacked.any())
        devices = self.hardware.devices(wanted and self.forced != "fused")
        if self.forced == "fused":
            return []
        if not wanted and not devices and self.hardware.gpus != "no" and may_have_gpu():
            self.no_gpu = "; the CPU is done before a GPU could start and compile"
        fitting = []
        for worker in devices:
            worker.memory = 0.8 * worker.memory - data.nbytes
            if worker.memory > 0:
                fitting.append(worker)
                continue
            self.no_gpu = f"; the data ({size_text(data.nbytes)}) is too large for {worker.name}"
        if not fitting and not self.hardware.cpu:
            raise MemoryError(
                f"The data must fit on the device, but{self.no_gpu[1:]}. Raise memory if it is "
                "set, or pass device='auto' or 'cpu', which reads the data where it is."
            )
        return fitting

    def _threads(self) -> int:
        """As many as were asked for, if the largest member fits in each one's share of memory."""
        fused = costs.fused_bytes(self.size)[~self.stacked].max(initial=1)
        needs = [s.member_bytes for s in self.stacks if self.stacked[s.members].any()]
        need, cpu = max([fused, *needs]), self.hardware.cpu
        room = self.hardware.memory if cpu else max(worker.memory for worker in self.devices)
        if need > room:
            raise MemoryError(
                f"One member needs about {size_text(need)} of working memory, and there is "
                f"{size_text(room)}. Raise memory, or use a smaller network or batch_size."
            )
        return int(min(self.hardware.threads, room / need)) if cpu else 0

    def _merit(self, stack: Stack, members: np.ndarray, left: np.ndarray) -> float:
        """How many times faster than one thread the best device is, compiling counted."""
        job = self._job(members, stack, left)
        if self.stacked[members].any():
            cpu = job.thread_seconds + costs.COMPILE_SECONDS["host"]
        else:
            cpu = job.thread_seconds
        merits = [
            np.inf if w.named else cpu / (job.compile_seconds(w) + job.latency(w) + job.seconds(w))
            for w in self.devices
        ]
        return max(merits, default=0)

    def _stack_jobs(
        self, stack: Stack, members: np.ndarray, left: np.ndarray, target: float
    ) -> list[Job]:
        if not len(members):
            return []
        members = members[
            np.lexsort((-left[members], self.stacked[members], self.lanewise[members]))
        ]
        grain = self.cpu_tile(stack) if self.hardware.cpu and self.stacked[members].all() else 1
        rooms = [self.hardware.memory / max(1, self.threads), *(w.memory for w in self.devices)]
        fitting = int(min(_JOB_BYTES, *rooms) / stack.member_bytes)
        grain = max(grain, LANES if self.lanewise[members].all() and fitting >= LANES else 1)
        wanted = math.ceil(target / (left[members] * self.step[members]).mean() / grain)
        count = max(1, min(wanted, fitting // grain)) * grain
        return [
            self._job(members[at : at + count], stack, left) for at in range(0, len(members), count)
        ]

    def _fused_pieces(
        self, members: np.ndarray, seconds: np.ndarray, threads: int
    ) -> list[np.ndarray]:
        """Dearest members first, in rounds of a piece for each thread.

        The rounds shrink, so that the threads end together.
        """
        if not len(members):
            return []
        grain = LANES if self.lanewise[members[0]] else 1
        by_shape = self.recipes["architecture"][members] * (grain > 1)
        members = members[np.lexsort((-seconds[members], by_shape))]
        times = np.r_[0, np.cumsum(seconds[members])]
        memory = np.r_[0, np.cumsum(costs.fused_bytes(self.size[members]))]
        room = min(_JOB_BYTES, self.hardware.memory / threads)
        shortest = costs.shortest_job(seconds.sum(), threads)
        pieces: list[np.ndarray] = []
        start = 0
        while start < len(members):
            if len(pieces) % threads == 0:
                each = (times[-1] - times[start]) / threads
                share = min(each / 2, times[-1] / (4 * threads))
                share = max(share, shortest) if each > 1.5 * shortest else max(each, shortest / 2)
            wanted = np.searchsorted(times, times[start] + 0.999 * share) - start
            fitting = np.searchsorted(memory, memory[start] + room) - start - 1
            count = max(1, min(-(-wanted // grain), fitting // grain)) * grain
            pieces.append(members[start : (start := start + count)])
        return pieces

    def _job(self, members: np.ndarray, stack: Stack | None, left: np.ndarray) -> Job:
        stacked, lanewise = self.stacked[members].any(), bool(self.lanewise[members].all())
        engine = None if not self.hardware.cpu else "stacked" if stacked else "fused"
        seconds = float((left[members] * self.step[members]).sum())
        kinds = {worker.kind for worker in self.devices}
        step = {kind: len(members) * stack.step(kind) for kind in kinds} if stack else {}
        if self.forced != "auto":
            reason = f"engine={self.forced!r} was asked for"
        elif self.custom[members].any():
            reason = "only the stacked engine runs a user's own loss or optimizer"
        elif stacked:
            reason = "few large networks: XLA shares each product among the cores"
        elif self.devices and stack is None:
            reason = "too rare or too cheap a shape to repay a compile for a GPU"
        else:
            reason = "cheapest on the CPU, with no compile for each shape"
            reason += ", and narrow enough for a member in each vector lane" * lanewise
        longest = float(left[members].max())
        return Job(members, engine, lanewise, stack, reason + self.no_gpu, seconds, longest, step)
