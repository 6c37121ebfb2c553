"""The CUDA engine beyond the contract suite: under emulation, and on a card where there is one."""

import gc
import pickle
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vmapnets as vn
from tests import cards, oracle, workout
from tests.emulation import cupy
from tests.engines.test_contract import EVERY_LOSS, HELD, problem, variations
from tests.oracle import ACTIVATIONS
from tests.support import assert_same_members, classification, regression, run_python, stored, train
from vmapnets._engines.contract import OutOfMemory
from vmapnets._engines.cuda import card, layout, records
from vmapnets._engines.cuda.work import H100, T4
from vmapnets._model.architecture import DenseArchitecture
from vmapnets._rules.losses import LOSSES
from vmapnets._run import job_run
from vmapnets._settings.default_space import InputWidths, default_space

X, Y = regression(150, 6)
IS_FIRST, IS_GAP = np.arange(150) % 2 == 0, np.arange(150) % 7 == 0
MLPS = vn.grid(hidden=[(3,), (20, 9), (70,)], activation="tanh", epochs=4, seed=range(2))


@pytest.fixture
def machine(monkeypatch):
    return cards.emulate(monkeypatch)


def on_cuda(*arguments, **named):
    return train(*arguments, engine="cuda", device="gpu", **named)


@pytest.mark.parametrize("loss", EVERY_LOSS)
def test_every_combination_agrees_with_numpy_by_hand(cuda, loss):
    pairs = product(ACTIVATIONS, ["adamw", "adam", "sgd"])
    mlps = [m for a, o in pairs for m in variations(loss=loss, activation=a, optimizer=o)[2:5]]
    x, y, weight = problem(loss)
    with pytest.warns(UserWarning, match="missing targets"):
        study = on_cuda(mlps, x, y, sample_weight=weight, validation=HELD)
    oracle.assert_matches(study, mlps, x, y, weight=weight, validation=HELD)


@pytest.mark.parametrize(("threads", "regions", "round_seconds"), workout.WAYS)
def test_blocks_of_several_warps_on_the_chip_and_off_it(cuda, threads, regions, round_seconds):
    workout.workout(threads, regions, round_seconds)
    mlps, (x, y, weight) = variations(activation="gelu", loss="gaussian"), problem("gaussian")
    with workout.blocks_of(threads, regions), pytest.warns(UserWarning, match="missing targets"):
        study = on_cuda(mlps, x, y, sample_weight=weight, validation=HELD)
    oracle.assert_matches(study, mlps, x, y, weight=weight, validation=HELD)


def test_networks_that_really_outgrow_the_chip(machine):
    hidden = [(2,), (40, 40), (64, 64), (128, 128), (700,), (200, 200)]
    mlps = vn.grid(hidden=hidden, activation="tanh", batch_size=70, epochs=1)
    mlps = [*mlps, replace(mlps[0], batch_size=32)]
    x, y = regression(100, 9, 2)
    oracle.assert_matches(on_cuda(mlps, x, y, validation=None), mlps, x, y)
    trained = [launch for launch in machine.launches if launch[1].startswith("train")]
    assert {launch[1] for launch in trained} == {"train_on_chip", "train_off_chip"}
    assert {32, 512} <= {launch[3] for launch in trained}


@settings(max_examples=25)
@given(
    hidden=st.lists(st.integers(1, 45), max_size=4),
    columns=st.integers(1, 19),
    targets=st.integers(1, 6),
    rows=st.integers(3, 140),
    batch_size=st.none() | st.integers(2, 100),
)
def test_any_shape_agrees_with_numpy_by_hand(cuda, hidden, columns, targets, rows, batch_size):
    x, y = regression(rows, columns, targets)
    shape = {"hidden": tuple(hidden), "batch_size": batch_size}
    mlps = [vn.MLP(**shape, activation="silu", optimizer="sgd", lr=0.02, epochs=2)]
    oracle.assert_matches(on_cuda(mlps, x, y, validation=None), mlps, x, y)


