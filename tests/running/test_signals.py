"""Real signals at random moments, and real races between processes."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile

import pytest

import vmapnets as vn
from tests.support import ROOT, assert_same_members, regression, run_python, train
from vmapnets._util import atomic, interrupts

pytestmark = pytest.mark.posix
X, Y = regression(60, 3)
MLP = vn.MLP(hidden=3, epochs=4, patience=None)

# Another process sends the signals, so that they come at any instruction. It is told when a call
# has begun. The handler raises as Python's does, but ignores a signal that comes after the return.
BOMBARDED = """
import json, os, random, signal, subprocess, sys, tempfile, warnings
import pandas  # A signal during its import, in a callback, would leave it half imported.
from concurrent.futures import ThreadPoolExecutor
from tests.support import *
from vmapnets._run import checkpoint, remote
SENDER = '''
import os, signal, sys, time
for line in sys.stdin:
    for wait in line.split():
        time.sleep(float(wait))
        os.kill(os.getppid(), signal.SIGINT)
    print(flush=True)
'''
warnings.simplefilter("ignore")
checkpoint.INTERVAL_SECONDS = remote.LEG_SECONDS = 0.02
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
sender, rng = subprocess.Popen([sys.executable, "-c", SENDER], **pipes), random.Random(0)
X, y = regression(200, 3)
mlps = vn.grid(hidden=8, lr=[0.003, 0.01, 0.03], batch_size=16, epochs=10**5, patience=None)
earlier = train(vn.MLP(hidden=8, epochs=1, patience=None), X, y)

def handler(number, frame):
    while frame and frame.f_code.co_name not in ("train", "train_more"):
        frame = frame.f_back
    if frame or sys._getframe(1).f_code.co_name == "deliver":
        raise KeyboardInterrupt

class Announcing:
    def __array__(self, *_, **__):
        if waits:
            print(*waits, file=sender.stdin, flush=True)
            waits.clear()
        return X

signal.signal(signal.SIGINT, handler)
statuses = []
for trial in range(int(sys.argv[1])):
    waits = [rng.uniform(0, rng.choice(longest)) for longest in [(0.01, 0.3), (0.003, 0.15)]]
    del waits[1 + trial % 2 :]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        options = {"checkpoint": folder + "/run.npz", "callback": lambda s: s.table()["lr"] > 1}
        options |= {"prune": vn.Halving(2, 1.05), "executor": pool, "progress": True}
        given = {name: value for name, value in options.items() if rng.random() < 0.5}
        if trial % 7 == 6:
            given, study = {}, earlier.train_more(Announcing(), y, epochs=10**6)
        else:
            study = train(mlps, Announcing(), y, **given)
        sender.stdout.readline()
        table = study.table()
        statuses += list(set(table["status"]))
        assert (np.isfinite(study.history["train_loss"]).sum(axis=1) == table["epochs_run"]).all()
        study.save(folder + "/study.npz")
        vn.load(folder + "/study.npz").train_more(X, y, epochs=1, progress=False)
        if "checkpoint" in given:
            assert len(vn.load(given["checkpoint"])) == 3
        assert not [name for name in os.listdir(folder) if name.endswith(".part")]
