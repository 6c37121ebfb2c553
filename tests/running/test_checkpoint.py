"""The same call, made again, goes on from its checkpoint and ends as if it had never stopped."""

import errno
import json
import os
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest

import vmapnets as vn
from tests import killing
from tests.support import ROOT, assert_same_members, regression, run_python, train
from vmapnets._run import checkpoint, job_run

X, Y = regression(60, 3)
MLPS = vn.grid(hidden=4, lr=[0.01, 0.03], epochs=6)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.npz"


@pytest.mark.parametrize("name", ["plain", "cv, per and prune", "weights only"])
@pytest.mark.slow
@pytest.mark.posix
def test_twenty_kills_change_no_bit(name, path):
    code = "import sys, tests.killing as k; k.kill_many_times(*sys.argv[1:], 20)"
    errors = run_python(code, name, path.parent).stderr
    seen = pd.DataFrame(json.loads(path.with_name("seen.json").read_text()))
    assert seen["code"].tolist() == [-signal.SIGKILL] * 20, errors
    assert seen["draft"][1::2].all()
    assert seen["epochs"].is_monotonic_increasing and seen["epochs"].nunique() > 5
    assert "interrupted" in set(vn.load(path).table()["status"])

    resumed, unbroken = killing.run(name, path), vn.load(path.with_name("unbroken.npz"))
    assert_same_members(resumed, unbroken)
    pd.testing.assert_frame_equal(resumed.table(), unbroken.table(), check_exact=True)
    np.testing.assert_array_equal(*(s.ensemble(greedy=True).weights for s in (resumed, unbroken)))
    assert ("pruned" in set(resumed.table()["status"])) == (name != "plain")
    assert not list(path.parent.glob(".*"))


@pytest.mark.slow
@pytest.mark.posix
def test_kills_change_only_rounding_on_the_stacked_engine(path):
    epochs = []
    for rounds, in_write in ((5, 0), (12, None)):
        call = f"k.run_until_killed('stacked', sys.argv[1], {rounds}, {in_write})"
        command = [sys.executable, "-c", f"import sys, tests.killing as k; {call}", path]
        assert subprocess.run(command, cwd=ROOT).returncode == -signal.SIGKILL
        epochs.append(vn.load(path).table()["epochs_run"].sum())
    resumed = killing.run("stacked", path)
    assert epochs[0] < epochs[1] < resumed.table()["epochs_run"].sum()
    assert_same_members(resumed, killing.run("stacked"), 1e-4)


def test_a_finished_call_trains_nothing_again(path, monkeypatch):
    first = train(MLPS, X, Y, prune=vn.Halving(2, 2), checkpoint=path)
    assert_same_members(vn.load(path), first)
    monkeypatch.delattr(job_run.JobRun, "run")
    again = train(MLPS, X, Y, prune=vn.Halving(2, 2.0), checkpoint=str(path), threads=1)
    pd.testing.assert_frame_equal(again.table(), first.table())


def one_changed(values):
    values = values.copy()
    values.reshape(-1)[17] += 1e-9
    return values


OTHER_CALLS = {
    "X": {"X": one_changed(X)},
    "y": {"y": one_changed(Y)},
    "column names": {"X": pd.DataFrame(X, columns=list("abc"))},
    "rate": {"mlps": vn.grid(hidden=4, lr=[0.01, 0.02], epochs=6)},
    "epochs": {"mlps": vn.grid(hidden=4, lr=[0.01, 0.03], epochs=7)},
    "order": {"mlps": MLPS[::-1]},
    "fewer": {"mlps": MLPS[:1]},
    "weights": {"sample_weight": np.arange(60.0)},
    "split_seed": {"split_seed": 1},
    "validation": {"validation": (X[:12], Y[:12])},
    "cv": {"cv": 2},
    "per": {"per": np.arange(60) % 2},
    "standardize": {"standardize": False},
    "prune": {"prune": vn.Halving()},
    "metric": {"metric": "r2"},
    "keep": {"keep": "scores"},
}


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_the_checkpoint_of_another_call_is_refused_and_untouched(name, path):
    train(MLPS, X, Y, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="other data, MLPs or arguments"):
        train(**{"mlps": MLPS, "X": X, "y": Y} | OTHER_CALLS[name], checkpoint=path)
    assert path.read_bytes() == before


def test_other_files_are_refused_and_untouched(path):
    study = train(MLPS, X, Y, checkpoint=path)
    cut = path.read_bytes()[:-40]
    for write, cause in (
        (study.save, "made by save"),
        (study[0].save, "made by save"),
        (lambda p: p.write_bytes(cut), "cut short"),
        (lambda p: p.write_text("notes"), "not a vmapnets file"),
    ):
        write(path)
        before = path.read_bytes()
        with pytest.raises(ValueError, match=cause):
            train(MLPS, X, Y, checkpoint=path)
        assert path.read_bytes() == before


def scaled(outputs, targets, scale):
    return (scale * (outputs - targets) ** 2).sum()


LOSSES = {
    "closure": lambda q: lambda o, t: scaled(o, t, q),
    "array": lambda q: partial(scaled, scale=np.array([q], np.float32)),
    "default": lambda q: lambda o, t, q=q: scaled(o, t, q),
    "partial": lambda q: partial(scaled, scale=q),
    "global": lambda q: eval("lambda o, t: (q * (o - t) ** 2).sum()", {"q": q}),
    "operator": lambda q: eval(f"lambda o, t: abs(o {'-+'[q - 1]} t).sum()"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_changed_function_is_another_call(name, path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    def start(number):
        train(vn.MLP(hidden=(), loss=LOSSES[name](number)), X, Y, checkpoint=path)

    monkeypatch.setattr(job_run.JobRun, "__init__", interrupt)  # spares a compile
    for _ in range(2):
        with pytest.warns(UserWarning, match="Interrupted"):
            start(1)
    with pytest.raises(ValueError, match="not a checkpoint of this call"):
        start(2)


def test_a_path_that_cannot_be_written_is_an_error_before_training(tmp_path, monkeypatch):
    monkeypatch.delattr(job_run.JobRun, "run")
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        train(MLPS, X, Y, checkpoint=tmp_path / "absent" / "checkpoint.npz")


def test_a_full_disk_warns_once_and_training_goes_on(path, monkeypatch):
    unbroken, fsync = train(MLPS, X, Y, prune=vn.Halving(1, 2)), os.fsync

    def full_after_one_write(descriptor):
        if path.exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_after_one_write)
        patch.setattr(checkpoint.Checkpoint, "tick", checkpoint.Checkpoint.save)
        with pytest.warns(UserWarning, match="checkpoint was not written") as caught:
            study = train(MLPS, X, Y, prune=vn.Halving(1, 2), checkpoint=path)
    assert len(caught) == 1 and list(path.parent.iterdir()) == [path]
    assert_same_members(study, unbroken)
    assert_same_members(train(MLPS, X, Y, prune=vn.Halving(1, 2), checkpoint=path), unbroken)
