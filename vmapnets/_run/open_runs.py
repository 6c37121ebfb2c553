"""Keeps jobs open while a callback looks at their members, so that they need not start again."""

import threading
from typing import NamedTuple

import numpy as np

from vmapnets._engines.contract import Device
from vmapnets._run.job_run import JobRun
from vmapnets._run.planning.queue import Job
from vmapnets._util.arrays import MEMBERS, Ints, Mask

_NO_RUN = -1
_LEAST_SHARE = 0.5  # Once fewer of a run's members go on, they are shared out anew.


class OpenRun(NamedTuple):
    jobs: list[Job]  # as a worker took them from the queue
    device: Device
    members: Ints[MEMBERS]
    training: JobRun


class OpenRuns:
    """Each run's members have been handed in, so closing one loses nothing but time."""

    def __init__(self, members: int) -> None:
        self._runs: dict[int, OpenRun] = {}  # by the first member of each
        self._run_of, self._lock = np.full(members, _NO_RUN), threading.Lock()

    def add(self, run: OpenRun) -> None:
        with self._lock:
            self._run_of[run.members] = number = int(run.members[0])
            self._runs[number] = run

    def take(self, jobs: list[Job], device: Device) -> OpenRun | None:
        """Return the run of just these jobs on this device. Close others with their members."""
        closed = self.close(np.concatenate([job.members for job in jobs]))
        return next((run for run in closed if (run.jobs, run.device) == (jobs, device)), None)

    def close(self, members: Ints[MEMBERS] | slice = slice(None)) -> list[OpenRun]:
        """Let go of the runs that have any of these members, and return them."""
        if not self._runs:
            return []
        with self._lock:
            numbers = self._runs.keys() & self._run_of[members].tolist()
            closed = [self._runs.pop(number) for number in numbers]
            for run in closed:
                self._run_of[run.members] = _NO_RUN
        return closed

    def jobs(self, is_due: Mask[MEMBERS]) -> tuple[list[Job], Mask[MEMBERS]]:
        """Return the jobs of the runs that go on, and the due members that are in none of them."""
        for run in list(self._runs.values()):
            if 0 < np.count_nonzero(is_due[run.members]) < _LEAST_SHARE * len(run.members):
                self.close(run.members)
        going_on = [run for run in self._runs.values() if is_due[run.members].any()]
        jobs = [job for run in going_on for job in run.jobs]
        return jobs, is_due & (self._run_of == _NO_RUN)
