"""When the CUDA engine is picked, and what is said when it is not."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import vmapnets as vn
from bench.traffic import stand_in_gpu
from tests import cards
from tests.cards import keep
from tests.emulation import cupy
from tests.support import assert_same_members, regression, run_python, train
from vmapnets._engines import verdicts
from vmapnets._engines.contract import ANY_GPU, Device, Found
from vmapnets._engines.cuda import card, engine
from vmapnets._engines.stacked.engine import StackedEngine
from vmapnets._engines.table import ENGINES
from vmapnets._engines.verdicts import Paces, Verdict

X, Y = regression(200, 6)
FEW = vn.grid(hidden=[(3,), (20, 9)], activation="tanh", epochs=2)
LONG = vn.grid(hidden=[(16, 16), (32, 32)], epochs=3000, patience=None, seed=range(100))


def own_loss(prediction, target):
    return ((prediction - target) ** 2).mean()


@pytest.fixture
def checked(machine):
    return keep(Verdict(True))


class OnAStandIn(StackedEngine):
    def __init__(self):
        self.asked = 0

    def devices(self, request):
        if request.kind == "cpu":
            return super().devices(request)
        self.asked += 1
        return Found([stand_in_gpu()])


@pytest.fixture
def stacked(machine, monkeypatch):
    monkeypatch.setitem(ENGINES, "stacked", OnAStandIn())
    return ENGINES["stacked"]


def planned(mlps, **arguments):
    return vn.plan(mlps, X, Y, threads=1, **arguments).table()


def test_a_plan_counts_on_an_untested_card_and_tests_nothing(machine, stacked, children):
    assert set(planned(LONG, device="gpu")["engine"]) == {"cuda"}
    assert "cuda" in set(planned(LONG * 5)["engine"])
    assert not children and not machine.compiled


def test_cuda_has_the_card_and_jax_is_not_started(checked, stacked):
    assert set(planned(LONG, device="gpu")["engine"]) == {"cuda"}
    assert set(planned(LONG)["engine"]) == {"cuda", "fused"}
    assert stacked.asked == 0


def test_cuda_and_the_threads_drain_one_queue(checked, machine, monkeypatch):
    monkeypatch.delitem(ENGINES, "stacked")
    monkeypatch.setattr(engine, "MOST_WEIGHTS", 300)  # which leaves the wider ones to the threads
    mlps = vn.grid(hidden=[(9,), (16, 16)], activation="tanh", epochs=5, seed=range(10))
    study = train(mlps, X, Y, device=[ANY_GPU, "cpu"], threads=1)
    assert machine.launches and set(study.table()["engine"][10:]) == {"fused"}
    assert_same_members(study, train(mlps, X, Y), 1e-4)


def test_a_card_that_cuda_leaves_out_is_still_the_stacked_engines(checked, monkeypatch):
    cards.emulate(monkeypatch, cards=2)
    card.cards()[1].name = "of another kind"
    keep(Verdict(False), index=1)
    both = [Device("gpu", index, memory=1e9) for index in range(2)]
    monkeypatch.setattr(StackedEngine, "devices", lambda self, request: Found(both))
    huge = vn.grid(hidden=(32, 32), epochs=50_000, patience=None, seed=range(300))
    table = planned(huge, device="gpu").drop_duplicates("device").set_index("device")
    assert table["engine"].to_dict() == {"gpu:0": "cuda", "gpu:1": "stacked"}
    assert "python -m vmapnets check" in table["reason"]["gpu:1"]


def test_a_short_call_does_not_import_cupy(checked, monkeypatch):
    monkeypatch.setattr(card, "_found", {})
    assert planned(FEW)["reason"].str.contains("CPU is done before a GPU could start").all()
    assert not card.known_cards()


@pytest.mark.parametrize("change", ["driver", "nvrtc", "card", "source", "damaged", "absurd"])
def test_a_verdict_holds_only_for_its_card_software_and_source(machine, monkeypatch, change):
    def verdict():
        monkeypatch.setattr(card, "_found", {})
        return verdicts.of(engine.subject(card.cards()[0], "on_chip"))

    path = keep(Verdict(True))
    assert verdict().passed
    if change == "driver":
        monkeypatch.setattr(machine, "driver", 13010)
    elif change == "nvrtc":
        monkeypatch.setattr(machine, "nvrtc", (13, 1))
    elif change == "card":
        monkeypatch.setitem(cupy.PROPERTIES, "name", b"another")
    elif change == "source":
        monkeypatch.setattr(engine, "source", lambda: "another")
        monkeypatch.setattr(engine, "_code", engine._code.__wrapped__)
    elif change == "damaged":
        path.write_bytes(path.read_bytes()[:30])
    else:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"paces": [-1, 0]}))
    assert verdict() is None


def test_the_planner_goes_by_the_measured_rates(machine):
    def on_the_card(pace):
        keep(Verdict(True, Paces(pace, pace)))
        return planned(LONG).query("engine == 'cuda'")["members"].sum()

    assert on_the_card(0.001) == len(LONG)
    assert 0 < on_the_card(0.5) < len(LONG)
    assert on_the_card(1e4) == 0


def test_what_cuda_cannot_train_goes_to_the_stacked_engine_and_the_plan_says_why(checked, stacked):
    mlps = [*FEW, vn.MLP(hidden=(3,), loss=own_loss, epochs=2)]
    reasons = planned(mlps, device="gpu").set_index("engine")["reason"]
    assert "the cuda engine has only the built-in settings" in reasons["stacked"]
    assert "own_loss" in reasons["stacked"] and "a block of threads" in reasons["cuda"]
    with pytest.raises(ValueError, match="engine='cuda' has only the built-in.* engine='auto'"):
        planned(mlps, engine="cuda")


def test_a_few_large_networks_are_the_stacked_engines_and_take_no_small_ones_along(
    checked, stacked
):
    large = vn.grid(hidden=(512, 512, 512), epochs=2000, seed=range(2))
    members = planned(large + LONG, device="gpu").groupby("engine")["members"].sum()
    assert members.to_dict() == {"cuda": len(LONG), "stacked": 2}


def test_an_error_says_why_neither_cuda_nor_jax_can_take_a_member(checked):
    with pytest.raises(ValueError, match="member 2: the cuda engine has only .*; JAX finds no GPU"):
        planned([*FEW, vn.MLP(loss=own_loss)], device="gpu")
    with pytest.raises(MemoryError, match="too large for gpu:0.* and engine='auto'"):
        planned(FEW, engine="cuda", memory=1000)


def test_a_failed_test_is_told_in_the_plan_and_to_whoever_names_cuda(machine):
    keep(Verdict(False))
    failed = "cuda engine failed its test on an emulated card"
    assert planned(LONG)["reason"].str.contains(failed).all()
    with pytest.warns(UserWarning, match=failed):
        assert set(train(FEW, X, Y, engine="cuda", device="gpu").table()["engine"]) == {"cuda"}


def test_a_network_past_the_limit_is_refused(machine):
    with pytest.raises(ValueError, match=f"up to {engine.MOST_WEIGHTS:,} weights, and one has 17,"):
        planned(vn.MLP(hidden=(4200, 4200)), engine="cuda")


def test_cuda_takes_no_device_but_an_nvidia_card(checked):
    for device in ("cpu", jax.devices("cpu")[0], stand_in_gpu()):
        with pytest.raises(ValueError, match="engine='cuda' runs on an NVIDIA GPU only"):
            planned(FEW, engine="cuda", device=device)
    assert set(planned(FEW, device=stand_in_gpu())["engine"]) == {"stacked"}


@pytest.mark.parametrize(
    ("lack", "words"),
    [
        ({"cupy": None}, "CuPy is not installed. It comes with this package's extra `cuda`"),
        ({"driver": 0}, "there is no NVIDIA driver"),
        ({"driver": 12040}, "driver is for CUDA 12.4, and this CuPy is for 13.0"),
        ({"cards": 0}, "the NVIDIA driver finds no card"),
    ],
)
@pytest.mark.parametrize(("chosen", "device"), [("cuda", "auto"), ("cuda", "gpu"), ("auto", "gpu")])
def test_cuda_says_what_is_missing(machine, monkeypatch, lack, words, chosen, device):
    ((name, value),) = lack.items()
    if name == "cupy":
        monkeypatch.setitem(sys.modules, name, value)
    else:
        monkeypatch.setattr(machine, name, value)
    with pytest.raises(RuntimeError, match=words):
        train(FEW, X, Y, engine=chosen, device=device)


def test_a_forked_process_is_told_why_it_has_no_card(machine, monkeypatch):
    monkeypatch.setattr(card, "_found", {-1: card.cards()})
    with pytest.raises(RuntimeError, match="forked after it had started"):
        train(FEW, X, Y, engine="cuda", device="gpu")


@pytest.mark.slow
def test_a_worker_may_share_a_job_between_cuda_and_the_stacked_engine(
    checked, stacked, monkeypatch
):
    monkeypatch.setattr(engine, "MOST_WEIGHTS", 35)
    monkeypatch.setattr("vmapnets._run.planning.planner._PIECES_PER_WORKER", 1)
    mlps = vn.grid(hidden=[(4,), (5,)], activation="tanh", epochs=2)
    with ThreadPoolExecutor(1) as pool:
        study = train(mlps, X, Y, device="gpu", executor=pool)
    assert study.table()["engine"].tolist() == ["cuda", "stacked"]
    assert_same_members(study, train(mlps, X, Y), 1e-4)


AUTO = """
import sys, types, vmapnets as vn
from tests.support import *
from tests import cards
from vmapnets._engines.verdicts import Verdict
cards.keep(Verdict(True))
sys.modules["jax_plugins"] = types.ModuleType("jax_plugins")  # as with the extra `cuda`
long = vn.grid(hidden=[(8,), (32, 32)], epochs=50_000, seed=range(500))
print(*sorted(set(vn.plan(long, *regression()).table()["engine"])))
print(*set(train(vn.MLP(epochs=1), *regression(), device="gpu").table()["engine"]))
assert "jax" not in sys.modules
"""


def test_auto_does_not_import_jax_for_a_run_that_cuda_can_do(tmp_path):
    cards.require_a_compiler()
    found = run_python(AUTO, **cards.EMULATING, NUMBA_CACHE_DIR=str(tmp_path))
    assert found.stdout.split() == ["cuda", "fused", "cuda"]
