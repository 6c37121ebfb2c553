"""The planner and the run know engines through the contract alone."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest

import vmapnets as vn
from tests.support import ROOT, assert_same_members, has_gpu, regression, run_python, train
from tests.toy import ToyEngine
from vmapnets._engines.contract import Device, OutOfMemory
from vmapnets._engines.table import ENGINES

X, Y = regression(60)
MLPS = vn.grid(hidden=[(3,), (20, 4)], activation="tanh", epochs=3, seed=range(3))
CARD = Device("gpu", 0, memory=1e9)


@pytest.fixture
def register(monkeypatch):
    """Puts an engine beside the fused one, and leaves out any that may find a real card."""
    for name in set(ENGINES) - {"fused"}:
        monkeypatch.delitem(ENGINES, name)
    return lambda engine: monkeypatch.setitem(ENGINES, engine.name, engine)


def where(table):
    return set(zip(table["engine"], table["device"], strict=True))


def test_the_planner_and_the_run_name_no_engine():
    names = re.compile(rf"\b({'|'.join(ENGINES)}|(import|from) (jax|numba))", re.I)
    files = list(ROOT.glob("vmapnets/_run/**/*.py"))
    assert len(files) > 10
    lines = [line for file in files for line in file.read_text("utf-8").splitlines()]
    # PyTorch's name for a device is met with a hint.
    assert [line.strip() for line in lines if names.search(line)] == [
        'if isinstance(item, str) and item.startswith(("cuda", "gpu:")):',
        '"use only some cards, set CUDA_VISIBLE_DEVICES."',
    ]


def test_a_gpu_is_found_and_used_without_jax():
    code = """
import sys
from tests.engines.test_engines import *
ENGINES.clear()
ENGINES["toy"] = ToyEngine(CARD)
print(*where(train(MLPS, X, Y, device="gpu").table()).pop())
assert not {"jax", "numba"} & set(sys.modules)
"""
    assert run_python(code).stdout.split() == ["toy", "gpu:0"]


@pytest.mark.parametrize(
    ("step_seconds", "expected"), [(1e-12, ("toy", "gpu:0")), (1.0, ("fused", "cpu"))]
)
def test_members_go_where_their_engines_say_they_cost_less(register, step_seconds, expected):
    register(ToyEngine(CARD, step_seconds))
    assert where(vn.plan(MLPS, X, Y).table()) == {expected}
    study = train(MLPS, X, Y, device="auto")
    assert where(study.table()) == {expected}
    assert_same_members(study, train(MLPS, X, Y), 1e-4)


@pytest.mark.parametrize(("step_seconds", "expected"), [(1e-12, "toy"), (1.0, "fused")])
def test_of_two_engines_on_one_device_the_cheaper_trains(register, step_seconds, expected):
    register(ToyEngine(step_seconds=step_seconds))
    assert where(train(MLPS, X, Y).table()) == {(expected, "cpu")}


def test_an_engines_own_words_reach_the_user(register):
    register(ToyEngine(CARD))
    with pytest.raises(ValueError, match="engine='toy' runs on gpu:0 only. Pass device='auto'"):
        train(MLPS, X, Y, engine="toy", device="cpu")
    with pytest.raises(ValueError, match="engine='toy' takes no functions. Pass engine='auto'"):
        train(vn.MLP(optimizer=abs), X, Y, engine="toy", device="gpu")


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
def test_a_gpu_that_was_asked_for_must_be_there_even_if_the_engine_has_no_use_for_it():
    with pytest.raises(RuntimeError, match="finds no GPU"):
        train(MLPS, X, Y, engine="fused", device=["gpu", "cpu"])


@dataclass(frozen=True)
class Cramped(ToyEngine):
    """Runs out of memory with more than `most` members, and notes how many each job had."""

    most: int = 0
    tried: list = field(default_factory=list, compare=False)

    def open(self, task):
        self.tried.append(len(task.recipes))
        if len(task.recipes) > self.most:
            raise OutOfMemory
        return super().open(task)


@pytest.fixture(params=["here", "on an executor"])
def executor(request):
    with ThreadPoolExecutor(1) as pool:
        yield None if request.param == "here" else pool


def test_a_card_that_is_full_leaves_its_work_to_the_threads(register, executor):
    register(engine := Cramped(CARD, 1e-12))
    with pytest.warns(UserWarning, match="out of memory, so some members train elsewhere"):
        study = train(MLPS, X, Y, device="auto", executor=executor)
    assert_same_members(study, train(MLPS, X, Y))
    assert engine.tried


@pytest.mark.parametrize("most", [1, 2])
@pytest.mark.parametrize("prune", [None, vn.Halving(1, 1.5)])
def test_jobs_are_halved_until_they_fit_whatever_the_members_sizes(register, executor, most, prune):
    register(Cramped(CARD, most=most))
    study = train(MLPS, X, Y, engine="toy", device="auto", executor=executor, prune=prune)
    assert where(study.table()) == {("toy", "gpu:0")}
    assert_same_members(study, train(MLPS, X, Y, prune=prune), 1e-4)


def test_only_a_member_that_fails_alone_is_an_error(register, executor):
    register(engine := Cramped(CARD))
    with pytest.raises(MemoryError, match="out of memory with the data and a single member"):
        train(MLPS, X, Y, device="gpu", executor=executor)
    assert 1 in engine.tried


def test_a_cap_on_memory_holds_for_a_card(register, executor):
    register(engine := Cramped(CARD, most=100))
    train(
        vn.grid(hidden=(30, 30), epochs=1, seed=range(12)),
        X,
        Y,
        device="gpu",
        executor=executor,
        memory="100kB",
    )
    assert engine.tried == [2] * 6
