"""An error of a GPU engine loses no run, and XLA gets our options only where they have passed."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import pytest

import vmapnets as vn
from bench.traffic import stand_in_gpu
from tests import cards
from tests.emulation import cupy
from tests.gpu.test_gpu import WithStandIn
from tests.support import assert_same_members, regression, train
from vmapnets._engines import self_test, verdicts
from vmapnets._engines.contract import Device, OutOfMemory, Unusable
from vmapnets._engines.cuda import engine as costs
from vmapnets._engines.cuda.engine import Blocks
from vmapnets._engines.cuda.trainer import CudaTrainer
from vmapnets._engines.self_test import Outcome
from vmapnets._engines.stacked import options
from vmapnets._engines.stacked.engine import Stacking
from vmapnets._engines.stacked.trainer import StackedTrainer
from vmapnets._engines.table import ENGINES
from vmapnets._engines.verdicts import Paces, Verdict
from vmapnets._run.planning import idle_gpu

X, Y = regression(120, 4)
MLPS = vn.grid(hidden=(8,), activation="tanh", epochs=6, patience=None, seed=range(8))
GOES_ON = "engine cannot run on gpu:0: .*{}.* Training continues without it"


@pytest.fixture
def passed(machine, monkeypatch):
    monkeypatch.setattr(costs, "START_SECONDS", 0)
    cards.keep(Verdict(True, Paces(1e-6, 1e-6)))


def fail_on_the_gpu(monkeypatch, place, name, error, after=0):
    """Make a method raise from its call number `after` on, unless it is the CPU's."""
    method, calls = getattr(place, name), itertools.count()

    def failing(self, *arguments, **named):
        is_cpu = hasattr(self, "task") and not self.job_spec.device.is_gpu
        if not is_cpu and next(calls) >= after:
            raise error
        return method(self, *arguments, **named)

    monkeypatch.setattr(place, name, failing)


@pytest.mark.parametrize(
    ("place", "name", "error"),
    [
        (Blocks, "start", KeyError("starting")),
        (cupy.RawModule, "__init__", OSError("libnvrtc.so.13 is missing")),
        (cupy.MemoryPointer, "copy_from_host", cupy.CUDADriverError(999)),
        (cupy.RawKernel, "__call__", TypeError("an unforeseen argument")),
        (cupy.Event, "synchronize", cupy.CUDARuntimeError(702)),
        (cupy.MemoryPointer, "copy_to_host", cupy.CUDARuntimeError(700)),
        (CudaTrainer, "judge", ZeroDivisionError("judging")),
        (CudaTrainer, "state", IndexError("fetching")),
    ],
)
def test_any_error_of_cuda_hands_its_work_to_the_cpu(passed, monkeypatch, place, name, error):
    mlps = vn.grid(hidden=(32, 32), activation="tanh", epochs=10, patience=None, seed=range(100))
    expected = train(mlps, X, Y)
    fail_on_the_gpu(monkeypatch, place, name, error)
    cards.hold_the_threads(monkeypatch, until=lambda: bool(idle_gpu._warned))
    with pytest.warns(UserWarning, match="cuda " + GOES_ON.format(error)) as warnings:
        study = train(mlps, X, Y, device="auto", threads=1)
    assert len(warnings) == 1 and "Trained on cpu (100 members, fused engine)" in str(study)
    assert_same_members(study, expected, 1e-4)
    with pytest.raises(RuntimeError, match=f"The cuda engine cannot run on gpu:0: .*{error}"):
        train(MLPS, X, Y, device="gpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "name"),
    [(Stacking, "start"), *((StackedTrainer, name) for name in ("advance", "wait", "judge"))],
)
def test_any_error_of_jax_on_a_gpu_hands_its_work_to_the_cpu(monkeypatch, place, name):
    error = jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS")
    fail_on_the_gpu(monkeypatch, place, name, error)
    with pytest.warns(UserWarning, match="stacked " + GOES_ON.format("ILLEGAL_ADDRESS")):
        study = train(MLPS, X, Y, device=[stand_in_gpu(), "cpu"], threads=1)
    assert_same_members(study, train(MLPS, X, Y), 1e-4)
    with pytest.raises(RuntimeError, match="stacked engine cannot run on gpu:0: .*ILLEGAL_ADDRESS"):
        train(MLPS, X, Y, device=stand_in_gpu())


@pytest.mark.slow
@pytest.mark.parametrize("uses_an_executor", [False, True])
def test_pruning_and_a_checkpoint_go_on_in_the_other_gpu_engine(
    passed, monkeypatch, tmp_path, uses_an_executor
):
    arguments = {"prune": vn.Halving(2, 2), "cv": 2}
    # With programs that another test has compiled, the stacked engine would be the first choice.
    monkeypatch.setattr("vmapnets._engines.stacked.cache.tiles", lambda spec, device: set())
    mlps = vn.grid(hidden=(8,), activation="tanh", epochs=6, lr=[1e-4, 1e-3, 1e-2, 3e-2])
    expected = train(mlps, X, Y, **arguments)
    monkeypatch.setitem(ENGINES, "stacked", WithStandIn())
    monkeypatch.setattr("vmapnets._engines.stacked.devices.gpus", lambda: jax.devices("cpu"))
    fail_on_the_gpu(monkeypatch, Blocks, "open", cupy.CUDARuntimeError(719), after=1)
    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match=GOES_ON.format(719)):
        arguments |= {
            "checkpoint": tmp_path / "run",
            "executor": pool if uses_an_executor else None,
        }
        study = train(mlps, X, Y, device="gpu", **arguments)
    assert "stacked" in set(study.table()["engine"])
    assert_same_members(study, expected, 1e-4)


