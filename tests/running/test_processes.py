"""Edited files, forked workers and rival runs end in a result or an error, and never hang."""

import json
import signal

import numpy as np
import pytest

import vmapnets as vn
from tests.support import assert_same_members, contents, regression, rewrite, run_python, train
from vmapnets._run import checkpoint, driver, job_run
from vmapnets._state.state import State
from vmapnets._util import interrupts

X, Y = regression(60, 3)
MLPS = vn.grid(hidden=3, epochs=3, batch_size=8, seed=range(2))


@pytest.mark.slow
def test_files_with_edited_numbers_are_refused_or_safe(tmp_path):
    code = "import sys, tests.fuzzing as f; f.fuzz(*sys.argv[1:])"
    outcomes = json.loads(run_python(code, tmp_path, 0, 200).stdout.splitlines()[-1])
    assert min(outcomes["refused"], outcomes["used"]) > 30


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("progress.batch", 2**32 - 1, "progress.batch"),
        ("progress.batch", 7, "the counter batch"),
        ("progress.updates", 2**32 - 1, "progress.updates"),
        ("progress.kept_epoch", 10**9, "the counter kept_epoch"),
        ("progress.status", 2**32, "progress.status"),
        ("epochs", 2**31, "epochs"),
        ("scaling.x_scale", 0, "scaling.x_scale"),
        ("scaling.y_mean", np.nan, "scaling.y_mean"),
        ("splits.rows", 2**32 + 1, "splits.rows"),
    ],
)
def test_a_number_out_of_range_is_refused_by_name(name, value, cause, tmp_path):
    train(MLPS, X, Y).save(path := tmp_path / "study.npz")
    header, arrays = contents(path)
    rewrite(path, header, arrays | {name: np.full(arrays[name].shape, value)})
    with pytest.raises(ValueError, match=f"corrupt \\({cause} is not"):
        vn.load(path).train_more(X, Y, epochs=1, progress=False)


def test_epochs_in_all_cannot_pass_what_engines_count():
    with pytest.raises(ValueError, match="epochs must be .* at most 2147483644"):
        train(MLPS, X, Y).train_more(X, Y, epochs=2**31 - 1)


FORKING = """
import multiprocessing, signal, sys, warnings
from concurrent.futures import ProcessPoolExecutor
from tests.support import *
signal.alarm(200)
def own(outputs, targets):
    return ((outputs - targets) ** 2).mean()
X, y = regression(60, 3)
if sys.argv[1] == "by the user":
    import jax.numpy as jnp
    jnp.ones(3).block_until_ready()
else:
    train(vn.MLP(hidden=(), epochs=0, loss=own), X, y)
with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
    try:
        train(vn.MLP(hidden=(), epochs=1, loss=own), X, y, executor=pool)
    except ValueError as error:
        print(error)
    print(*train(vn.MLP(hidden=(), epochs=1), X, y, executor=pool).table()["status"])
"""


@pytest.mark.parametrize("started", ["by the user", "by training"])
@pytest.mark.slow
@pytest.mark.posix
def test_a_worker_forked_after_jax_has_run_names_the_way_out(started):
    error, status = run_python(FORKING, started).stdout.splitlines()
    assert "forked after JAX had run" in error and "'spawn'" in error and status == "finished"


@pytest.mark.parametrize("is_same_call", [True, False])
def test_of_two_runs_on_one_checkpoint_the_later_writer_stands_back(
    is_same_call, tmp_path, monkeypatch
):
    path, run, rival = tmp_path / "run.npz", job_run.JobRun.run, MLPS if is_same_call else MLPS[:1]

    def with_a_rival(self, go_on):
        monkeypatch.undo()
        if not is_same_call:
            path.unlink()
        train(rival, X, Y, checkpoint=path)
        return run(self, go_on)

    monkeypatch.setattr(checkpoint, "INTERVAL_SECONDS", 1e9)
    monkeypatch.setattr(job_run.JobRun, "run", with_a_rival)
    with pytest.warns(UserWarning, match="another run has written") as caught:
        study = train(MLPS, X, Y, checkpoint=path, threads=1)
    assert len(caught) == 1
    assert_same_members(study, train(MLPS, X, Y))
    assert_same_members(vn.load(path), train(rival, X, Y))


def test_ctrl_c_again_and_again_loses_no_study(monkeypatch):
    earlier, shed = signal.signal(signal.SIGINT, signal.default_int_handler), State.shed

    def interrupted_shed(self, keep):
        for _ in range(3):
            signal.raise_signal(signal.SIGINT)
        shed(self, keep)

    def interrupted_run(*_):
        signal.raise_signal(signal.SIGINT)
        interrupts.check()

    monkeypatch.setattr(driver, "_train_through_pauses", interrupted_run)
    monkeypatch.setattr(State, "shed", interrupted_shed)
    try:
        with pytest.warns(UserWarning, match="Interrupted: 2 of 2"):
            study = train(MLPS, X, Y)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert set(study.table()["status"]) == {"interrupted"}
