"""The stacked engine on a GPU, against the CPU. These skip where there is none.

Those that take `gpu` also run on a CPU device that is planned for and driven as a GPU would be.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import jax
import numpy as np
import pandas as pd
import pytest

import vmapnets as vn
from bench.traffic import stand_in_gpu
from tests import oracle
from tests.engines.test_contract import HELD, problem, variations
from tests.networks import GRU, RESIDUAL
from tests.support import (
    assert_same_members,
    classification,
    has_gpu,
    regression,
    run_python,
    stored,
    train,
)
from vmapnets._check import trial
from vmapnets._engines.contract import Found
from vmapnets._engines.stacked.engine import StackedEngine
from vmapnets._engines.table import ENGINES

pytestmark = pytest.mark.slow

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not has_gpu("stacked"), reason="needs a GPU")]


def real_only(test):
    return NEEDS_GPU[0](NEEDS_GPU[1](test))


class WithStandIn(StackedEngine):
    def devices(self, request):
        return Found([stand_in_gpu()]) if request.kind == "gpu" else super().devices(request)


@pytest.fixture(params=[pytest.param("real", marks=NEEDS_GPU), "stand-in"])
def gpu(request, monkeypatch):
    monkeypatch.delitem(ENGINES, "cuda")
    if request.param == "real":
        return jax.devices("gpu")[0]
    monkeypatch.setitem(ENGINES, "stacked", WithStandIn())
    return stand_in_gpu()


X, Y = regression(600, 8)
STACK = vn.grid(hidden=(32, 32), activation="tanh", epochs=3, seed=range(64))


@pytest.mark.parametrize(
    ("loss", "activation", "optimizer"),
    [("gaussian", "gelu", "adamw"), ("cross_entropy", "sigmoid", "sgd")],
)
def test_training_agrees_with_numpy_by_hand(gpu, loss, activation, optimizer):
    mlps = variations(loss=loss, activation=activation, optimizer=optimizer)
    (x, y, weight) = problem(loss)
    with pytest.warns(UserWarning, match="missing targets"):
        study = train(mlps, x, y, device="gpu", sample_weight=weight, validation=HELD)
    assert set(study.table()["device"]) == {"gpu:0"}
    oracle.assert_matches(study, mlps, x, y, weight=weight, validation=HELD)


def test_a_whole_study_agrees_with_the_cpu(gpu):
    x, labels = classification(500)
    frame = pd.DataFrame(x + 1e9).assign(kind=np.array(list("abc"))[np.arange(500) % 3])
    frame.iloc[::9, 0] = np.nan
    mlps = vn.grid(
        hidden=(12,), activation="tanh", lr=[1e-4, 1e-3, 0.03], batch_size=32, epochs=8, patience=2
    )
    arguments = {
        "cv": 2,
        "per": np.arange(500) < 150,
        "prune": vn.Halving(2, 2),
        "metric": "roc_auc_ovr",
    }
    study, cpu = (
        train(mlps, frame, labels, device=device, **arguments) for device in ("gpu", "cpu")
    )
    assert_same_members(study, cpu, 1e-4)
    np.testing.assert_allclose(
        study.table()["test_log_loss"], cpu.table()["test_log_loss"], rtol=1e-4
    )


def test_a_users_networks_agree_with_the_cpu(gpu):
    mlps = vn.grid(network=[RESIDUAL, GRU], epochs=3, seed=range(5))
    study = train(mlps, X, Y, device="gpu")
    assert set(study.table()["device"]) == {"gpu:0"}
    assert_same_members(study, train(mlps, X, Y), 1e-4)


def test_narrow_networks_on_one_batch_agree_with_the_cpu(gpu):
    x, y = regression(12)
    mlps = vn.grid(hidden=(2, 3), activation="tanh", epochs=300, lr=1e-3, seed=range(40))
    assert_same_members(train(mlps, x, y, device="gpu"), train(mlps, x, y), 1e-4)


def test_scores_and_held_out_outputs_of_many_rows_agree_with_the_cpu(gpu, monkeypatch):
    monkeypatch.setattr("vmapnets._state.record._RANGE", (1024, 1024))
    x, y = regression(5000, 3, 2)
    mlps = vn.grid(hidden=(6,), activation="tanh", loss="gaussian", epochs=2, seed=range(3))
    arguments = {"validation": (x[:1100], y[:1100]), "cv": 2, "metric": "neg_mean_absolute_error"}
    study, cpu = (train(mlps, x, y, device=device, **arguments) for device in ("gpu", "cpu"))
    scores = [name for name in cpu.table() if name.startswith(("val_", "test_"))]
    pd.testing.assert_frame_equal(study.table()[scores], cpu.table()[scores], rtol=1e-4)
    found, expected = (stored(each)["held_out"].reshape(6, -1) for each in (study, cpu))
    assert found.shape == (6, 1024)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_long_epoch_and_a_member_that_blows_up(gpu):
    x, y = regression(6000)
    mlps = vn.grid(
        hidden=(6,), activation="tanh", optimizer="sgd", lr=[1e-3, 1e30], batch_size=8, epochs=2
    )
    with pytest.warns(UserWarning, match="1 of 2 members diverged"):
        study = train(mlps, x, y, device="gpu")
    assert_same_members(study[:1], train(mlps[0], x, y), 1e-4)


def test_training_goes_on_across_devices(gpu):
    whole = train(
        [
            vn.MLP(**{f: getattr(m, f) for f in ("hidden", "activation", "seed")}, epochs=6)
            for m in STACK
        ],
        X,
        Y,
    )
    assert_same_members(train(STACK, X, Y).train_more(X, Y, epochs=3, device="gpu"), whole, 1e-4)
    assert_same_members(
        train(STACK, X, Y, device="gpu").train_more(X, Y, epochs=3, device="cpu"), whole, 1e-4
    )


def test_gpu_and_cpu_drain_one_queue(gpu):
    mlps = STACK + vn.grid(
        hidden=[(w,) * d for w in (3, 9) for d in (1, 3)], activation="silu", epochs=3
    )
    study = train(mlps, X, Y, device=[gpu, "cpu"], threads=1)
    assert set(study.table()["device"]) == {"gpu:0", "cpu"}
    assert_same_members(study, train(mlps, X, Y), 1e-4)


def test_an_executors_worker_uses_its_gpu(gpu):
    with ThreadPoolExecutor(1) as executor:
        study = train(STACK, X, Y, device="gpu", executor=executor)
    assert set(study.table()["device"]) == {"gpu:0"}
    assert_same_members(study, train(STACK, X, Y), 1e-4)


def test_the_checks_trial_passes(gpu, monkeypatch, capsys):
    monkeypatch.setattr(trial, "_TIMED_MEMBERS", 8)
    monkeypatch.setattr(trial, "_deadline", nullcontext)  # which would end this process
    assert trial.trial("stacked", 0, ["graphs"], is_long=True).passed
    assert capsys.readouterr().out.count("ok: ") == 2


def test_data_too_large_for_the_gpu(gpu):
    x, y = regression(200_000, 16)
    mlps = vn.grid(hidden=(64, 64), epochs=200, seed=range(64))
    table = vn.plan(mlps, x, y, memory="20MB").table()
    assert set(table["device"]) == {"cpu"}
    assert table["reason"].str.contains("too large for gpu:0").all()
    with pytest.raises(MemoryError, match="too large for gpu:0"):
        train(mlps, x, y, memory="20MB", device="gpu")


REALLY_OUT_OF_MEMORY = """
import numpy as np, vmapnets as vn
from tests.support import *
from vmapnets._engines.stacked import costs
from vmapnets._run.local import LocalRunner
costs.member_bytes = lambda *shape: 1e3  # so that the planner overfills the card
calls, halve = [], LocalRunner._halve_memory
LocalRunner._halve_memory = lambda *args: calls.append(1) or halve(*args)
X, y = regression(4096, 4)
mlps = vn.grid(hidden=(256,), optimizer="sgd", batch_size=None, epochs=1, seed=range(256))
study = train(mlps, X, y, device="gpu", engine="stacked", validation=None)
assert calls and set(study.table()["device"]) == {"gpu:0"}
assert_same_members(study, train(mlps, X, y, validation=None), 1e-4)
"""


@real_only
def test_running_out_of_memory_halves_the_stack():
    share = 1.2e9 / (jax.devices("gpu")[0].memory_stats()["bytes_limit"] / 0.75)
    assert (
        run_python(REALLY_OUT_OF_MEMORY, XLA_PYTHON_CLIENT_MEM_FRACTION=f"{share:.4f}").returncode
        == 0
    )


def used_megabytes():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, text=True).split()))


WATCHED = """
import os, vmapnets as vn
from tests.support import *
os.environ.pop("XLA_PYTHON_CLIENT_PREALLOCATE")
mlp, data = vn.MLP(hidden=(), epochs=1), regression()
for engine, device in (("fused", "cpu"), ("stacked", "cpu"), ("stacked", "gpu")):
    train(mlp, *data, engine=engine, device=device)
    input("trained\\n")
assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ
"""


@real_only
def test_the_cpu_takes_no_gpu_memory_and_the_gpu_only_what_it_needs():
    before, added = used_megabytes(), []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WATCHED], **pipes) as child:
        for _ in child.stdout:
            added.append(used_megabytes() - before)
            print(file=child.stdin, flush=True)
    assert child.returncode == 0
    assert max(added[:2]) < 20
    assert 20 < added[2] < 2000
