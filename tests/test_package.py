"""The package as a whole: its names, its imports, its wheel and its manual."""

import ast
import doctest
import re
import subprocess
import sys
import zipfile

import pytest

import vmapnets as vn
from tests.support import ROOT, run_python
from vmapnets._engines.cuda.source import source
from vmapnets._settings import spaces

# Each may import only those before it.
LAYERS = ["_arrays", "_atomic", "_rules", "_hashing", "_settings", "_data", "_members", "_engines"]
LAYERS += ["_plan", "_files", "_run", "_export", "_results", "_train", "_check"]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_public_names():
    classes = ["Ensemble", "Halving", "MLP", "Net", "Network", "Quantiles", "Study"]
    expected = [*classes, "concat", "grid", "last", "load", "plan", "sample", "train"]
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


def test_imports_run_one_way():
    for path in (ROOT / "vmapnets").rglob("*.py"):
        own = path.relative_to(ROOT / "vmapnets").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())) if own in LAYERS else ():
            if isinstance(node, ast.ImportFrom) and node.module.startswith("vmapnets"):
                for other in node.module.split(".")[1:2] or [name.name for name in node.names]:
                    assert LAYERS.index(other) <= LAYERS.index(own), f"{path} imports {other}"


@pytest.mark.slow
def test_a_wheel_has_the_cuda_source_and_runs_the_demo_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    code = """
import os, runpy, sys
os.chdir(site := sys.argv.pop())
sys.path[0] = site
import vmapnets
assert vmapnets.__file__.startswith(site)
from vmapnets._engines.cuda.source import source
print(source())
runpy.run_module("vmapnets", run_name="__main__")
"""
    output = run_python(code, tmp_path / "site", PYTHONPATH="").stdout
    assert source() in output and "STEP void forward" in output
    assert "Training 1000 networks" in output
    assert float(re.search(r"unseen rows: ([\d.]+)%", output)[1]) > 95


def test_docstring_examples():
    failed, tried = doctest.testmod(spaces)
    assert (failed, tried > 0) == (0, True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "__main__"}
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists()
    for example in re.findall(r"^```python\n(.*?)^```", text, re.S | re.M):
        for library in ("onnxruntime", "flax.nnx"):  # which lag behind a new Python or JAX
            if library.partition(".")[0] in example:
                pytest.importorskip(library, exc_type=ImportError)
        exec(compile(example, str(page), "exec"), names)
