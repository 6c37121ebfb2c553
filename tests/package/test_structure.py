"""The package is laid out as its architecture page says, and its public names are documented."""

import ast
import doctest
import inspect
import re
import shutil
import subprocess
from collections import Counter
from pathlib import PurePosixPath

import numpy as np
import pytest

import vmapnets as vn
from tests.support import ROOT, regression
from vmapnets import sklearn

PACKAGE = ROOT / "vmapnets"
PAGE = (ROOT / "docs" / "architecture.md").read_text("utf-8")


def imports():
    """Yield each module's path within the package, with each module or name that it imports."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("vmapnets."):
                for name in node.names:
                    yield path.relative_to(PACKAGE), [*node.module.split(".")[1:], name.name]


def test_imports_run_one_way_in_the_order_of_the_page():
    first_cells = re.findall(r"^\| (`.*?) \|", PAGE.split("## Glossary")[0], re.M)
    layers = [*re.findall(r"`(\w+)", " ".join(first_cells)), "__init__"]
    assert set(layers) == {path.stem for path in PACKAGE.iterdir()} - {"py", "__pycache__"}
    for path, imported in imports():
        own = path.parts[0].removesuffix(".py")
        assert layers.index(imported[0]) <= layers.index(own), f"{path} imports {imported}"


def test_only_the_engines_and_the_check_import_an_engine():
    for path, imported in imports():
        if imported[0] == "_engines" and imported[1] in ("fused", "cuda", "stacked"):
            is_its_own = path.parts[:2] == ("_engines", imported[1])
            assert is_its_own or path.parts[0] == "_check" or path.name == "table.py", path


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_no_folder_has_more_than_20_files():
    listed = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True)
    paths = listed.stdout.splitlines() or pytest.skip("this is not a checkout")
    counts = Counter(str(PurePosixPath(path).parent) for path in paths)
    assert {folder: count for folder, count in counts.items() if count > 20} == {}


def test_every_file_that_is_named_exists():
    """On the architecture page, and in the package's docstrings and comments."""
    files = [
        path.as_posix() for path in (PACKAGE, *PACKAGE.rglob("*"), *(ROOT / "tests").rglob("*"))
    ]
    sources = {path.name: path.read_text("utf-8") for path in PACKAGE.rglob("*.cu*")}
    sources |= {str(path): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}
    for where, text in (sources | {"the page": PAGE}).items():
        for name in re.findall(r"`([\w/]+(?:\.py|\.cuh?|/))`", text):
            assert any(file.endswith(f"/{name.rstrip('/')}") for file in files), (where, name)


def public():
    study = vn.train(vn.MLP(epochs=0), *regression(), progress=False)
    found = {name: getattr(vn, name) for name in vn.__all__}
    found |= {name: getattr(sklearn, name) for name in sklearn.__all__}
    found |= {"Plots": type(study.plot), "Plan": vn.Plan, "Learner": vn.Learner}
    found |= {"Distribution": vn.Distribution, "Scaling": vn.Scaling}
    for name, value in found.items():
        yield name, value
        for base in getattr(value, "__mro__", ()):
            for attribute, member in vars(base).items():
                is_ours = base.__module__.startswith("vmapnets")
                is_code = inspect.isroutine(member) or isinstance(member, property)
                is_field = inspect.ismemberdescriptor(member) or attribute.startswith("set_")
                if is_ours and is_code and not is_field and not attribute.startswith("_"):
                    yield f"{name}.{attribute}", getattr(value, attribute)


def test_every_public_name_has_a_docstring_that_names_its_arguments():
    made_by_the_package = ("Study", "Net", "Ensemble", "Plots", "Plan", "Learner")
    for name, value in public():
        assert (text := inspect.getdoc(value)), name
        if callable(value) and name not in (*made_by_the_package, "plan"):
            for argument in inspect.signature(value).parameters.keys() - {"self", "fields"}:
                assert re.search(rf"\b{argument}\b", text), f"{name} does not name {argument}"


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs" / "reference" / "api.md").read_text("utf-8")
    assert [name for name, _ in public() if not re.search(rf"\b{name.split('.')[0]}\b", page)] == []


@pytest.mark.parametrize("name", [*sorted({*vn.__all__} - {"last"}), "Learner", *sklearn.__all__])
def test_the_main_names_have_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (X, y), value = regression(100), getattr(sklearn if name in sklearn.__all__ else vn, name)
    names = {"vn": vn, "np": np, "X": X, "y": y, name: value}
    example = doctest.DocTestParser().get_doctest(value.__doc__, names, name, None, None)
    failed, tried = doctest.DocTestRunner().run(example)
    assert (failed, tried > 0) == (0, True)