print(json.dumps(statuses))
"""


@pytest.mark.parametrize("calls", [7, pytest.param(100, marks=pytest.mark.slow)])
def test_one_or_two_ctrl_cs_at_any_moment_return_a_whole_study(calls):
    result = run_python(BOMBARDED, calls)
    statuses = json.loads(result.stdout)
    assert statuses.count("interrupted") == calls and set(statuses) <= {"interrupted", "pruned"}
    assert "Exception ignored" not in result.stderr


@pytest.fixture
def default_handler():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


@pytest.mark.parametrize("outcome", ["swallowed", "another error"])
def test_a_library_in_a_callback_cannot_hide_ctrl_c(default_handler, outcome):
    def callback(study):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            if outcome == "another error":
                raise RuntimeError("The figure is in a bad state.") from None

    with pytest.warns(UserWarning, match="Interrupted"):
        assert train(MLP, X, Y, callback=callback).table()["epochs_run"].tolist() == [1]


def test_a_call_that_is_stuck_before_training_gives_way_to_a_later_ctrl_c(
    default_handler, monkeypatch
):
    class Stuck:
        def __array__(self, *_, **__):
            while True:
                signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(interrupts, "PATIENCE_SECONDS", 0.01)
    with pytest.raises(KeyboardInterrupt):
        train(MLP, Stuck(), Y)


def test_ctrl_c_inside_the_archive_stays_ctrl_c_and_leaves_the_earlier_file(tmp_path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    study = train(MLP, X, Y)
    study.save(path := tmp_path / "study.npz")
    monkeypatch.setattr(zipfile, "_ZipWriteFile", interrupted)
    with pytest.raises(KeyboardInterrupt):
        study[0].save(path)
    assert_same_members(vn.load(path), study)
    assert list(tmp_path.iterdir()) == [path]


def test_a_checkpoint_stays_in_the_folder_where_the_call_began(tmp_path, monkeypatch):
    (tmp_path / "figures").mkdir()
    monkeypatch.chdir(tmp_path)
    study = train(
        MLP, X, Y, checkpoint="run.npz", callback=lambda _: os.chdir(tmp_path / "figures")
    )
    assert_same_members(vn.load(tmp_path / "run.npz"), study)
    assert not os.listdir()


RACING = """
import sys, warnings
from tests.support import *
warnings.simplefilter("ignore")
mlps, (X, y) = vn.grid(hidden=3, epochs=4, seed=range(3)), regression(60, 3)
alone = train(mlps, X, y)
print(flush=True)
for line in sys.stdin:
    assert_same_members(train(mlps, X, y, checkpoint=line.strip()), alone)
    alone.save(line.strip() + ".saved")
    print(flush=True)
"""


def python(code, *arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], cwd=ROOT, **pipes)


@pytest.mark.slow
def test_runs_that_start_together_on_one_checkpoint_all_finish(tmp_path):
    with python(RACING) as one, python(RACING) as other:
        for race in range(26):
            assert [each.stdout.readline() for each in (one, other)] == ["\n", "\n"]
            for each in (one, other) * (race < 25):
                print(tmp_path / f"{race}.npz", file=each.stdin, flush=True)
    assert [len(vn.load(path)) for path in tmp_path.iterdir()] == [3] * 50


WRITING = """
import sys
from vmapnets._util.atomic import replacing
with replacing(sys.argv[1]) as file:
    print(flush=True)
    sys.stdin.read()
"""


def test_a_save_removes_the_draft_of_a_killed_one_and_not_of_a_live_one(tmp_path):
    study, path = train(MLP, X, Y), tmp_path / "study.npz"
    with python(WRITING, path) as writer:
        writer.stdout.readline()
        study.save(path)
        assert len(list(tmp_path.glob(".*.part"))) == 1
        writer.kill()
    study.save(path)
    assert list(tmp_path.iterdir()) == [path]


def test_another_machines_draft_is_removed_once_it_is_stale(tmp_path):
    study, path = train(MLP, X, Y), tmp_path / "study.npz"
    (draft := tmp_path / f"{atomic._draft_stem(path)}00000000-999999999-00000000.part").touch()
    study.save(path)
    assert draft.exists()
    os.utime(draft, (time.time() - 4000,) * 2)
    study.save(path)
    assert not draft.exists()


FORKED = """
import multiprocessing, signal
from concurrent.futures import ProcessPoolExecutor
from tests.support import *
signal.signal(signal.SIGINT, signal.default_int_handler)
with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
    train(vn.MLP(hidden=(), epochs=1), *regression(40, 2), executor=pool)
    print(repr(pool.submit(signal.raise_signal, signal.SIGINT).exception()))
"""


def test_a_worker_that_was_forked_during_a_call_gets_ctrl_c_as_usual():
    assert run_python(FORKED).stdout == "KeyboardInterrupt()\n"
