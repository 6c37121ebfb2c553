"""Runs that kill their own process at a chosen round, however fast the machine is."""

import json
import math
import os
import signal
import threading
import traceback
from pathlib import Path

import numpy as np

import vmapnets as vn
from tests.support import regression, train
from vmapnets._run import checkpoint, job_run, local

X, Y = regression(90, 3)
_SHARED = {"batch_size": 8, "dropout": 0.1, "epochs": 12, "schedule": "cosine"}
_MIXED = vn.grid(hidden=[(3,), (20, 5)], lr=[0.003, 0.1], patience=3, seed=range(4), **_SHARED)
CALLS = {
    "plain": (_MIXED, {}),
    "cv, per and prune": (
        _MIXED,
        {"cv": 2, "per": np.arange(90) % 15 < 7, "prune": vn.Halving(2, 2)},
    ),
    "weights only": (_MIXED, {"keep": "weights", "prune": vn.Halving(3, 2)}),
    "stacked": (
        vn.grid(hidden=4, lr=[0.003, 0.01, 0.03], **_SHARED),
        {"cv": 2, "per": np.arange(90) % 2, "prune": vn.Halving(3, 2), "engine": "stacked"},
    ),
}
# Where in a write to die: the function, and the call of it.
_IN_WRITE = [(np.lib.format, "write_array", 30), (os, "fsync", 1), (os, "replace", 1)]


def run(name, path=None):
    mlps, arguments = CALLS[name]
    return train(mlps, X, Y, checkpoint=path, threads=2, **arguments)


def before_each_round(name, action):
    """Make rounds one step long, and call `action` before each."""
    if name == "stacked":
        from vmapnets._engines.stacked.trainer import StackedTrainer as Trainer
    else:
        from vmapnets._engines.fused.trainer import FusedTrainer as Trainer
    job_run.ROUND_SECONDS = 0
    advance, one_at_a_time = Trainer.advance, threading.Lock()

    def preceded(self):
        with one_at_a_time:
            action()
        advance(self)

    Trainer.advance = preceded


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_write(module, function, calls):
    original, left = getattr(module, function), iter(range(calls - 1, -1, -1))
    setattr(module, function, lambda *a, **k: original(*a, **k) if next(left) else die())


def run_until_killed(name, path, rounds, in_write=None):
    """The last rounds wait for checkpoints, so that one holds members in mid-training."""
    checkpoint.INTERVAL_SECONDS, checkpoint._TIME_SHARE = 0, math.inf
    local.TICK_SECONDS = 0.002
    save = checkpoint.Checkpoint.save
    written = threading.Condition()
    left = iter(range(rounds, -1, -1))

    def save_and_tell(self, run_state):
        save(self, run_state)
        with written:
            written.notify_all()

    def wait_for_writes():
        for _ in range(2):
            with written:
                if not written.wait(120):
                    os._exit(3)

    def count_down():
        if (remaining := next(left)) <= 1:
            wait_for_writes()
        if not remaining:
            if in_write is not None:
                die_in_write(*_IN_WRITE[in_write])
                wait_for_writes()
                os._exit(4)
            die()

    checkpoint.Checkpoint.save = save_and_tell
    before_each_round(name, count_down)
    run(name, path)


def in_child(function, *arguments):
    """A fork has the kernel loaded already, which saves seconds for each kill."""
    if not (child := os.fork()):
        try:
            function(*arguments)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def kill_many_times(name, folder, kills):
    """Leaves an unbroken study, the checkpoint, and what was seen after each kill."""
    rounds, seen, path = [], [], Path(folder) / "checkpoint.npz"
    before_each_round(name, lambda: rounds.append(None))
    run(name).save(Path(folder) / "unbroken.npz")
    rng = np.random.default_rng(len(name))
    moments = np.sort(rng.choice(int(0.75 * len(rounds)), kills, replace=False))
    for kill, gap in enumerate(np.diff(moments, prepend=0)):
        in_write = kill // 2 % len(_IN_WRITE) if kill % 2 else None
        code = in_child(run_until_killed, name, path, int(gap), in_write)
        epochs = int(np.isfinite(vn.load(path).history["train_loss"]).sum())
        seen.append({"code": code, "epochs": epochs, "draft": any(path.parent.glob(".*.part"))})
    (Path(folder) / "seen.json").write_text(json.dumps(seen))