def test_a_study_with_folds_keys_and_pruning(cuda):
    x, labels = classification(300)
    frame = pd.DataFrame(x + 1e9).assign(kind=np.array(list("abc"))[np.arange(300) % 3])
    frame.iloc[::9, 0] = np.nan
    mlps = vn.grid(hidden=(12,), activation="tanh", lr=[1e-4, 1e-3, 0.03], epochs=8, patience=2)
    arguments = {"cv": 2, "per": np.arange(300) < 110, "prune": vn.Halving(2, 2)}
    study, cpu = (
        run(mlps, frame, labels, metric="roc_auc_ovr", **arguments) for run in (on_cuda, train)
    )
    assert "pruned" in set(study.table()["status"])
    assert_same_members(study, cpu, 1e-4)
    scores = [name for name in cpu.table() if name.startswith(("val_", "test_"))]
    pd.testing.assert_frame_equal(study.table()[scores], cpu.table()[scores], rtol=1e-4)


def interrupted(train_with, *arguments, **named):
    """Return the Study of a call that is stopped after each job's first step."""
    run = job_run.JobRun.run

    def stopped_early(self, go_on):
        self.trainer.advance()
        self.trainer.signals.stop[0] = 1
        return run(self, go_on)

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(job_run.JobRun, "run", stopped_early)
        patched.setattr(job_run, "ROUND_SECONDS", 0)
        with pytest.warns(UserWarning, match="Interrupted"):
            return train_with(*arguments, **named)


@pytest.mark.parametrize(("first", "then"), [(train, on_cuda), (on_cuda, train)])
def test_a_checkpoint_begun_on_one_engine_goes_on_on_another(cuda, first, then, tmp_path):
    path = tmp_path / "checkpoint.npz"
    mlps = [replace(mlp, batch_size=8, patience=2) for mlp in MLPS]
    begun = interrupted(first, mlps, X, Y, checkpoint=path)
    assert stored(begun)["progress.updates"].any()
    resumed = then(mlps, X, Y, checkpoint=path)
    assert {*begun.table()["engine"], *resumed.table()["engine"]} >= {"cuda", "fused"}
    assert_same_members(resumed, train(mlps, X, Y), 1e-4)


def test_training_goes_on_on_cuda_unless_the_cpu_is_asked_for(cuda):
    begun, whole = on_cuda(MLPS, X, Y), train([replace(m, epochs=6) for m in MLPS], X, Y)
    for device, engine in ((None, "cuda"), ("auto", "cuda"), ("cpu", "fused")):
        more = begun.train_more(X, Y, epochs=2, device=device)
        assert set(more.table()["engine"]) == {engine}
        assert_same_members(more, whole, 1e-4)


def test_a_member_rounds_alike_in_any_company(cuda):
    together = on_cuda(MLPS, X, Y)
    for place in (0, 3, 5):
        assert_same_members(together[[place]], on_cuda(MLPS[place], X, Y))


def test_a_weight_that_overflows_in_one_thread_ends_the_whole_block(cuda):
    """Only the last input's weight does, and the loss of that step is still finite."""
    x = np.hstack([np.zeros((20, 40)), np.full((20, 1), 1e15)])
    mlp = vn.MLP(hidden=(), optimizer="sgd", lr=1e12, batch_size=None, epochs=1)
    with pytest.warns(UserWarning, match="1 of 1 members diverged"):
        study = on_cuda(mlp, x, Y[:20], standardize=False, validation=None)
    assert study.table()["epochs_run"].tolist() == [0]


def test_a_launch_may_end_inside_a_batch_a_validation_or_a_judging(cuda, monkeypatch):
    x, y = regression(700, 3)
    mlps = vn.grid(hidden=(5,), batch_size=[None, 150], dropout=0.1, epochs=3, patience=1)
    whole = on_cuda(mlps, x, y)
    monkeypatch.setattr(job_run, "ROUND_SECONDS", 0)
    in_pieces = on_cuda(mlps, x, y)
    assert_same_members(in_pieces, whole)
    pd.testing.assert_frame_equal(in_pieces.table(), whole.table(), check_exact=True)


def test_a_step_that_outlasts_an_executors_leg_still_ends(cuda, monkeypatch):
    monkeypatch.setattr(job_run, "ROUND_SECONDS", 0)
    monkeypatch.setattr("vmapnets._run.remote.LEG_SECONDS", 0)
    mlps = vn.grid(hidden=[(5,), (9,)], batch_size=None, epochs=2)
    with ThreadPoolExecutor(1) as pool:
        assert_same_members(on_cuda(mlps, X, Y, executor=pool), on_cuda(mlps, X, Y))


