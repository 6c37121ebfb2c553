"""The name of the fused kernel's file depends on all that is compiled, and on nothing else.

No test here compiles. Each case edits a copy of the package and asks it for `cache_file()`.
"""

import json
import math
import re
import shutil
from collections import namedtuple
from enum import IntEnum

import numpy as np
import pytest

from tests.support import ROOT, run_python
from vmapnets._engines.fused import cache
from vmapnets._engines.fused.fingerprint import describe
from vmapnets._rules import hashing

KERNEL = "_engines/fused/kernel/"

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
    try:
        names[folder.name] = cache.cache_file().name
    except TypeError as error:
        names[folder.name] = str(error)
print(json.dumps(names))
"""


def replaced(file, old, new):
    def edit(package):
        text = (package / file).read_text()
        assert old in text, f"{file} has changed, and this case needs another line to edit"
        (package / file).write_text(text.replace(old, new, 1))

    return edit


def appended(file, line):
    def edit(package):
        (package / file).write_text(f"{(package / file).read_text()}\n{line}\n")

    return edit


def with_other_prose(package):
    """Reword every docstring, comment and error message, and move every line."""
    for path in package.rglob("*.py"):
        text = re.sub(r'(?m)(\A|:\n +)"""', r'\1"""More\nwords. ', path.read_text())
        text = re.sub(r"(  |^)# ", r"\1# More words. ", text, flags=re.M)
        text = re.sub(r'(Error\(\s*f?")', r"\1More words. ", text)
        path.write_text("# A new comment.\n" + text)


NEW_IMPORT = appended(KERNEL + "update.py", "from vmapnets._rules.hashing import NEW")
SAME = {
    "prose": [with_other_prose],
    "new docstrings": [
        replaced("_rules/encodings.py", "    return xp.min", '    """Words."""\n    return xp.min'),
        replaced(
            KERNEL + "transfer.py", "float) -> None:\n", 'float) -> None:\n    """Words."""\n'
        ),
    ],
    "code that is not compiled": [
        appended("_rules/hashing.py", "def seed_keys(seeds): return seeds"),
        appended("_rules/losses.py", "DEFAULT_LOSSES['regression'] = 'mae'"),
        appended("_data/split/splits.py", "UNRELATED = 1"),
        appended("_engines/fused/layout.py", "_ROW_OVERHEAD = 300"),
        appended("_engines/fused/trainer.py", "_WORK_A_SECOND = 1e9"),
    ],
}
DIFFERENT = {
    "a rule": [replaced("_rules/activations.py", "0.01 * z", "0.02 * z")],
    "a function that a rule calls": [replaced("_rules/losses.py", "small + 1.0", "small - 1.0")],
    "a constant of a hash": [appended("_rules/hashing.py", "_GOLDEN = np.uint32(1)")],
    "a record's dtype": [replaced("_state/recipes.py", '("patience", "u4")', '("patience", "f4")')],
    "an imported constant": [appended("_data/encode/target_means.py", "INNER_FOLDS += 1")],
    "an imported function": [replaced("_data/split/splits.py", "count % taken", "taken % count")],
    "the order of activations": [
        appended("_rules/activations.py", "ACTIVATIONS['elu'] = ACTIVATIONS.pop('elu')")
    ],
    "the order of losses": [appended("_rules/losses.py", "RULES[LossKind.POINTWISE].reverse()")],
    "a line of the kernel": [replaced(KERNEL + "update.py", "weight -= rate", "weight += rate")],
    "a top-level statement": [replaced(KERNEL + "simd.py", '_extreme("<")', '_extreme("<=")')],
    "a new import": [NEW_IMPORT, appended("_rules/hashing.py", "NEW = 1")],
    "a new import of another value": [NEW_IMPORT, appended("_rules/hashing.py", "NEW = 2")],
}
REFUSED = {"an unknown object": [NEW_IMPORT, appended("_rules/hashing.py", "NEW = object()")]}


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copies")
    for case, edits in (SAME | DIFFERENT | REFUSED).items():
        shutil.copytree(ROOT / "vmapnets", folder / case, ignore=shutil.ignore_patterns("*.pyc"))
        for edit in edits:
            edit(folder / case)
    return json.loads(run_python(NAMES, folder, PYTHONHASHSEED="random").stdout)


def test_only_what_is_compiled_changes_the_name(names):
    """The cases share one test, so that parallel workers do not each make the copies."""
    original = cache.cache_file().name
    assert {case: names[case] for case in SAME} == dict.fromkeys(SAME, original)
    taken = {original}
    for case in DIFFERENT:
        assert names[case].startswith("kernel-") and names[case] not in taken, case
        taken.add(names[case])
    assert "cannot describe <object" in names["an unknown object"]


def test_values_that_compile_differently_are_described_differently():
    def times(factor):
        return lambda x: x * factor

    values = [1, 1.0, True, "1", np.uint32(1), np.int32(1), 0.0, -0.0, (1, 2), [1, 2], {1, 2}]
    values += [{"a": 1, "b": 2}, {"b": 2, "a": 1}, np.zeros(2), np.zeros((2, 1)), np.ones(2)]
    values += [np.dtype([("a", "u1"), ("b", "f4")], align=align) for align in (False, True)]
    values += [math.sin, math.cos, times(2), times(3), lambda x=1: x, lambda x=2: x]
    for fields in ("a b", "b a"):
        values += [IntEnum("Kind", fields, module="vmapnets")]
        values += [namedtuple("Pair", fields, module="vmapnets")]
    described = [repr(describe(value, [])) for value in values]
    assert len(set(described)) == len(values)
    assert " at 0x" not in "".join(described)


def imports_late():
    from vmapnets._rules.hashing import SHUFFLE_ROUNDS

    return SHUFFLE_ROUNDS


@pytest.mark.parametrize(
    "value",
    [
        object(),
        hashing,
        lambda: hashing.ORDER,
        cache._Cache,
        {}.get,
        np.array([None]),
        imports_late,
    ],
    ids=["object", "module", "through a module", "class", "method", "objects", "late import"],
)
def test_what_cannot_be_described_is_an_error(value):
    with pytest.raises(TypeError, match="The kernel's cache cannot"):
        describe(value, [])
