"""An executor changes where jobs run, and nothing about the Study."""

import itertools
import multiprocessing
import os
import pickle
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import psutil
import pytest
from sklearn.metrics import make_scorer, max_error

import vmapnets as vn
from tests import networks
from tests.support import assert_same_members, has_gpu, regression, train
from vmapnets._data import matrices
from vmapnets._engines.stacked import cache
from vmapnets._run import job_run, remote
from vmapnets._run.run_state import RunState

X, Y = regression(90, 3)
MLPS = vn.grid(hidden=[(3,), (20, 5)], lr=[0.003, 0.03], epochs=20, dropout=0.1, seed=range(4))
RICH = {"cv": 2, "per": np.arange(90) % 2, "prune": vn.Halving(2, 2), "metric": "r2"}
WIDE_X, WIDE_Y = regression(4000, 20)
SHORT_ROUND = 2.7e-4


def shorten_rounds():
    job_run.ROUND_SECONDS = SHORT_ROUND


@pytest.fixture(scope="module")
def threads():
    with ThreadPoolExecutor(2) as pool:
        yield pool


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), shorten_rounds) as pool:
        yield pool


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    # Dask sets variables such as OMP_NUM_THREADS in this process, for its workers to inherit.
    environment = dict(os.environ)
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path_factory.mktemp("dask"),
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        client.run(shorten_rounds)
        yield client
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(params=["threads", "processes", "dask"])
def executor(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def legs_of_one_round(monkeypatch):
    monkeypatch.setattr(remote, "LEG_SECONDS", 0)
    monkeypatch.setattr(job_run, "ROUND_SECONDS", SHORT_ROUND)


def after_results(monkeypatch, count, action):
    hand_in, results = RunState.hand_in, itertools.count(1)

    def counted(*arguments):
        hand_in(*arguments)
        if next(results) == count:
            action()

    monkeypatch.setattr(RunState, "hand_in", counted)


def assert_same_study(found, expected):
    assert_same_members(found, expected)
    pd.testing.assert_frame_equal(found.table(), expected.table(), rtol=1e-5)


@pytest.mark.parametrize("given", [{"validation": (X[:9], Y[:9])}, RICH], ids=["plain", "rich"])
def test_the_study_is_that_of_a_local_run(executor, given, capsys):
    study = train(MLPS, X, Y, executor=executor, progress=True, **given)
    assert "100%" in capsys.readouterr().err
    assert_same_study(study, train(MLPS, X, Y, **given))


def test_a_callback_runs_here_and_sees_what_it_would_in_a_local_run(executor):
    pretrained, here, there = train(MLPS[0], X, Y)[0], [], []
    given = RICH | {"init": pretrained, "every": 8, "metric": make_scorer(max_error)}
    study = train(MLPS[:8], X, Y, executor=executor, callback=there.append, **given)
    assert_same_study(study, train(MLPS[:8], X, Y, callback=here.append, **given))
    assert len(there) == len(here) == 2
    for found, expected in zip(there, here, strict=True):
        assert_same_study(found, expected)


@pytest.mark.slow
def test_a_users_network_trains_as_in_a_local_run(executor):
    mlps = vn.grid(network=networks.RESIDUAL, epochs=6, seed=range(4))
    assert_same_study(train(mlps, X, Y, executor=executor), train(mlps, X, Y))


@pytest.mark.slow
def test_a_worker_compiles_once_for_a_network_that_it_cannot_import(dask):
    def programs():
        return sum(key.spec.architecture.text == "3-sent-1" for key in cache._programs)

    network = vn.Network(networks.gru_init, lambda *given: networks.gru(*given), "sent")
    mlps = vn.grid(network=network, epochs=30, patience=None, seed=range(4))
    assert_same_study(train(mlps, X, Y, executor=dask), train(mlps, X, Y))
    assert 0 < max(dask.run(programs).values()) <= 3  # to start, to train and to judge


def test_an_interrupted_run_goes_on_from_its_checkpoint(executor, tmp_path, monkeypatch):
    def ctrl_c():
        raise KeyboardInterrupt

    expected, given = train(MLPS, X, Y, **RICH), RICH | {"checkpoint": tmp_path / "run.npz"}
    after_results(monkeypatch, 4, ctrl_c)
    with pytest.warns(UserWarning, match="Interrupted"):
        part = train(MLPS, X, Y, executor=executor, **given)
    assert part.table()["epochs_run"].any()
    assert_same_members(vn.load(given["checkpoint"]), part)
    assert_same_study(train(MLPS, X, Y, executor=executor, **given), expected)


class Weighing(Executor):
    """Notes how many bytes go out with each task."""

    def __init__(self, pool):
        self.pool, self._max_workers, self.sizes = pool, 2, []

    def submit(self, *call):
        self.sizes.append(len(pickle.dumps(call)))
        return self.pool.submit(*call)

    def heavy(self):
        return sum(size > WIDE_X.nbytes for size in self.sizes)


def test_data_goes_to_a_pools_worker_once(processes):
    pool, mlps = Weighing(processes), vn.grid(hidden=4, epochs=20, seed=[0, 1])
    study = train(mlps, WIDE_X, WIDE_Y, executor=pool)
    assert_same_study(study, train(mlps, WIDE_X, WIDE_Y))
    # A pool chooses the worker, so a copy may reach one that has the data already.
    assert len(pool.sizes) > 20 and 1 <= pool.heavy() <= len(pool.sizes) / 2


def test_data_is_sent_again_only_to_a_worker_that_lacks_it(threads, monkeypatch):
    pool, mlp = Weighing(threads), vn.MLP(hidden=4, epochs=20)
    expected = train(mlp, WIDE_X, WIDE_Y)
    after_results(monkeypatch, 5, remote._received.clear)
    assert_same_study(train(mlp, WIDE_X, WIDE_Y, executor=pool), expected)
    assert len(pool.sizes) > 10 and pool.heavy() == 2 + 1


@pytest.fixture
def mapped(tmp_path, monkeypatch):
    """A view into a file, with an offset and gaps, that counts as large."""
    monkeypatch.setattr(matrices, "_LARGE_BYTES", 1000)
    np.save(tmp_path / "x.npy", np.pad(WIDE_X, ((7, 0), (2, 1)), constant_values=99))
    return np.load(tmp_path / "x.npy", mmap_mode="r")[7:, 2:-1]


@pytest.mark.parametrize("kind", ["processes", "dask"])
def test_a_large_memmap_travels_as_its_name(kind, mapped, request):
    mlps, executor = vn.grid(hidden=4, epochs=2, seed=[0, 1]), request.getfixturevalue(kind)
    pool = Weighing(executor) if kind == "processes" else executor
    assert_same_study(train(mlps, mapped, WIDE_Y, executor=pool), train(mlps, WIDE_X, WIDE_Y))
    assert kind == "dask" or not pool.heavy()


@pytest.mark.posix
def test_a_memmap_whose_file_is_gone_travels_whole(processes, mapped):
    os.remove(mapped.filename)
    mlp = vn.MLP(hidden=4, epochs=2)
    assert_same_study(train(mlp, mapped, WIDE_Y, executor=processes), train(mlp, WIDE_X, WIDE_Y))


@pytest.mark.posix
def test_a_worker_without_the_file_says_so_and_lives_on(processes, mapped):
    class Elsewhere(Weighing):
        def submit(self, *call):
            if os.path.exists(mapped.filename):
                os.remove(mapped.filename)
            return super().submit(*call)

    with pytest.raises(FileNotFoundError, match="every worker needs the file"):
        train(MLPS[0], mapped, WIDE_Y, executor=Elsewhere(processes))
    assert processes.submit(abs, -1).result() == 1


@pytest.mark.parametrize("kind", ["processes", "dask"])
@pytest.mark.parametrize("rows", [4007, 10])
@pytest.mark.posix
def test_a_memmap_whose_file_was_replaced_is_an_error(kind, rows, mapped, request, tmp_path):
    np.save(tmp_path / "next.npy", np.ones((rows, 23)))
    os.replace(tmp_path / "next.npy", mapped.filename)
    with pytest.raises(ValueError, match="a worker finds other contents"):
        train(MLPS[0], mapped, WIDE_Y, executor=request.getfixturevalue(kind))


def test_a_users_loss_runs_in_the_stacked_engine(threads):
    mlps = vn.grid(hidden=(), loss=[lambda o, t: abs(o - t).sum(), "mae"], epochs=5)
    study = train(mlps, X, Y, executor=threads)
    assert study.table()["engine"].tolist() == ["stacked", "fused"]
    assert_same_members(study[:1], study[1:], 1e-4)


def test_an_error_in_a_worker_is_raised_at_home(threads, monkeypatch):
    monkeypatch.setattr(job_run.JobRun, "run", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(MLPS, X, Y, executor=threads)


def test_what_an_executor_cannot_do_is_a_clear_error(threads):
    with pytest.raises(TypeError, match="Dask Client or a concurrent.futures.Executor"):
        train(MLPS, X, Y, executor=4)
    with pytest.raises(ValueError, match="pass device by name"):
        train(MLPS, X, Y, executor=threads, device=jax.devices("cpu")[0])
    with pytest.raises(ValueError, match="CPU only"):
        train(MLPS, X, Y, executor=threads, device="gpu", engine="fused")


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
def test_asking_for_a_gpu_never_runs_on_a_workers_cpu(threads):
    with pytest.raises(RuntimeError, match="finds no GPU"):
        train(MLPS, X, Y, executor=threads, device="gpu")


@pytest.mark.parametrize("victims", [1, 2])
@pytest.mark.slow
def test_dask_workers_may_be_killed_midway(dask, victims, monkeypatch):
    """With both gone, so is every copy of the data."""
    expected = train(MLPS, X, Y, **RICH)
    dask.wait_for_workers(2)
    doomed = list(dask.run(os.getpid).values())[:victims]

    def kill():
        while doomed:
            psutil.Process(doomed.pop()).kill()

    after_results(monkeypatch, 3, kill)
    assert_same_study(train(MLPS, X, Y, executor=dask, **RICH), expected)
    assert not doomed
