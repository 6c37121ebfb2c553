"""How the stacked engine drives a GPU: its waits, transfers and compiles, seen on the stand-in."""

import threading
from dataclasses import replace

import jax
import numpy as np
import pytest

import vmapnets as vn
from bench.traffic import stand_in_gpu, watched
from tests.networks import GRU, RESIDUAL
from tests.support import assert_same_members, regression, run_python, train
from vmapnets._data.splits import VALIDATION
from vmapnets._engines.stacked import cache, compiled
from vmapnets._engines.stacked.compiled import Programs
from vmapnets._engines.stacked.tiles import Tile
from vmapnets._run import job_run

pytestmark = pytest.mark.slow

X, Y = regression(200)
MLPS = vn.grid(hidden=(40, 40), activation="tanh", epochs=10, seed=range(16))
WEIGHT_BYTES = 4 * 16 * (5 * 40 + 41 * 40 + 41)


def on_gpu(mlps=MLPS, **arguments):
    return train(mlps, X, Y, device=stand_in_gpu(), **arguments)


@pytest.mark.parametrize(("keep", "copies"), [("all", 4), ("weights", 1), ("scores", 0)])
def test_a_short_call_waits_once_and_fetches_only_what_is_kept(keep, copies):
    with watched() as traffic:
        study = on_gpu(keep=keep)
    assert (traffic.waits, len(traffic.results)) == (1, 3)
    # The rest is progress, losses, sums and, with weights, the outputs for a greedy ensemble.
    assert copies <= traffic.fetched / WEIGHT_BYTES < copies + 0.2
    assert traffic.sent < 300_000
    expected = train(MLPS, X, Y).table()
    for name in ("val_loss", "val_rmse", "val_r2"):
        np.testing.assert_allclose(study.table()[name], expected[name], rtol=1e-4)


def test_a_learners_weights_stay_on_the_device():
    study = train(MLPS, X, Y)
    learner, on_cpu = study.learner(stand_in_gpu()), study.learner()
    with watched() as traffic:
        losses, values = learner.step(X[:8], Y[:8]), learner(X[:8])
    assert traffic.waits == 2 and traffic.sent + traffic.fetched < WEIGHT_BYTES / 20
    np.testing.assert_allclose(losses, on_cpu.step(X[:8], Y[:8]), rtol=1e-4)
    np.testing.assert_allclose(values, on_cpu(X[:8]), atol=1e-4)


def test_hundreds_of_epochs_go_in_a_call_which_reuses_the_memory_of_the_one_before():
    mlps = [replace(mlp, epochs=300, patience=1000, lr=1e-5) for mlp in MLPS]
    with watched() as traffic:
        study = on_gpu(mlps)
    first, (second, _), (third, _), _ = traffic.results
    assert traffic.waits == 1
    assert all(array.is_deleted() for array in [*first, *second])
    assert not any(array.is_deleted() for array in third)
    assert_same_members(study, train(mlps, X, Y), 1e-4)


def test_a_snapshot_is_not_overwritten_by_the_rounds_after_it(monkeypatch):
    snapshots, run = [], job_run.JobRun.run

    def with_snapshots(self, go_on):
        def look():
            weights = self.settle(final=False).weights
            snapshots.append((weights, weights.flat()))
            return go_on()

        return run(self, look)

    whole = on_gpu()
    monkeypatch.setattr(job_run, "ROUND_SECONDS", 1e-4)
    monkeypatch.setattr(job_run.JobRun, "run", with_snapshots)
    assert_same_members(on_gpu(), whole)
    assert len(snapshots) > 10
    for weights, as_they_were in snapshots:
        np.testing.assert_array_equal(weights.flat(), as_they_were)


def test_programs_compile_side_by_side_and_the_next_stacks_while_one_trains(monkeypatch):
    """Neither stack gets its programs unless all three are under way at once."""
    all_three = threading.Barrier(3, timeout=120)
    compile_one, train_tile = compiled._with_options, Tile.train
    compiles, known_before_training = [], []

    def together(*arguments):
        compiles.append(all_three.wait())
        return compile_one(*arguments)

    def noting(self, lengths):
        known_before_training.append(len({key.spec for key in cache._programs}))
        return train_tile(self, lengths)

    cache.clear()
    monkeypatch.setattr(compiled, "_with_options", together)
    monkeypatch.setattr(Tile, "train", noting)
    mlps = vn.grid(hidden=(), loss=["mse", "mae"], epochs=2, patience=None)
    assert_same_members(on_gpu(mlps, validation=None), train(mlps, X, Y, validation=None), 1e-4)
    assert (len(compiles), known_before_training) == (6, [2, 2])


RESTART = """
import sys, jax, vmapnets as vn
from bench.traffic import stand_in_gpu
from tests.support import *
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
for arguments in ({"device": stand_in_gpu()}, {"engine": "stacked"}):
    mlps = vn.grid(hidden=(), lr=float(sys.argv[1]), epochs=2, seed=range(4))
    train(mlps, *regression(int(sys.argv[2])), **arguments)
print(events.count("compile_requests_use_cache"), events.count("cache_hits"))
"""


def test_a_second_process_with_jaxs_cache_compiles_nothing(tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert run_python(RESTART, 0.01, 100, **settings).stdout.split() == ["5", "0"]
    assert run_python(RESTART, 0.03, 110, **settings).stdout.split() == ["5", "5"]


@pytest.mark.parametrize(
    ("model", "batch_size"), [((8, 8), 64), ((2,), None), (RESIDUAL, 64), (GRU, 64)]
)
def test_the_programs_lower_for_cuda(monkeypatch, model, batch_size):
    class Opened(BaseException):  # an Exception would be taken for a fault of the card
        pass

    def stop(programs):
        raise Opened(programs)

    monkeypatch.setattr(Programs, "compile_ahead", stop)
    x, y = regression(20 if batch_size is None else 200)
    x[0, 0] = np.nan
    layers = {"hidden": model, "activation": "gelu", "dropout": 0.1}
    shape = {"network": model} if isinstance(model, vn.Network) else layers
    mlps = vn.grid(**shape, batch_size=batch_size, clip_norm=1, bootstrap=True, seed=range(32))
    with pytest.raises(Opened) as opened:
        train(mlps, x, y, device=stand_in_gpu())
    (programs,) = opened.value.args
    assert programs.spec.lanewise == (batch_size is None)
    for name in ("first_state", "train", "judge"):
        traced = programs.trace(name, VALIDATION, jax.devices("cpu")[0])
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        products = [line for line in text.splitlines() if "dot_general" in line]
        assert products or name == "first_state"
        assert all("HIGHEST" in line for line in products)
        assert "callback" not in text
        assert "f64" not in text


def test_a_stack_that_does_not_fit_is_compiled_only_for_as_many_as_do():
    cache.clear()
    mlps = vn.grid(hidden=(), loss=["mse", "mae"], epochs=1, seed=range(40))
    assert_same_members(on_gpu(mlps, memory="100kB"), train(mlps, X, Y), 1e-4)
    assert len({key.tile for key in cache._programs}) == 1