@pytest.mark.parametrize("offset", [1e9, -3e12, 1e15])
def test_a_column_far_from_zero_loses_nothing(cuda, offset):
    """The CPU scales in float64. The tolerance is what rounding leaves on ordinary data."""
    x, y = X + offset, Y + offset
    assert_same_members(on_cuda(MLPS, x, y), train(MLPS, x, y), 1e-6)


def test_a_key_near_zero_loses_nothing_to_one_far_from_it(cuda):
    x = np.where(IS_FIRST[:, None], X + 1e9, X * 1e-9)
    assert_same_members(on_cuda(MLPS, x, Y, per=IS_FIRST), train(MLPS, x, Y, per=IS_FIRST), 1e-5)


@pytest.mark.parametrize(
    "column",
    [
        np.where(IS_FIRST, X[:, 0] + 1e13, np.nan),
        np.where(IS_FIRST, X[:, 0] * 1e-80, 0.5),
        np.where(IS_GAP, np.nan, np.sign(X[:, 0].round()) * 3e38),
    ],
    ids=["far, and missing under a key", "tiny, and constant under a key", "huge, with gaps"],
)
def test_an_extreme_column_is_read_as_on_the_cpu(cuda, column):
    x = np.column_stack([column, X[:, 1:]])
    assert_same_members(on_cuda(MLPS, x, Y, per=IS_FIRST), train(MLPS, x, Y, per=IS_FIRST), 1e-5)


@pytest.mark.parametrize("other", [X + 1e13, X * 1e-80], ids=["mean", "spread"])
def test_keys_too_unlike_for_shared_units_get_their_own(cuda, other):
    x, y = np.where(IS_FIRST[:, None], X, other), np.where(IS_FIRST, other[:, 0], Y)
    given = {"per": IS_FIRST, "cv": 2}
    assert_same_members(on_cuda(MLPS, x, y, **given), train(MLPS, x, y, **given), 1e-5)


def test_a_zero_among_huge_values_costs_the_other_folds_nothing(cuda):
    x = np.vstack([X[:1] * 0, X[1:] + 1e13])
    given = {"cv": [(np.arange(1, 30), [30]), (np.arange(30), [30])], "validation": None}
    assert_same_members(on_cuda(MLPS, x, Y, **given), train(MLPS, x, Y, **given), 1e-5)


@pytest.mark.parametrize("dropout", [0, 0.2])
def test_an_overflow_in_a_validation_row_does_not_reach_training(cuda, dropout):
    x, is_held = X * 0.01, np.arange(150) >= 130
    x[-1, 1] = 3e38
    mlp = vn.MLP(hidden=(6,), activation="relu", dropout=dropout, epochs=3, patience=None)
    with warnings.catch_warnings(action="ignore"):  # about that row
        study, cpu = (run(mlp, x, Y, validation=is_held) for run in (on_cuda, train))
    np.testing.assert_allclose(study.history["train_loss"], cpu.history["train_loss"], rtol=1e-5)
    assert np.isfinite(study.history["train_loss"]).all()


@pytest.mark.parametrize(("trained", "held"), [("f4", "f8"), ("f8", "f4")])
def test_validation_rows_may_be_of_another_precision(cuda, trained, held):
    data = (X[:100] * 50 + 1e3).astype(trained), Y[:100].astype(trained)
    validation = (X[100:] * 50 + 1e3).astype(held), Y[100:].astype(held)
    study, cpu = (run(MLPS, *data, validation=validation) for run in (on_cuda, train))
    assert_same_members(study, cpu, 1e-5)


@pytest.mark.parametrize(("of_x", "of_y"), [(1e-39, 1), (1, 1e-39), (3e37, 3e37)])
def test_float32_data_at_either_end_of_its_range_is_read_rightly(cuda, of_x, of_y):
    x, y = (X * of_x).astype("f4"), (Y * of_y).astype("f4")
    study, cpu = on_cuda(MLPS, x, y), train(MLPS, x, y)
    assert_same_members(study, cpu, 1e-4)
    np.testing.assert_allclose(study.table()["val_r2"], cpu.table()["val_r2"], atol=1e-4)


def test_a_study_from_cuda_trains_on_where_there_is_no_card(machine, monkeypatch):
    study = pickle.loads(pickle.dumps(on_cuda(MLPS, X, Y)))
    cards.emulate(monkeypatch, cards=0)
    assert set(study.train_more(X, Y, epochs=1).table()["engine"]) == {"fused"}
    assert np.isfinite(study.refit(X, Y).predict(X)).all()


