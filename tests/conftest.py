import os

# JAX reads this as it starts: two host devices stand in for two GPUs.
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=2"
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("MPLBACKEND", "Agg")

import pytest
from hypothesis import HealthCheck, settings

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


@pytest.fixture(params=[*ENGINES, "toy"])
def engine(request, monkeypatch):
    """The tests that take this are the contract suite."""
    if request.param == "toy":
        monkeypatch.setitem(ENGINES, "toy", ToyEngine())
    return request.param
