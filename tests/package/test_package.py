"""The package as a whole: its names, its imports and its wheel."""

import os
import re
import subprocess
import sys
import zipfile

import pytest

import vmapnets as vn
from tests import cards
from tests.support import ROOT, examples, run_python


def test_the_public_names():
    classes = ["Ensemble", "Halving", "Loss", "MLP", "Net", "Network", "Quantiles", "Study"]
    expected = [
        "ALL",
        "EACH",
        *classes,
        "concat",
        "grid",
        "last",
        "load",
        "plan",
        "sample",
        "train",
    ]
    assert sorted(vn.__all__) == expected
    assert {name for name in vars(vn) if not name.startswith("_")} - {"sklearn"} == set(expected)


def test_importing_is_light_and_changes_no_setting():
    code = """
import os, sys, warnings, numpy
def settings():
    return dict(os.environ), list(warnings.filters), numpy.geterr(), numpy.get_printoptions()
before = settings()
import vmapnets
assert settings() == before
print(*{"jax", "numba", "cupy", "pandas", "sklearn", "matplotlib"} & set(sys.modules))
"""
    assert run_python(code).stdout.split() == []


@pytest.fixture
def from_a_wheel(tmp_path):
    """Code that leaves the checkout, and imports the package from a wheel that was just built."""
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := str(tmp_path / "wheel"))
    return f"""
import os, sys
os.chdir({site!r})
sys.path[0] = {site!r}
import vmapnets as vn
assert vn.__file__.startswith({site!r})
"""


@pytest.mark.slow
def test_a_wheel_runs_the_demo(from_a_wheel):
    code = from_a_wheel + "import runpy; runpy.run_module('vmapnets', run_name='__main__')"
    output = run_python(code, PYTHONPATH="").stdout
    assert "Training 1000 networks" in output
    assert float(re.search(r"unseen rows: ([\d.]+)%", output)[1]) > 95


ON_THE_CARD_AND_THE_CPU = """
import warnings
from functools import partial
warnings.simplefilter("error", UserWarning)
vn.grid, vn.train = partial(vn.grid, epochs={epochs}), partial(vn.train, device="gpu")
{example}
on_the_cpu = vn.train(mlps, X[:400], y[:400], device="cpu")
assert abs(best.predict(X) / on_the_cpu.best().predict(X) - 1).max() < 1e-3
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def test_a_wheel_trains_the_readmes_example_on_an_untested_card(from_a_wheel, tmp_path, kind):
    if kind == "real":
        cards.require_a_card()
        epochs, environment = 20, {"NUMBA_CACHE_DIR": str(tmp_path)}
        environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")  # as a rehearsal sets it
    else:
        epochs, environment = 1, cards.in_every_process("", tmp_path)
    ((example, _),) = examples((ROOT / "README.md").read_text("utf-8"))
    code = ON_THE_CARD_AND_THE_CPU.format(epochs=epochs, example=example)
    output = run_python(from_a_wheel + code, **environment).stdout
    assert re.search(r"Trained on gpu:\d \(1,?000 members, cuda engine\)\n", output)
