import os

# JAX reads this as it starts: two host devices stand in for two GPUs.
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=2"
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("MPLBACKEND", "Agg")

import pytest
from hypothesis import HealthCheck, settings

from tests import cards
from tests.toy import ToyEngine
from vmapnets._engines.table import ENGINES

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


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