def test_a_view_of_a_memmap_is_sent_in_pieces(cuda, tmp_path, monkeypatch):
    np.save(tmp_path / "X.npy", np.repeat(np.hstack([X, X]), 2, axis=0))
    view = np.load(tmp_path / "X.npy", mmap_mode="r")[::2, :6]
    monkeypatch.setattr("vmapnets._data.matrices._CHUNK_VALUES", 100)
    assert_same_members(on_cuda(MLPS, view, Y), on_cuda(MLPS, X, Y))


def test_calls_from_several_threads_share_a_card(cuda):
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: on_cuda(MLPS, X, Y), range(3))
    for other in others:
        assert_same_members(other, first)


def test_several_cards_share_the_work(monkeypatch):
    machine = cards.emulate(monkeypatch, cards=2)
    mlps = vn.grid(hidden=[(8,), (20, 9)], activation="tanh", epochs=30, seed=range(40))
    on_cuda(mlps[:1], X, Y)
    cards.wait_for_startups()  # or one card might finish while the other loads its kernel
    study = on_cuda(mlps, X, Y)
    assert set(study.table()["device"]) == {"gpu:0", "gpu:1"}
    assert {launch[0] for launch in machine.launches} == {0, 1}
    assert_same_members(study, train(mlps, X, Y), 1e-3)


def leave_free(monkeypatch, size):
    """Errors are kept alive as well, as reference cycles keep them from Python 3.12 on."""
    gc.collect()
    card.cards()[0]._pool.free_all_blocks()
    monkeypatch.setattr(cupy.machine, "free_bytes", size)
    errors = []
    monkeypatch.setattr(OutOfMemory, "__init__", lambda self, *_: errors.append(self))


@pytest.mark.parametrize("pooled_bytes", [0, 10**6])
def test_running_out_of_memory_halves_the_job_and_loses_nothing(machine, monkeypatch, pooled_bytes):
    monkeypatch.setattr(card, "_POOLED_BYTES", pooled_bytes)
    mlps = vn.grid(hidden=(30, 30), activation="tanh", epochs=2, seed=range(16))
    whole = on_cuda(mlps, X, Y)
    assert max(launch[2] for launch in machine.launches) == 16
    machine.launches.clear()
    leave_free(monkeypatch, 150_000)
    assert_same_members(on_cuda(mlps, X, Y), whole)
    assert max(launch[2] for launch in machine.launches) <= 4


def test_running_out_of_memory_while_scoring_trains_nobody_twice(machine, monkeypatch):
    x, y = regression(4000, 2)
    mlps = vn.grid(hidden=(2,), batch_size=None, epochs=1, seed=range(16))
    monkeypatch.setattr(job_run, "ROUND_SECONDS", 0)  # so that the count of launches repeats

    def blocks(job):
        return [launch[2] for launch in machine.launches if launch[1].startswith(job)]

    whole, trained = on_cuda(mlps, x, y, cv=2), blocks("train")
    machine.launches.clear()
    leave_free(monkeypatch, 250_000)
    cramped = on_cuda(mlps, x, y, cv=2)
    assert blocks("train") == trained and min(blocks("judge")) <= 16
    pd.testing.assert_frame_equal(cramped.table(), whole.table())
    np.testing.assert_array_equal(*(stored(s)["held_out"] for s in (cramped, whole)))


@pytest.mark.gpu
def test_cupy_itself_running_out_of_memory_halves_the_job():
    cards.require_a_card()
    mlps = vn.grid(hidden=(30, 30), activation="tanh", epochs=2, seed=range(16))
    whole = on_cuda(mlps, X, Y)
    used = [own for own in card.cards() if own.loaded]
    try:
        for own in used:
            with own.in_use():
                own._pool.free_all_blocks()
                own._pool.set_limit(size=own._pool.total_bytes() + 150_000)
        assert_same_members(on_cuda(mlps, X, Y), whole)
    finally:
        for own in used:
            with own.in_use():
                own._pool.set_limit(size=0)


def test_a_card_with_no_room_at_all_says_so(machine, monkeypatch):
    monkeypatch.setattr(machine, "free_bytes", 1000)
    with pytest.raises(MemoryError, match="gpu:0 is out of memory with the data and a single"):
        on_cuda(MLPS, X, Y)


