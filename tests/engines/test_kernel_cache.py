"""The name of the fused kernel's files depends on all that is compiled, and on nothing else.

No test here compiles. Each case edits a copy of the package and asks it for `DIGEST`.
"""

import ast
import importlib
import json
import shutil

from tests.support import ROOT, run_python
from vmapnets._engines.fused import cache

# One process serves all copies, so that Numba is imported once.
NAMES = """
import json, pathlib, shutil, sys
names = {}
for folder in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    for module in [module for module in sys.modules if module.startswith("vmapnets")]:
        del sys.modules[module]
    package = sys.modules["vmapnets"] = type(sys)("vmapnets")  # without its slow `__init__`
    package.__path__ = [str(folder)]
    from vmapnets._engines.fused import cache
    shutil.rmtree(folder)  # the name must come from what was imported
    names[folder.name] = cache.DIGEST
print(json.dumps(names))
"""
# Each case is a file, and a line that is appended to it.
CHANGES = {
    "a rule": ("_rules/activations.py", "def relu(z, xp): return z, z"),
    "a hash": ("_rules/hashing.py", "_GOLDEN = np.uint32(1)"),
    "a dtype": ("_state/recipes.py", "RECIPE = np.dtype(RECIPE.descr[::-1])"),
    "an imported constant": ("_data/encode/target_means.py", "INNER_FOLDS += 1"),
    "the fields of Kinds": ("_engines/kinds.py", "Kinds._fields = Kinds._fields[::-1]"),
    "the kernel": ("_engines/fused/kernel/update.py", "pass"),
}


def is_compiled(path):
    return path.parent.name in ("kernel", "_rules") and path.name != "translation.py"


def test_only_what_is_compiled_changes_the_name(tmp_path):
    for case in [*CHANGES, "all else"]:
        shutil.copytree(ROOT / "vmapnets", tmp_path / case, ignore=shutil.ignore_patterns("*.pyc"))
    edits = [(tmp_path / case / file, line) for case, (file, line) in CHANGES.items()]
    others = [path for path in (tmp_path / "all else").rglob("*.py") if not is_compiled(path)]
    for path, line in edits + [(path, "UNRELATED = 1") for path in others]:
        path.write_bytes(path.read_bytes() + f"\n{line}\n".encode())
    names = json.loads(run_python(NAMES, tmp_path, PYTHONHASHSEED="random").stdout)
    assert names["all else"] == cache.DIGEST
    assert len(set(names.values())) == len(names)


def test_the_kernel_imports_nothing_that_the_name_would_miss():
    """From the rest of the package it may take constants and annotations, but no code."""
    for path in filter(is_compiled, (ROOT / "vmapnets").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            is_covered = module.startswith((cache.KERNEL, cache.RULES, "vmapnets._util.arrays"))
            if module.startswith("vmapnets") and not is_covered:
                assert path.parent.name == "kernel", f"{path} imports {module}"
                for name in node.names:
                    value = getattr(importlib.import_module(node.module), name.name)
                    is_fields = name.name == "Kinds"  # whose names reach the key through PACK
                    assert isinstance(value, cache.CONSTANTS) or is_fields, f"{path}: {name.name}"
