"""The fused kernel: its functions, its bounds, its vector widths and its cache."""

import ctypes
import mmap
import os
from dataclasses import replace

import numba
import numpy as np
import pytest

import vmapnets as vn
from tests import encoded, oracle
from tests.engines.test_contract import check, variations
from tests.support import assert_same_members, regression, run_python, train
from tests.training.test_guarantee import HELD, X, Y, wide_mix
from vmapnets._engines.fused import layout, trainer, workspace
from vmapnets._engines.fused.kernel import xp as functions
from vmapnets._engines.fused.kernel.compiling import step
from vmapnets._engines.fused.kernel.memory import floats, load, store
from vmapnets._engines.host import LANES
from vmapnets._run import job_run

CANARY = np.float32(-1.2345e33)


@step
def _apply(source, target, count):
    for at in range(0, count, LANES):
        x = load(floats(source), at)
        store(floats(target), at, functions.tanh(x))
        store(floats(target), at + count, functions.exp(x))
        store(floats(target), at + 2 * count, functions.log1p(x * x))
        store(floats(target), at + 3 * count, functions.log(x * x))
        store(floats(target), at + 4 * count, functions.expm1(x))


def test_vector_functions_are_accurate():
    x = np.concatenate([np.linspace(-30, 30, 8000), np.geomspace(1e-8, 1, 1600)]).astype(np.float32)
    found, exact, square = np.empty((5, len(x)), np.float32), x.astype(float), (x * x).astype(float)
    numba.njit(lambda *given: _apply(*given))(x.ctypes.data, found.ctypes.data, len(x))
    expected = [
        np.tanh(exact),
        np.exp(exact),
        np.log1p(square),
        np.log(square),
        np.expm1(exact),
    ]
    np.testing.assert_allclose(found, expected, rtol=6e-7)


