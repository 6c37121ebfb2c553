"""Memory follows the work done, `memory=` holds, and a refusal comes before the allocation."""

import gc
import tracemalloc
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import psutil
import pytest
from sklearn.model_selection import LeaveOneOut

import vmapnets as vn
from bench.traffic import stand_in_gpu
from tests.support import assert_same_members, heard, regression, train
from vmapnets._data.read import frames as columns
from vmapnets._engines.fused import trainer as fused
from vmapnets._model.vectors import Vectors
from vmapnets._run import job_run

RNG = np.random.default_rng(0)
X, Y = regression(100, 3)
ONE = vn.MLP(hidden=4, epochs=1)


@contextmanager
def allocating_under(megabytes):
    train(ONE, X, Y, cv=2, metric="neg_max_error")  # imports are not the call's doing
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * 1e6
    finally:
        tracemalloc.stop()


def test_epochs_that_are_never_run_take_no_memory():
    mlps = vn.grid(hidden=4, lr=0.03, epochs=10**9, patience=3, seed=range(200))
    with allocating_under(80):
        study = train(mlps, X, RNG.normal(size=100), threads=1)
        assert set(study.table()["status"]) == {"early_stopped"}
        assert tracemalloc.get_traced_memory()[0] < 5e6


def test_room_for_the_history_changes_no_result(engine, monkeypatch):
    mlps = vn.grid(hidden=4, lr=0.03, epochs=[7, 40], patience=[3, None], schedule="cosine")
    whole = train(mlps, X, Y, engine=engine)
    monkeypatch.setattr(job_run, "_HISTORY_VALUES", 0)
    monkeypatch.setattr(job_run, "_FEWEST_EPOCHS", 2)
    study = train(mlps, X, Y, engine=engine)
    assert_same_members(study, whole, 1e-6)
    pd.testing.assert_frame_equal(study.table(), whole.table(), rtol=1e-5)
    assert study.history["val_loss"].shape == (4, 40)


def test_one_wide_member_does_not_widen_the_others():
    x, y = regression(30, 1500)
    mlps = [*(replace(ONE, inputs=(i,)) for i in range(1500)), ONE]
    with allocating_under(20):
        study = train(mlps, x, y, threads=1)
    assert_same_members(study[[7, -1]], train([mlps[7], ONE], x, y), 1e-6)


def test_the_cap_holds_while_many_classes_are_scored():
    x, y = RNG.normal(size=(30_000, 4)), RNG.integers(1000, size=30_000)
    with allocating_under(10):
        train(ONE, x, y, task="classification", memory="10MB", metric="accuracy")
        with pytest.raises(
            MemoryError, match="metric takes all of a member's predictions.*10.0 MB"
        ):
            train(ONE, x, y, task="classification", memory="10MB", metric="f1_macro")


def test_the_cap_holds_while_a_metric_scores_many_members():
    x, y = regression(5000, 3)
    with allocating_under(6):
        train([ONE] * 200, x, y, memory="4MB", metric="neg_mean_absolute_error", keep="scores")


@pytest.mark.parametrize("members", [1, 64])
def test_the_plan_counts_the_kernels_workspace(members, monkeypatch):
    x, y = regression(30, 64 if members > 1 else 3000)
    used, advance = [], fused.FusedTrainer.advance

    def noting(self):
        advance(self)
        used.append(self.crew.workspaces[0].memory.nbytes + 4 * self.weights.nbytes)

    monkeypatch.setattr(fused.FusedTrainer, "advance", noting)
    train([ONE] * members, x, y, threads=1)
    planned = vn.plan([ONE] * members, x, y, threads=1, device="cpu").table()["memory"].max()
    assert max(used) - 2**17 <= planned < 2 * max(used)


def test_the_plan_counts_the_stored_columns_that_a_stack_gathers():
    x, y = regression(200, 5000)
    plan = vn.plan([replace(ONE, inputs=(0,))] * 10, x, y, device=stand_in_gpu())
    assert plan.table()["memory"].sum() > 10 * 64 * x[0].nbytes


