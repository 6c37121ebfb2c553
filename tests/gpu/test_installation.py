"""A card that is idle for want of the right packages: the warning, its command, and the extras."""

import re
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
from packaging.requirements import Requirement

import vmapnets as vn
from tests import cards
from tests.emulation import cupy, pynvml
from tests.support import ROOT, assert_same_members, regression, train
from vmapnets._check.report import describe_installation
from vmapnets._engines import installation, verdicts
from vmapnets._engines.verdicts import Verdict
from vmapnets._run.planning import idle_gpu

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = regression(200, 6)
MLPS = vn.grid(hidden=(32, 32), epochs=10, seed=range(10))
JAX = {"jax": "0.10.2", "jaxlib": "0.10.2"}
COLAB = JAX | {"cupy-cuda12x": "14.0.1", "jax-cuda12-plugin": "0.7.2", "jax-cuda12-pjrt": "0.7.2"}
BOTH = COLAB | dict.fromkeys(["jax-cuda13-plugin", "jax-cuda13-pjrt"], "0.10.2")
BOTH |= {"cupy-cuda13x": "14.2.0", "cudf-cu12": "25.10.0"}


@pytest.fixture
def installed(machine, monkeypatch):
    """The versions of the machine's packages, after calls that together would have gained."""
    versions = dict(JAX)
    monkeypatch.setattr(installation, "version", versions.get)
    monkeypatch.setattr(idle_gpu, "LEAST_CALL_SECONDS", 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    idle_gpu.add(60)
    return versions


@pytest.fixture
def without_cupy(installed, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)


def commands(text):
    return re.findall("`(pip .*?)`", text)


def warning(**arguments):
    """Return the only warning of two calls, whose results must be right."""
    with pytest.warns(UserWarning, match="A GPU could speed this up") as caught:
        studies = [train(MLPS, X, Y, device="auto", **arguments) for _ in range(2)]
    assert_same_members(studies[0], train(MLPS, X, Y))
    assert len(caught) == 1 and caught[0].filename.endswith("support.py")
    return str(caught[0].message)


@pytest.mark.parametrize(
    ("driver", "major"), [({}, 13), ({"driver": 12040}, 12), ({"capability": (7, 0)}, 12)]
)
def test_a_driver_with_neither_library_gets_the_command_for_its_cuda(
    without_cupy, monkeypatch, driver, major
):
    for name, value in driver.items():
        monkeypatch.setattr(pynvml.machine, name, value)
    assert commands(warning()) == [f'pip install "cupy-cuda{major}x[ctk]>=14"']


def test_no_command_is_offered_where_there_is_no_driver(without_cupy, monkeypatch):
    monkeypatch.setattr(pynvml.machine, "driver", 0)
    with pytest.raises(RuntimeError, match="the NVIDIA driver is missing") as caught:
        train(MLPS, X, Y, device="gpu")
    assert not commands(str(caught.value))


@pytest.mark.parametrize("query", [name for name in vars(pynvml) if name.startswith("nvml")])
@pytest.mark.parametrize("error", [pynvml.NVMLError("unknown"), UnicodeError("a garbled name")])
def test_a_driver_that_answers_wrongly_still_has_a_card(installed, monkeypatch, query, error):
    monkeypatch.setattr(pynvml, query, cards.fail_with(error))
    assert len(installation.driver().cards) == 1 and installation.extra() == "cuda"


def test_an_executors_workers_warn_through_the_caller(without_cupy):
    with ThreadPoolExecutor(2) as pool:
        assert "CuPy is not installed" in warning(executor=pool)


def test_a_driver_too_old_for_any_package_is_named(without_cupy, monkeypatch):
    monkeypatch.setattr(pynvml.machine, "driver", 11080)
    assert "Update the NVIDIA driver" in warning()


def test_a_cupy_too_new_for_the_driver_is_replaced(installed, machine, monkeypatch):
    installed["cupy-cuda13x"] = "14.2.0"
    monkeypatch.setattr(machine, "driver", 12040)
    monkeypatch.setattr(pynvml.machine, "driver", 12040)
    expected = ["pip uninstall -y cupy-cuda13x", 'pip install "cupy-cuda12x[ctk]>=14"']
    assert commands(warning()) == expected


def test_two_cupys_are_named_when_one_fails(installed, monkeypatch):
    installed |= BOTH
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", cards.fail_with(OSError("no symbol")))
    assert "cupy-cuda12x and cupy-cuda13x are installed together" in (said := warning())
    assert commands(said) == [
        "pip uninstall -y cupy-cuda12x cupy-cuda13x",
        'pip install "cupy-cuda12x[ctk]>=14"',
    ]


def test_a_missing_nvrtc_is_no_verdict_on_the_results(installed, machine, monkeypatch):
    installed["cupy-cuda13x"] = "14.2.0"
    monkeypatch.setattr(machine, "nvrtc", None)
    assert "CuPy finds no NVRTC" in (said := warning())
    assert commands(said) == ['pip install "cupy-cuda13x[ctk]>=14"']
    assert not verdicts.cache_folder().exists()


def test_a_test_that_failed_earlier_is_told_once_in_each_process(installed):
    cards.keep(Verdict(False, cause="it hung"))
    assert "it hung. Run `python -m vmapnets check`" in warning()


def own_loss(prediction, target):
    return ((prediction - target) ** 2).mean()


@pytest.mark.linux
def test_what_only_jax_can_train_gets_the_command_for_jax(installed, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr("vmapnets._engines.stacked.costs.GPU_START_SECONDS", -100)
    with pytest.warns(UserWarning, match="JAX finds no GPU") as caught:
        train(vn.MLP(hidden=(), loss=own_loss, epochs=1), X, Y, device="auto")
    assert commands(str(caught[0].message)) == ['pip install "jax[cuda13]"']


@pytest.mark.parametrize("reason", ["cpu", "short", "hidden", "no driver", "no card"])
def test_nobody_is_warned_who_would_gain_nothing(without_cupy, monkeypatch, reason):
    if reason == "short":
        monkeypatch.setattr(idle_gpu, "_seconds", 0.0)
    elif reason == "hidden":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    elif reason != "cpu":
        monkeypatch.setattr(pynvml.machine, "driver" if reason == "no driver" else "cards", 0)
    study = train(MLPS, X, Y, device="cpu" if reason == "cpu" else "auto")
    assert "Trained on cpu (10 members, fused engine)" in str(study)


@pytest.mark.parametrize(
    ("packages", "cause", "expected"),
    [
        (COLAB, "jax-cuda12-plugin 0.7.2 does not match jaxlib 0.10.2", []),
        (
            BOTH,
            "jax-cuda12-plugin and jax-cuda13-plugin are installed together",
            ["pip uninstall -y jax-cuda13-plugin jax-cuda13-pjrt"],
        ),
    ],
)
def test_the_report_names_plug_ins_that_do_not_go_together(installed, packages, cause, expected):
    installed |= packages
    line = describe_installation().splitlines()[-1]
    assert cause in line and commands(line) == [*expected, 'pip install "jax[cuda12]"']


@pytest.mark.parametrize(
    ("packages", "extra"),
    [
        ("", "cuda"),
        ("nvidia-cuda-runtime-cu12", "cuda12"),
        ("nvidia-cuda-runtime-cu12 cupy-cuda13x", "cuda"),
        ("nvidia-cuda-runtime jax-cuda12-plugin", "cuda12"),
        ("nvidia-cuda-runtime-cu12 cupy-cuda12x cupy-cuda13x cudf-cu13", "cuda"),
    ],
)
def test_the_extra_follows_the_cuda_that_the_environment_uses(installed, packages, extra):
    installed |= dict.fromkeys(packages.split(), "1")
    assert installation.extra() == extra


@pytest.mark.parametrize(("extra", "major"), [("cuda", 13), ("cuda12", 12)])
def test_the_extras_bring_cupy_alone_on_windows(extra, major):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"][
        "optional-dependencies"
    ]

    def names(platform):
        found = map(Requirement, listed[extra])
        return {
            r.name for r in found if not r.marker or r.marker.evaluate({"sys_platform": platform})
        }

    assert names("win32") == {f"cupy-cuda{major}x"}
    assert names("linux") == {f"cupy-cuda{major}x", "jax"}
