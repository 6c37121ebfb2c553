"""Cards for the tests of the CUDA engine: a real one, and those of `emulation/`."""

import inspect
import math
import os
import shutil
import sys
from dataclasses import replace

import pytest

from tests.emulation import cupy, pynvml
from tests.support import ROOT
from vmapnets._engines import installation
from vmapnets._engines.contract import Found, Request
from vmapnets._engines.cuda import card
from vmapnets._engines.cuda.engine import CudaEngine
from vmapnets._engines.device import ANY_GPU, CPU
from vmapnets._engines.verdicts import Paces

EMULATION = ROOT / "tests" / "emulation"
# For `run_python`: a process in which `import cupy` gives the emulation.
EMULATING = {"PYTHONPATH": os.pathsep.join([str(EMULATION), str(ROOT)])}


def require_a_compiler():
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