MANY = np.arange(100_000)
TOO_MUCH = {
    "an int cv": (ValueError, "Rows times folds", lambda: {"cv": 50_000}),
    "folds past memory": (MemoryError, "row numbers of the folds", lambda: {"cv": 2000}),
    "a splitter": (ValueError, "Rows times folds", lambda: {"cv": LeaveOneOut()}),
    "keys and levels": (
        MemoryError,
        "scaling of 5,001 inputs and targets in 50,000 keys",
        lambda: {"X": pd.DataFrame({"a": pd.Categorical(MANY % 5000)}), "per": MANY // 2},
    ),
    "members": (MemoryError, "study of", lambda: {"mlps": [ONE] * 1000, "per": MANY // 2, "cv": 2}),
    "a copy of X": (
        MemoryError,
        "matrix of the data",
        lambda: {"X": np.broadcast_to(np.int8(1), (100_000, 10_000))},
    ),
}


@pytest.mark.parametrize("case", TOO_MUCH)
def test_a_refusal_comes_before_the_allocation(case, monkeypatch):
    error, message, arguments = TOO_MUCH[case]
    given = {"mlps": ONE, "X": MANY[:, None] * 1.0, "y": MANY * 1.0} | arguments()
    memory = SimpleNamespace(total=10**9, available=10**9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with allocating_under(30), pytest.raises(error, match=message):
        train(**given)


@pytest.mark.parametrize("library", [pd, pl])
def test_plain_numbers_of_a_frame_are_not_read_column_by_column(library, monkeypatch):
    x, y = regression(30, 50, targets=20)
    frame, targets = (library.DataFrame({f"c{j}": c for j, c in enumerate(a.T)}) for a in (x, y))
    monkeypatch.delattr(columns, f"from_{library.__name__}")
    found = train(ONE, frame, targets).predict(frame[list(frame.columns)[::-1]])
    np.testing.assert_array_equal(found, train(ONE, x, y).predict(x))


def retained(call):
    """Return the bytes that the result of a call keeps alive."""
    tracemalloc.start()
    try:
        result = call()
        assert result.table()["epochs_run"].nunique() > 8
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def one_more_each_epoch(study):
    return np.arange(len(study)) < study.table()["epochs_run"].max()


def epoch_by_epoch(mlps, X, y):
    study = train([replace(mlp, epochs=1) for mlp in mlps], X, y)
    with heard():
        for _ in range(30):
            study = study.train_more(X, y, epochs=1)
    return study


@pytest.mark.parametrize(
    "call",
    [
        lambda *given: train(*given, callback=lambda _: None),
        lambda *given: train(*given, callback=one_more_each_epoch),
        lambda *given: train(*given, prune=vn.Halving(1, 1.1)),
        epoch_by_epoch,
    ],
    ids=["an idle callback", "a callback that stops", "many rungs", "train_more"],
)
def test_members_that_end_at_different_pauses_keep_only_their_own_weights(call):
    rates = np.geomspace(3e-4, 1e-2, 40)
    given = vn.grid(hidden=(64, 64), lr=rates, epochs=31, patience=2), *regression(40, 3)
    call(*given)
    assert retained(lambda: call(*given)) < 1.5 * retained(lambda: train(*given))


def test_a_pause_copies_no_more_of_the_history_as_the_epochs_pass(monkeypatch):
    copied, flat = [], Vectors.flat
    monkeypatch.setattr(
        Vectors, "flat", lambda self: copied.append(self.lengths.sum()) or flat(self)
    )

    def values_copied(epochs):
        copied.clear()
        mlps = vn.grid(hidden=(), epochs=epochs, patience=None, seed=range(4))
        per = np.arange(40) < 10  # One key has no validation rows, and so a shorter history.
        train(mlps, *regression(40, 1), per=per, callback=lambda _: None)
        return sum(copied)

    assert values_copied(400) < 4.5 * values_copied(100)


def test_a_net_saves_nothing_of_the_encodings_of_other_members(tmp_path):
    X, y = regression(300, 10)
    X = pd.DataFrame(X).assign(shop=pd.Categorical(np.arange(300) % 100))
    small = vn.MLP(hidden=2, epochs=1, numbers="bins", bins=2, inputs=tuple(range(10)))
    others = vn.grid(hidden=2, epochs=1, numbers="bins", bins=[100, 200], categories="target")
    study, paths = train([*others, small], X, y), [tmp_path / f"{n}.npz" for n in range(3)]
    plain = train([replace(others[0], numbers="standard", categories="one_hot"), small], X, y)[-1]
    for model, path in zip((study[-1], study[-1:].ensemble(), plain), paths, strict=True):
        model.save(path)
        np.testing.assert_allclose(vn.load(path).predict(X), plain.predict(X), rtol=1e-4)
    assert max(path.stat().st_size for path in paths) < paths[-1].stat().st_size + 200