def fenced(array, at_end=True):
    """A copy that touches a page which cannot be read, so that a stray load is a crash."""
    pages = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, mmap.PAGESIZE + pages):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        size = ctypes.c_size_t(mmap.PAGESIZE)
        if os.name == "posix":
            assert ctypes.CDLL(None).mprotect(address, size, 0) == 0
        else:
            no_access, earlier = 1, ctypes.byref(ctypes.c_ulong())
            assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, earlier)
    start = mmap.PAGESIZE + (pages - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Guarded(trainer.FusedTrainer):
    """Has canaries between the buffers of its workspace, and fences around its other arrays."""

    rounds = 0

    def _places(self):
        for name in ("weights", "best", "moments", "losses", "limits"):
            setattr(self, name, fenced(getattr(self, name)))
        self.inputs = [(some, type(how)(*map(fenced, how))) for some, how in self.inputs]
        self.data = replace(
            self.data, splits=replace(self.data.splits, rows=fenced(self.data.splits.rows))
        )
        return super()._places()

    def state(self, final):
        for own in self.crew.workspaces:
            (plan,), untouched = own.layouts, own.memory.copy()
            for start, count in plan.spans:
                untouched[start : start + count] = CANARY
            assert (untouched == CANARY).all()
        Guarded.rounds += 1
        return super().state(final)


def filled_with_canaries(count):
    """Stand in for the workspace's allocations, which then end at a fence too."""
    return fenced(np.full(count, CANARY)) if count else np.zeros(0, np.float32)


def check_bounds():
    """A store outside a buffer kills a canary, and a load from outside spoils the result."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "GUARD_FLOATS", 64)
        patch.setattr(layout, "lay_out", layout.lay_out.__wrapped__)
        patch.setattr(trainer, "FusedTrainer", Guarded)
        patch.setattr(trainer, "_EPOCHS_FOR_A_TABLE", 2)
        patch.setattr(workspace, "_aligned", filled_with_canaries)
        shapes = [(), (1,), (3, 2), (7, 17), (15, 16, 33), (129,), (5, 200), (260, 9)]
        for i, hidden in enumerate(shapes * 3):
            x, y = regression(301, [1, 7, 8, 17, 33][i % 5], 1 + i % 3)
            x = fenced(x.astype(["f4", "f8"][i % 2]), at_end=i % 4 < 3)
            mlps = vn.grid(
                hidden=hidden,
                loss=["mse", "gaussian", vn.Quantiles([0.1, 0.4, 0.8]), "gaussian"][i % 4],
                activation=["relu", "gelu", "tanh"][i % 3],
                dropout=0.2 * (i % 4 == 1),
                batch_size=[3, 67, None][i // 8],
                optimizer="sgd",
                epochs=1,
                seed=range(11 if max(hidden, default=0) < 8 else 1),
            )
            held = np.arange(301) % 9 == 0
            study = train(mlps, x, fenced(y), validation=held)
            oracle.assert_matches(
                study,
                mlps[-1:] if len(mlps) == 1 else mlps[:2],
                x.astype(float),
                y,
                validation=held,
            )
            learner, own = study.learner(), fenced(np.repeat(x[None, :77], len(mlps), 0))
            assert np.isfinite(learner.step(own, fenced(y[:77]), fenced(y[:77, 0] ** 2))).all()
            assert np.isfinite(learner(x)).all()
        frame, y = encoded.table(301, levels=70)
        for hidden, batch_size in [((), 67), ((3,), None), ((17, 2), 3), ((129,), 67)]:
            mlps = encoded.every_encoding(hidden=hidden, batch_size=batch_size, optimizer="sgd")
            mlps += [replace(mlps[0], inputs=["shop"]), replace(mlps[-1], bins=37)]
            for mlp in mlps:
                encoded.assert_matches(train(mlp, frame, y, validation=held), frame, y, held)
    assert Guarded.rounds >= 24


@pytest.mark.slow
def test_the_kernel_stays_inside_its_buffers():
    run_python("from tests.engines.test_fused import check_bounds; check_bounds()")


def test_a_penalty_takes_idle_weights_to_zero_and_spares_the_next_lanes():
    """Left to shrink, they would breed slow denormals."""
    X, y = regression(64)
    X[:, 0] = 0
    shared = {"hidden": (), "optimizer": "adam", "batch_size": 8, "epochs": 100, "patience": None}
    penalised = [vn.MLP(lr=0.01, weight_decay=1e-3, seed=seed, **shared) for seed in range(LANES)]
    faint = vn.MLP(lr=0.01, init_scale=1e-15, **shared)
    study = train([faint, *penalised], X, y, engine="fused")
    idle = np.array([net.params[0][0][0, 0] for net in study])
    assert 0 < abs(idle[0]) < 1e-12
    assert not idle[1:].any()


@pytest.mark.parametrize("hidden", [(3,), (20,)])
def test_a_table_of_scaled_rows_changes_no_bit(hidden, monkeypatch):
    frame, y = encoded.table(120)
    y, weight = np.column_stack([y, np.where(y > 0, np.nan, -y)]), np.arange(120) % 3
    kinds = encoded.every_encoding(hidden=hidden, batch_size=7)
    mlps = [replace(mlp, seed=seed) for mlp in kinds for seed in range(LANES)]

    def weights(epochs_for_a_table):
        monkeypatch.setattr(trainer, "_EPOCHS_FOR_A_TABLE", epochs_for_a_table)
        with pytest.warns(UserWarning, match="missing targets"):
            study = train(mlps, frame, y, cv=2, sample_weight=weight, engine="fused")
        return study._kept.flat()

    np.testing.assert_array_equal(weights(0), weights(np.inf))


def test_full_batches_that_waited_for_a_neighbour_go_on_learning_in_a_new_pack(monkeypatch):
    """The pack keeps its only batch, and must not take that from a step in which a lane waited."""
    x, y = regression(8)
    # When the first member ends, the others move up, and the mini-batches leave the second pack.
    plans = [(1, 2), *[(1, 60)] * (LANES - 1), (2, 60), *[(None, 60)] * (2 * LANES)]
    mlps = [vn.MLP(hidden=3, batch_size=b, epochs=e, seed=i) for i, (b, e) in enumerate(plans)]
    whole = train(mlps, x, y, validation=None)
    for rounds in np.geomspace(1e-6, 1e-3, 20):
        monkeypatch.setattr(job_run, "ROUND_SECONDS", rounds)
        assert_same_members(train(mlps, x, y, validation=None, threads=1), whole)


def test_many_small_networks_share_lanes_unless_they_may_stop_early():
    def reasons(mlps):
        return " ".join(vn.plan(mlps, X, Y, validation=HELD, device="cpu").table()["reason"])

    mlps = vn.grid(hidden=(17, 9), epochs=2, patience=None, seed=range(64 * LANES))
    assert "each vector lane" in reasons(mlps)
    assert "each vector lane" not in reasons(mlps[1:])
    assert "each vector lane" not in reasons([replace(mlp, patience=1) for mlp in mlps])
    oracle.assert_matches(train(mlps, X, Y, validation=HELD), mlps[:9], X, Y, validation=HELD)


def check_this_width():
    check_bounds()
    oracle.assert_matches(
        train(wide_mix(), X, Y, validation=HELD), wide_mix(), X, Y, validation=HELD
    )
    for loss, activation in [
        ("cross_entropy", "gelu"),
        ("gaussian", "silu"),
        ("mse", "relu"),
        ("poisson", "sine"),
    ]:
        mlps = variations(loss=loss, activation=activation)
        check(
            "fused",
            mlps + [replace(m, hidden=(3,), init_scale=1, seed=s) for s, m in enumerate(mlps * 2)],
            loss,
        )


@pytest.mark.parametrize("width", [4, 8, 16, "generic"])
@pytest.mark.slow
def test_other_vector_widths_and_processors(width):
    setting = {"NUMBA_CPU_NAME" if width == "generic" else "VMAPNETS_VECTOR_WIDTH": str(width)}
    code = "from tests.engines.test_fused import *; check_this_width(); print(LANES)"
    assert run_python(code, **setting).stdout.split() == [str(width).replace("generic", "4")]


CALL = """
import sys, numpy as np, vmapnets as vn
study = vn.train(vn.MLP(hidden=4, epochs=2), np.eye(30), np.arange(30.0), device="cpu")
assert "jax" not in sys.modules
print(study[0].params[0][0].sum())
"""


@pytest.mark.slow
def test_a_call_compiles_only_what_it_lacks_and_says_so(tmp_path):
    def call(code=CALL):
        """Return what it printed, whether it said that it compiles, and the parts that it wrote."""
        before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.bin")}
        result = run_python(code, NUMBA_CACHE_DIR=str(tmp_path))
        new = [p for p in tmp_path.rglob("*.bin") if before.get(p) != p.stat().st_mtime_ns]
        said = "Compiling the CPU kernel" in result.stderr
        return result.stdout, said, {path.stem.split("-", 2)[2] for path in new}

    result, said, parts = call()
    assert said and {"forward-wide", "loss-squared_error"} < parts
    assert not {"forward-lanewise", "encode", "activate-relu", "scheduled_rate", "step"} & parts
    assert call() == (result, False, set())
    assert call(CALL.replace("hidden=4", "hidden=9, activation='elu'"))[1:] == (
        True,
        {"activate-elu"},
    )
    (path,) = tmp_path.rglob("*-update.bin")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert call() == (result, True, {"update"})


@pytest.mark.slow
def test_an_unwritable_cache_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    assert (
        run_python(CALL, NUMBA_CACHE_DIR=str(tmp_path / "file" / "below")).stdout
        == run_python(CALL).stdout
    )
