"""Containers' limits, GPU back ends that do not start, and private interfaces that go away."""

import tomllib

import jax
import joblib
import pytest

import vmapnets as vn
from tests.support import ROOT, has_gpu, regression, run_python
from vmapnets._engines.contract import OutOfMemory
from vmapnets._engines.stacked import devices
from vmapnets._run.planning import hardware
from vmapnets._run.planning.hardware import available_threads
from vmapnets._util import checks as memory

X, Y = regression(60, 3)


def test_threads_are_the_cores_that_joblib_finds_within_omp_num_threads(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 7)
    monkeypatch.setattr(hardware, "_cores", hardware._cores.__wrapped__)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert available_threads() == 7
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert available_threads() == 3


@pytest.mark.parametrize(
    "limits", [("max", "200000000\n"), ("200000000\n", None), (None, "200000000")]
)
def test_either_kind_of_container_limits_the_memory(limits, tmp_path, monkeypatch):
    paths = [tmp_path / "v2", tmp_path / "v1"]
    for path, limit in zip(paths, limits, strict=True):
        if limit:
            path.write_text(limit)
    monkeypatch.setattr(memory, "CGROUP_LIMITS", paths)
    with pytest.raises(MemoryError, match="this machine has 200.0 MB"):
        vn.plan(vn.MLP(hidden=(4000, 4000)), X, Y)


@pytest.mark.linux
def test_the_process_own_limit_counts_too():
    code = """
import resource
import numpy as np, vmapnets as vn
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
try:
    vn.plan(vn.MLP(hidden=(20_000, 20_000)), np.eye(30), np.arange(30.0), device="cpu")
except MemoryError as error:
    print(error)
"""
    assert "this machine has 2.1 GB" in run_python(code).stdout


ASKING_FOR_A_GPU = """
import sys
sys.path.insert(0, sys.argv[1])
from tests.support import *
X, y = regression(60, 3)
for _ in range(2):
    try:
        train(vn.MLP(epochs=1), X, y, device="gpu")
    except RuntimeError as error:
        print(error)
print(*train(vn.MLP((), epochs=0), X, y, device="auto", engine="stacked").table()["device"])
"""


@pytest.mark.parametrize("platforms", ["", "cuda"])
@pytest.mark.slow
def test_a_back_end_that_does_not_start_is_reported_with_its_cause(platforms, tmp_path):
    if has_gpu():
        pytest.skip("there is a GPU")
    (tmp_path / "jax_plugins").mkdir()
    plug_in = "def initialize():\n    raise RuntimeError('the driver is too old')\n"
    (tmp_path / "jax_plugins" / "broken.py").write_text(plug_in)
    *errors, device = run_python(
        ASKING_FOR_A_GPU, tmp_path, JAX_PLATFORMS=platforms
    ).stdout.splitlines()
    assert len(errors) == 2 and device == "cpu"
    for error in errors:
        assert "has a GPU back end" in error and "the driver is too old" in error
        assert ("JAX_PLATFORMS is 'cuda'" in error) == bool(platforms)
        assert "Run `nvidia-smi`" in error or "Run `pip" in error


def test_there_is_an_extra_for_each_cuda():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"][
        "optional-dependencies"
    ]
    assert "jax[cuda13]" in extras["cuda"][0] and "jax[cuda12]" in extras["cuda12"][0]


def test_a_result_is_awaited_before_it_is_copied():
    class Failed:
        def block_until_ready(self):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")

        def __array__(self):
            raise AssertionError("this would abort the process")

    with pytest.raises(OutOfMemory):
        devices.fetch([Failed()])


@pytest.mark.slow
def test_without_the_private_interfaces_loading_and_training_still_work():
    code = """
import sys, warnings
import numpy._core._multiarray_umath as umath, jax, jaxlib.xla_client, numba.core.codegen
jax.devices("cpu")  # JAX itself would have moved to another name
del umath.__cpu_features__, jaxlib.xla_client.make_cpu_client, numba.core.codegen.JITCodeLibrary
from tests.support import *
X, y = regression(60, 3)
print(len(vn.load(ROOT / "tests/data/version_1/ensemble.npz")) > 0)
with warnings.catch_warnings(record=True) as caught:
    print(*train(vn.MLP((), epochs=1), X, y).table()[["engine", "status"]].iloc[0])
print(*(w.message for w in caught if w.category is UserWarning))
try:
    train(vn.MLP((), epochs=1), X, y, engine="fused")
except ValueError as error:
    print(error)
"""
    loaded, trained, warning, error = run_python(code).stdout.splitlines()
    assert (loaded, trained) == ("True", "stacked finished") and "may be slower" in warning
    assert "fused engine cannot run here" in error and "JITCodeLibrary" in error
