"""The environment variables of the tests, which JAX reads as it starts.

Nearly all of a stacked test's time goes into XLA's compile, so XLA is told to optimize little and
to keep its programs on disk. With VMAPNETS_TEST_XLA=default it compiles as it does for a user.
"""

import os
import subprocess
import sys
from pathlib import Path

TWO_DEVICES = "--xla_force_host_platform_device_count=2"  # which stand in for two GPUs
QUICK_COMPILES = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"
_CACHE = Path(__file__).parents[1] / ".jax_cache"


def prepare():
    """Set the variables. Workers and other child processes inherit them."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("MPLBACKEND", "Agg")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin on a worker's core
    if TWO_DEVICES in (flags := os.environ.get("XLA_FLAGS", "")):
        return
    flags += f" {TWO_DEVICES}"
    if os.environ.get("VMAPNETS_TEST_XLA") != "default" and _suit_this_machine(QUICK_COMPILES):
        flags += f" {QUICK_COMPILES}"
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(_CACHE))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    os.environ["XLA_FLAGS"] = flags


def _suit_this_machine(flags):
    """XLA ends the process at a flag that it has dropped, and a GPU is tested as it is used."""
    code = "import jax; raise SystemExit(jax.default_backend() != 'cpu')"
    environment = os.environ | {"XLA_FLAGS": flags}
    probe = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    return probe.returncode == 0
