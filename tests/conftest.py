import gc
import os
import re
import sys

from tests import environment

environment.prepare()

import pytest
from hypothesis import HealthCheck, settings

from tests import cards
from tests.toy import ToyEngine
from vmapnets._engines import startup, verdicts
from vmapnets._engines.table import ENGINES
from vmapnets._run.planning import idle_gpu

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
ORDER = list(ENGINES)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Under `-m gpu`, skip a file that needs a missing package, which a GPU's machine may lack."""
    report = yield
    missing = re.search(r"No module named '(?!vmapnets|tests|bench)(\w+)'", str(report.longrepr))
    if report.failed and missing and collector.config.option.markexpr == "gpu":
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"needs {missing[1]}")
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each case of the stacked engine takes a compile, so most of them are left to the slow run."""
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if given.get("engine") == "stacked" and not item.get_closest_marker("always_quick"):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    for name, is_here in {"posix": os.name == "posix", "linux": sys.platform == "linux"}.items():
        if not is_here and item.get_closest_marker(name):
            pytest.skip(f"is marked {name}")


def pytest_collection_finish():
    """What the imports have made stays to the end, so the garbage collector need not search it."""
    gc.freeze()


@pytest.fixture(autouse=True)
def without_memories_of_gpus(monkeypatch):
    """Each test begins as a new process would, with nothing tallied, told or tested."""
    monkeypatch.setattr(idle_gpu, "_seconds", 0.0)
    monkeypatch.setattr(idle_gpu, "_warned", set())
    monkeypatch.setattr(verdicts, "_in_memory", {})


@pytest.fixture(autouse=True)
def engines_in_order():
    """The order is one of preference, and `monkeypatch` puts a deleted engine back at the end."""
    ENGINES.update({name: ENGINES.pop(name) for name in ORDER})


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A machine with CuPy and an emulated card, which has never been tested, and no GPU for JAX."""
    monkeypatch.setattr(verdicts, "cache_folder", lambda: tmp_path / "verdicts")
    monkeypatch.setattr("vmapnets._engines.stacked.engine._has_gpu_back_end", lambda: False)
    yield cards.emulate(monkeypatch)
    cards.wait_for_startups()


@pytest.fixture
def children(monkeypatch):
    """The arguments of each self-test's process."""
    started, child_python = [], startup.child_python

    def noting(code, *arguments):
        started.append(arguments)
        return child_python(code, *arguments)

    monkeypatch.setattr(startup, "child_python", noting)
    return started


@pytest.fixture(params=["emulated", pytest.param("on a card", marks=pytest.mark.gpu)])
def cuda(request, monkeypatch):
    cards.emulate(monkeypatch) if request.param == "emulated" else cards.require_a_card()


ON_A_CARD = pytest.param("cuda on a card", marks=pytest.mark.gpu)


@pytest.fixture(params=[*ENGINES, ON_A_CARD, "toy"])
def engine(request, monkeypatch):
    """The tests that take this are the contract suite. Plain "cuda" is emulated."""
    name = request.param.split()[0]
    if request.param == "cuda":
        cards.emulate(monkeypatch)
    elif name == "cuda":
        cards.require_a_card()
    stand_ins = {"toy": ToyEngine(), "cuda": cards.AsTheCpu()}
    if name in stand_ins:
        monkeypatch.setitem(ENGINES, name, stand_ins[name])
    return name
