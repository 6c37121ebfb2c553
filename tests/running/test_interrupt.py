"""Ctrl-C gives a Study that can be looked at, saved and trained on."""

import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import vmapnets as vn
from tests.support import assert_same_members, flat, regression, train
from vmapnets._run import checkpoint, job_run, local, remote
from vmapnets._state.state import State

X, Y = regression(80, 3)
SHARED = {"hidden": 4, "batch_size": 8, "patience": None, "dropout": 0.1}
MLPS = vn.grid(lr=[0.003, 0.01, 0.03], epochs=30, **SHARED)


@pytest.fixture
def ctrl_c(monkeypatch):
    """`ctrl_c(n)` sends a real SIGINT after the n-th round, each round being a step or a few."""
    # A shell starts its background jobs with the signal ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(job_run, "ROUND_SECONDS", 2.7e-6)
    monkeypatch.setattr(local, "GRACE_SECONDS", 120)

    real_run = job_run.JobRun.run

    def after(rounds):
        count = itertools.count(1)

        def run(self, go_on):
            def after_a_round():
                if next(count) == rounds:
                    signal.raise_signal(signal.SIGINT)  # Python handles it in the main thread.
                    while not self.trainer.signals.stop[0]:
                        time.sleep(0.001)
                return go_on()

            return real_run(self, after_a_round)

        monkeypatch.setattr(job_run.JobRun, "run", run)

    yield after
    signal.signal(signal.SIGINT, earlier)


def interrupted(*arguments, **named):
    with pytest.warns(UserWarning, match=r"Interrupted: \d+ of \d+ members") as caught:
        study = train(*arguments, threads=1, **named)
    assert len(caught) == 1
    return study


@pytest.mark.always_quick
def test_the_study_is_usable_and_trains_on_to_the_same_weights(ctrl_c, engine, tmp_path):
    ctrl_c(20)
    study = interrupted(MLPS[0], X, Y, engine=engine)
    row = study.table().iloc[0]
    assert row["status"] == "interrupted" and 0 < row["epochs_run"] < 30
    assert np.isfinite(study.history["train_loss"]).sum() == row["epochs_run"]
    assert np.isfinite(row["val_rmse"]) and len(study.summary()) == 1
    assert "interrupted" in repr(study) and np.isfinite(study.best().predict(X)).all()

    study.save(tmp_path / "study.npz")
    loaded = vn.load(tmp_path / "study.npz")
    pd.testing.assert_frame_equal(loaded.table(), study.table())
    more = loaded.train_more(X, Y, epochs=30 - row["epochs_run"], progress=False)
    assert_same_members(more, train(MLPS[0], X, Y), 0 if engine == "fused" else 1e-3)


def test_finished_members_are_kept_and_rank_first(ctrl_c):
    mlps = [vn.MLP(epochs=1, lr=1e-6, **SHARED), vn.MLP(epochs=10**5, lr=0.03, **SHARED)]
    ctrl_c(50)
    # Nobody passes the first rung before the short member has ended, and both survive it.
    study = interrupted(mlps, X, Y, prune=vn.Halving(1, 1.9))
    assert study.table()["status"].tolist() == ["finished", "interrupted"]
    assert study.table()["val_rmse"].is_monotonic_decreasing
    assert study.summary()["config"].tolist() == [0, 1]
    np.testing.assert_array_equal(flat(study[0]), flat(train(mlps[0], X, Y)[0]))


def test_members_that_had_not_begun_train_on_from_the_start(ctrl_c):
    mlps = vn.grid(seed=range(3), epochs=10**6, **SHARED)
    ctrl_c(1)
    study = interrupted(mlps, X, Y)
    assert set(study.table()["status"]) == {"interrupted"}
    assert np.isfinite(study.ensemble().predict(X)).all()
    waiting = np.flatnonzero(np.isnan(study.predict(X)).all(axis=1))
    assert len(waiting)
    fresh = train(vn.grid(seed=waiting, epochs=2, **SHARED), X, Y)
    assert_same_members(study[waiting].train_more(X, Y, epochs=2), fresh)


def test_it_stops_inside_an_epoch(ctrl_c):
    ctrl_c(2)
    study = interrupted(vn.MLP(**SHARED), *regression(5000, 3))
    assert study.table()["epochs_run"].tolist() == [0] and np.isfinite(study.predict(X)).all()


@pytest.mark.parametrize("keep", ["all", "weights", "scores"])
def test_the_checkpoint_goes_on_from_it_whatever_is_kept(ctrl_c, keep, tmp_path):
    given = {"keep": keep, "cv": 2, "prune": vn.Halving(2, 2)}
    unbroken = train(MLPS, X, Y, threads=1, **given)
    ctrl_c(40)
    study = interrupted(MLPS, X, Y, checkpoint=tmp_path / "run.npz", **given)
    assert {"interrupted", "pruned"} <= set(study.table()["status"])
    resumed = train(MLPS, X, Y, checkpoint=tmp_path / "run.npz", threads=1, **given)
    pd.testing.assert_frame_equal(resumed.table(), unbroken.table(), check_exact=True)


def test_a_second_ctrl_c_during_the_last_write_does_not_lose_the_study(
    ctrl_c, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoint, "INTERVAL_SECONDS", 1e9)
    monkeypatch.setattr(
        checkpoint.Checkpoint, "save", lambda *_: signal.raise_signal(signal.SIGINT)
    )
    ctrl_c(20)
    assert interrupted(MLPS, X, Y, checkpoint=tmp_path / "run.npz").table()["epochs_run"].any()


def test_train_more_can_be_interrupted_and_leaves_its_study_alone(ctrl_c):
    first, same = (train(MLPS[0], X, Y) for _ in range(2))
    ctrl_c(20)
    with pytest.warns(UserWarning, match="Interrupted"):
        more = first.train_more(X, Y, epochs=1000)
    assert 30 < more.table()["epochs_run"][0] < 1030
    assert_same_members(first, same)


def test_with_an_executor_it_may_come_while_a_result_is_taken_in(ctrl_c, monkeypatch):
    put, count = State.put, itertools.count(1)

    def put_halfway(self, members, other, **more):
        if next(count) == 10:
            self.progress[members] = other.progress
            signal.raise_signal(signal.SIGINT)
        put(self, members, other, **more)

    monkeypatch.setattr(State, "put", put_halfway)
    monkeypatch.setattr(remote, "LEG_SECONDS", 0)
    with ThreadPoolExecutor(1) as pool:
        study = interrupted(MLPS[0], X, Y, executor=pool)
    more = study.train_more(X, Y, epochs=30 - study.table()["epochs_run"][0])
    assert_same_members(more, train(MLPS[0], X, Y))
