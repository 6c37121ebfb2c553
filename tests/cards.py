"""Cards for the tests of the CUDA engine: a real one, and those of `emulation/`."""

import inspect
import math
import os
import shutil
import sys
import time
from concurrent.futures import wait
from dataclasses import replace

import pytest

from tests.emulation import cupy, pynvml
from tests.support import ROOT
from vmapnets._engines import installation, startup, verdicts
from vmapnets._engines.contract import ANY_GPU, CPU, Found, Request
from vmapnets._engines.cuda import card
from vmapnets._engines.cuda.engine import CudaEngine, subject
from vmapnets._engines.cuda.source import VARIANTS
from vmapnets._engines.host import cache_folder
from vmapnets._engines.verdicts import Paces
from vmapnets._run.job_run import JobRun

EMULATION = ROOT / "tests" / "emulation"
# For `run_python`: a process in which `import cupy` gives the emulation.
EMULATING = {"PYTHONPATH": os.pathsep.join([str(EMULATION), str(ROOT)])}


def require_a_compiler():
    if sys.platform != "linux":
        pytest.skip("the emulated card is built for Linux only")
    if not shutil.which("c++"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs a C++ compiler")


def require_a_card():
    found = CudaEngine().devices(Request("gpu", math.inf, by_name=True))
    if not found.devices:
        pytest.skip(found.why_none)


def emulate(monkeypatch, cards=1):
    """Returns the machine, which notes the launches and whose free memory may be lowered."""
    require_a_compiler()
    monkeypatch.syspath_prepend(EMULATION)  # for the self-test's process
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "pynvml", pynvml)
    monkeypatch.setattr(installation, "driver", inspect.unwrap(installation.driver))  # uncached
    monkeypatch.setattr(pynvml.machine, "cards", cards)
    monkeypatch.setattr(card, "_found", {})
    monkeypatch.setattr(cupy.machine, "cards", cards)
    monkeypatch.setattr(cupy.machine, "launches", [])
    monkeypatch.setattr(cupy.machine, "compiled", [])
    return cupy.machine


def keep(verdict, index=0):
    """Keep a verdict on all of the card's kernels, and return the file of the first variant."""
    paths = [verdicts.keep(subject(card.cards()[index], name), verdict) for name in VARIANTS]
    return paths[0]


def wait_for_startups():
    """Return once the self-tests and compiles that have outlasted their calls are over."""
    wait([begun.future for begun in list(startup._begun.values())])


def hold_the_threads(monkeypatch, until):
    """Make each CPU job wait for a condition. Return a list of whether it held as each began."""
    run, seen = JobRun.run, []

    def held(self, go_on):
        if not self.trainer.job_spec.device.is_gpu:
            seen.append(until())
            while not until() and not self.trainer.signals.stop[0]:
                time.sleep(0.01)
        return run(self, go_on)

    monkeypatch.setattr(JobRun, "run", held)
    return seen


def in_every_process(code, folder):
    """Return an environment in which a new Python finds the emulated cards and runs `code`."""
    require_a_compiler()
    (site := folder / "site").mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text(code)
    (cache := folder / "vmapnets").mkdir(exist_ok=True)
    for kernel in cache_folder().glob("kernel-*"):  # which spares the CPU kernel's compile
        shutil.copy(kernel, cache)
    path = os.pathsep.join([str(site), EMULATING["PYTHONPATH"]])
    return {"PYTHONPATH": path, "NUMBA_CACHE_DIR": str(folder), "JAX_PLATFORMS": "cpu"}


def with_faults(*faults):
    """Return code that replaces each right piece of the kernel's source with a wrong one."""
    return f"""
import cupy
built = cupy.built
def wrongly(code, sanitizers):
    for right, wrong in {faults}:
        assert right in code
        code = code.replace(right, wrong)
    return built(code, sanitizers)
cupy.built = wrongly
"""


def fail_with(error):
    def failing(*arguments, **named):
        raise error

    return failing


class AsTheCpu(CudaEngine):
    """The contract suite asks for the CPU, and with this engine gets the first card."""

    def devices(self, request):
        return Found([CPU]) if request.kind == "cpu" else Found([])

    def refusals(self, recipes, device):
        return super().refusals(recipes, ANY_GPU)

    def group_on(self, device):
        """So slow that a run to compare with, which names no engine, never comes here."""
        card.cards()
        return replace(super().group_on(ANY_GPU), paces=Paces(alone=1e6))