def test_the_cards_memory_is_given_back_when_the_call_returns(machine):
    before, study = machine.free_bytes, on_cuda(MLPS, X, Y)
    card.cards()[0]._pool.free_all_blocks()
    assert machine.free_bytes >= before and len(study) == len(MLPS)


@pytest.mark.gpu
def test_no_launch_lasts_long_on_a_card(monkeypatch):
    """The limit that a desktop's driver sets is two seconds."""
    cards.require_a_card()
    run, seconds = card.Card.run, []

    def timed(self, *arguments):
        started = time.perf_counter()
        run(self, *arguments)
        seconds.append(time.perf_counter() - started)

    monkeypatch.setattr(card.Card, "run", timed)
    x, y = regression(2_000_000, 8)
    on_cuda(vn.grid(hidden=(64, 64), batch_size=None, epochs=1, seed=range(4)), x, y)
    assert len(seconds) > 3 and max(seconds) < 2


WITHOUT_JAX = """
import sys, vmapnets as vn
from tests.support import *
study = train(vn.grid(hidden=[(3,), (9, 9)], epochs=2), *regression(), engine="cuda", device="gpu")
study.train_more(*regression(), epochs=1).ensemble().predict(regression()[0])
print(*set(study.table()["engine"]), *{"jax", "numba"} & set(sys.modules))
"""


def test_a_run_on_cuda_imports_neither_jax_nor_numba():
    cards.require_a_compiler()
    assert run_python(WITHOUT_JAX, **cards.EMULATING).stdout.split() == ["cuda"]


ON_DASK = """
import vmapnets as vn
from dask.distributed import Client
from tests.support import *
mlps = vn.grid(hidden=[(3,), (20, 9)], activation="tanh", epochs=4, seed=range(4))
with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
    study = train(mlps, *regression(), engine="cuda", device="auto", executor=client)
assert_same_members(study, train(mlps, *regression()), 1e-4)
print(*set(study.table()["engine"]), *set(study.table()["device"]))
"""


@pytest.mark.slow
def test_dask_workers_train_on_cuda():
    cards.require_a_compiler()
    unwatched = {"DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False"}  # the stand-in has no gauges
    assert run_python(ON_DASK, **cards.EMULATING, **unwatched).stdout.split() == ["cuda", "gpu:0"]


def layout_of(widths, batch, chip):
    return layout.lay_out(
        DenseArchitecture(tuple(widths), "relu", LOSSES["mse"], "adam"), batch, chip
    )


@given(
    widths=st.lists(st.integers(1, 40) | st.integers(1, 900), min_size=2, max_size=6),
    batch=st.sampled_from(range(4, 65, 4)),
    chip=st.sampled_from([T4, H100]),
)
def test_a_cuda_block_fits_its_card_and_loads_whole_quads_from_different_banks(widths, batch, chip):
    found = layout_of(widths, batch, chip)
    block, network = found.block, found.network[0]
    layers = found.layers
    assert block.shared_bytes <= chip.block_bytes and block.threads % 32 == 0
    assert block.resident * block.shared_bytes <= chip.multiprocessor_bytes
    assert network["pitch"] % 8 == 4
    assert (layers["stride"][: network["tiled_layers"]] % 8 == 4).all()
    offsets = [layers[name] for name in ("weights", "biases", "below", "above", "delta")]
    places = [network[name] for name in records.NETWORK.names if name.endswith(("_at", "_start"))]
    assert not (np.concatenate([*offsets, places]) % 4).any()
    assert found.off_chip_floats % 4 == 0
    for before, after in pairwise(layers):
        assert before["weights"] + before["inputs"] * before["stride"] <= after["weights"]


@pytest.mark.parametrize("inputs", [5, 100])
def test_the_estimators_networks_train_on_cuda_with_a_t4s_shared_memory(machine, inputs):
    space = default_space(70, InputWidths(inputs, 0, 0, 0))
    mlps = [replace(mlp, epochs=1, activation="tanh") for mlp in space]
    x, y = regression(70, inputs)
    study, cpu = (run(mlps, x, y, validation=None) for run in (on_cuda, train))
    np.testing.assert_allclose(study.predict(x), cpu.predict(x), atol=2e-3)
