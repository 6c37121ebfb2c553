"""A job: members that one worker trains together."""

from dataclasses import dataclass, replace

import numpy as np

from vmapnets._plan import costs
from vmapnets._plan.hardware import Worker
from vmapnets._plan.stacks import Stack


@dataclass(frozen=True, eq=False)
class Job:
    members: np.ndarray
    engine: str | None  # on a CPU thread; None if it may not run there
    lanewise: bool  # in the fused engine
    stack: Stack | None  # None if it only runs in the fused engine
    reason: str
    thread_seconds: float
    steps: float  # of its longest member
    step_seconds: dict[str, float]  # for each kind of device: what the members add to a step

    def seconds(self, worker: Worker) -> float:
        """The time that this job adds to a stack on `worker`; infinite if it cannot run there."""
        if worker.kind == "thread":
            return self.thread_seconds if self.engine else np.inf
        if self.stack is None or self.stack.member_bytes > worker.memory:
            return np.inf
        return self.steps * self.step_seconds[worker.kind]

    def latency(self, worker: Worker) -> float:
        """The time that a stack takes on a device whatever its size."""
        return (
            0
            if worker.device is None or not self.stack
            else self.steps * self.stack.latency(worker.kind)
        )

    def compile_seconds(self, worker: Worker) -> float:
        if (
            worker.device is None
            or worker.named
            or not self.stack
            or self.stack.warm_tiles(worker.name)
        ):
            return 0
        return costs.COMPILE_SECONDS[worker.kind]

    def part(self, members: np.ndarray, steps_share: float = 1) -> "Job":
        """Some of the members, with a share of their steps left."""
        share = len(members) / len(self.members)
        return replace(
            self,
            members=members,
            thread_seconds=self.thread_seconds * share * steps_share,
            steps=self.steps * steps_share,
            step_seconds={kind: seconds * share for kind, seconds in self.step_seconds.items()},
        )


def total_seconds(jobs: list[Job], worker: Worker) -> float:
    """The time of jobs of one stack that are trained together, compiling aside."""
    return max(job.latency(worker) for job in jobs) + sum(job.seconds(worker) for job in jobs)