def test_a_card_that_fails_leaves_the_other_one_working(machine, monkeypatch):
    cards.emulate(monkeypatch, cards=2)
    cards.keep(Verdict(True))
    load = cupy.RawModule.__init__

    def only_on_the_second(self, **named):
        if cupy._card() == 0:
            raise cupy.CUDARuntimeError(46)
        load(self, **named)

    monkeypatch.setattr(cupy.RawModule, "__init__", only_on_the_second)
    monkeypatch.setattr(CudaTrainer, "advance", after_the_startups(CudaTrainer.advance))
    with pytest.warns(UserWarning, match=GOES_ON.format(46)):
        study = train(MLPS, X, Y, device="gpu")
    assert set(study.table()["device"]) == {"gpu:1"}
    assert_same_members(study, train(MLPS, X, Y), 1e-4)


@pytest.mark.parametrize("uses_an_executor", [False, True])
def test_a_card_that_another_program_has_filled_is_told_of(
    passed, machine, monkeypatch, uses_an_executor
):
    monkeypatch.setattr(costs, "JOB_SECONDS", 0)
    train(MLPS, X, Y, device="gpu")
    monkeypatch.setattr(CudaTrainer, "__init__", cards.fail_with(OutOfMemory()))
    with pytest.raises(MemoryError, match="another program"):
        train(MLPS, X, Y, device="gpu")
    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match="another program"):
        where = {"executor": pool} if uses_an_executor else {"threads": 1}
        study = train(MLPS, X, Y, device="auto", **where)
    assert_same_members(study, train(MLPS, X, Y), 1e-4)


def after_the_startups(method):
    return lambda self: (cards.wait_for_startups(), method(self))


def test_an_error_outside_the_engine_is_not_blamed_on_the_card(passed, monkeypatch):
    monkeypatch.setattr(
        "vmapnets._scoring.jobs.EngineSums.scores", cards.fail_with(KeyError("ours"))
    )
    with pytest.raises(KeyError, match="ours"):
        train(MLPS, X, Y, device="gpu")


CARD = SimpleNamespace(
    platform="gpu", device_kind="a card", client=SimpleNamespace(platform_version="cuda 13000")
)


@pytest.fixture
def outcomes(machine, monkeypatch):
    """Whether each variant of the stacked engine will pass. One that is tested is taken out."""
    passes = {}

    def run(engine, index, length, variants):
        return Outcome([], Verdict(passes.pop(variants[0]), cause="it crashed"))

    monkeypatch.setattr(self_test, "run", run)
    monkeypatch.setenv("XLA_FLAGS", "")
    return passes


@pytest.mark.parametrize(
    ("passes", "has_graphs"),
    [
        ({"graphs": True}, True),
        ({"graphs": False, "defaults": True}, False),
        ({"graphs": None, "defaults": None}, False),
    ],
)
def test_cuda_graphs_are_used_only_where_they_have_passed(outcomes, passes, has_graphs):
    assert options.for_device(CARD) == {} and not options.is_tested(CARD)
    outcomes |= passes
    options.test(CARD, 0)
    assert not outcomes and options.is_tested(CARD) and not options.objection(CARD)
    assert ("WHILE" in str(options.for_device(CARD))) == has_graphs
    assert options.for_device(SimpleNamespace(**vars(CARD) | {"device_kind": "another"})) == {}


def test_a_card_on_which_jax_fails_with_its_own_defaults_is_left_out(outcomes):
    outcomes |= {"graphs": False, "defaults": False}
    with pytest.raises(Unusable, match="stacked engine failed its test on a card: it crashed"):
        options.test(CARD, 0)
    assert "vmapnets check" in options.objection(CARD)


def test_a_card_that_has_failed_is_left_out_even_if_the_user_names_it(outcomes, monkeypatch):
    verdicts.keep(options.subject(CARD, "defaults"), Verdict(False, cause="it crashed"))
    monkeypatch.setattr("vmapnets._engines.stacked.devices.handle", lambda device: CARD)
    with pytest.raises(RuntimeError, match="stacked engine failed its test on a card"):
        train(MLPS, X, Y, device=stand_in_gpu())


def test_naming_both_the_engine_and_a_card_that_has_failed_warns(machine):
    cards.keep(Verdict(False, cause="it hung"))
    with pytest.warns(UserWarning, match="Results may be wrong, since .*it hung"):
        train(MLPS, X, Y, engine="cuda", device=Device("gpu", 0, memory=1e9))


@pytest.mark.parametrize(
    ("flags", "has_graphs"),
    [
        ("--xla_gpu_enable_command_buffer=", False),
        ("--xla_dump_to=x --xla_gpu_enable_command_buffer=FUSION", False),
        ("flags.txt", False),
        ("--xla_dump_to=x", True),
    ],
)
def test_the_users_xla_flags_win(outcomes, monkeypatch, flags, has_graphs):
    monkeypatch.setenv("XLA_FLAGS", flags)
    verdicts.keep(options.subject(CARD, "graphs"), Verdict(True))
    assert bool(options.for_device(CARD)) == has_graphs
    monkeypatch.setenv("XLA_FLAGS", "")
    assert not options.is_tested(CARD)


def test_the_users_xla_flags_win_on_the_cpu_too(monkeypatch):
    assert options.for_device(jax.devices("cpu")[0])
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_prefer_vector_width=128")
    assert options.for_device(jax.devices("cpu")[0]) == {}
