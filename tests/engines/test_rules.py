"""The rules: each gives the same in NumPy, JAX, the kernel and C, and is written nowhere else."""

import ast
import ctypes
import os
import re
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest

from tests import cards, oracle
from tests.support import ROOT, follow_the_manual, run_python
from vmapnets._engines.fused import cache
from vmapnets._engines.fused.kernel import xp
from vmapnets._engines.fused.kernel.compiling import step
from vmapnets._engines.fused.kernel.memory import floats, load, store
from vmapnets._engines.host import LANES
from vmapnets._rules import language
from vmapnets._rules import translation as as_c
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._rules.language import Real, Xp
from vmapnets._rules.losses import LOSSES, RULES, LossKind
from vmapnets._rules.translation import Trace, value_in_place

PACKAGE = ROOT / "vmapnets"
WITH_SLOPES = [*ACTIVATIONS.values(), *RULES[LossKind.POINTWISE], *RULES[LossKind.PAIRED]]
# Up to the hundreds, where a sine is only as good as its reduction of the angle.
Z = np.r_[np.linspace(-8, 8, 1600), np.linspace(-900, 900, 4800)].astype(np.float32)


def by_name(rule):
    return rule.__name__


@pytest.mark.parametrize("rule", WITH_SLOPES, ids=by_name)
def test_each_written_slope_agrees_with_jax_grad(rule):
    rng = np.random.default_rng(0)
    ranges = {"target": (0, 3), "level": (0, 1)}
    given = [rng.uniform(*ranges.get(a.name, (-6, 6)), 500) for a in Trace(rule).arguments]
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        _, *slopes = rule(*given, np)
        derive = jax.grad(lambda *a: rule(*a, jnp)[0].sum(), tuple(range(len(slopes))))
        np.testing.assert_allclose(slopes, jax.jit(derive)(*given), rtol=1e-9, atol=1e-12)


def _activated_in_kernel(rule, z):
    @step
    def activate(source, target, count):
        for at in range(0, count, LANES):
            value, slope = rule(load(floats(source), at), xp)
            store(floats(target), at, value)
            store(floats(target), at + count, slope)

    found = np.empty((2, len(z)), np.float32)
    numba.njit(lambda *given: activate(*given))(z.ctypes.data, found.ctypes.data, len(z))
    return found


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_holds_for_arguments_in_the_hundreds(name):
    with np.errstate(all="ignore"):
        exact = oracle.ACTIVATIONS[name](Z.astype(float))
        slope = np.nan_to_num(oracle.slope(oracle.ACTIVATIONS[name], Z.astype(float)))
    in_kernel = _activated_in_kernel(ACTIVATIONS[name], Z)
    as_for_a_user = {"xla_backend_optimization_level": 3}  # the tests' own level rounds otherwise
    in_jax = jax.jit(lambda z: ACTIVATIONS[name](z, jnp), compiler_options=as_for_a_user)(Z)
    for value in (in_kernel[0], in_jax[0], value_in_place(ACTIVATIONS[name])(Z.copy())):
        np.testing.assert_allclose(value, exact, rtol=1e-6, atol=2e-6)
    for found in (in_kernel[1], in_jax[1]):
        np.testing.assert_allclose(found, slope, atol=2e-5)


def test_the_oracle_lists_every_activation_for_the_other_tests():
    assert set(oracle.ACTIVATIONS) == set(ACTIVATIONS)


def test_a_prediction_works_out_no_slope():
    assert value_in_place(ACTIVATIONS["sine"]).__code__.co_names == ("sin",)


def test_the_kernel_has_every_function_that_a_rule_may_use():
    assert sorted(xp.__all__) == sorted(language.FUNCTIONS)


def test_a_rule_that_leaves_the_language_is_told_so():
    def branching(z: Real, xp: Xp):
        return z if z > 0.0 else -z

    def foreign(z: Real, xp: Xp):
        return xp.arctan(z)

    with pytest.raises(TypeError, match="Use xp.where"):
        Trace(branching)
    with pytest.raises(AttributeError, match="may not use xp.arctan"):
        Trace(foreign)


@pytest.fixture(scope="module", params=["c", "c++"])
def compiled(request, tmp_path_factory):
    compiler = {"c": "cc", "c++": "c++"}[request.param]
    if os.name != "posix" or not shutil.which(compiler):
        pytest.skip(f"needs {compiler}, on POSIX")
    linkage = 'extern "C"' if request.param == "c++" else ""
    text = f"#include <math.h>\n#include <stdbool.h>\n#define RULE {linkage}\n{as_c.source()}"
    library = tmp_path_factory.mktemp("rules") / "rules.so"
    options = ["-Wall", "-Wdouble-promotion", "-Werror", "-shared", "-fPIC", "-o", library]
    command = [compiler, *options, "-x", request.param, "-", "-lm"]
    subprocess.run(command, input=text, text=True, check=True)
    return ctypes.CDLL(library)


C_TYPES = {"f4": ctypes.c_float, "u4": ctypes.c_uint, "?": ctypes.c_bool}


def drawn(symbol, rng, count):
    if symbol.kind != "f4":
        least = {"batches": 4, "last_epoch": 4, "epoch": 2}.get(symbol.name, 0)
        return rng.integers(least, least + (3 if symbol.kind == "u4" else 2), count)
    if symbol.name == "before_best_loss":
        return rng.choice([0.5, np.inf], count)
    is_share = symbol.name in ("target", "level", "warmup", "left")
    return rng.uniform(*((0, 0.9) if is_share else (-5, 5)), count)


def in_numpy(rule, columns):
    """With records put together from the columns, and spread out again in the results."""
    columns, given = iter(columns), []
    for name, kind in rule.__annotations__.items():
        if hasattr(kind, "_fields"):
            given.append(kind(*(next(columns) for _ in kind._fields)))
        elif name != "return":
            given.append(np if name == "xp" else next(columns))
    return jax.tree.leaves(rule(*given))


def test_the_printed_c_gives_what_numpy_does(compiled):
    calls = [(rule.__name__, [], rule) for rule in as_c.SINGLE_RULES]
    for name, choices in as_c.CHOICES.items():
        calls += [(name, [ctypes.c_uint(which)], rule) for which, rule in enumerate(choices)]
    for name, which, rule in calls:
        trace, rng, found = Trace(rule), np.random.default_rng(0), []
        columns = [drawn(a, rng, 200).astype(a.kind) for a in trace.arguments]
        for row in zip(*columns, strict=True):
            given = [C_TYPES[a.kind](v.item()) for a, v in zip(trace.arguments, row, strict=True)]
            results = [C_TYPES[result.kind]() for result in trace.results]
            compiled[f"rule_{name}"](*which, *given, *map(ctypes.byref, results))
            found.append([result.value for result in results])
        expected = np.array(in_numpy(rule, columns), float).T
        np.testing.assert_allclose(found, expected, rtol=2e-5, atol=1e-5, err_msg=rule.__name__)


def test_the_oracle_shares_only_the_hashes():
    text = (ROOT / "tests" / "oracle.py").read_text("utf-8")
    imports = re.findall(r"^ *(?:from|import) (?:vmapnets|tests).*", text, re.M)
    assert imports == ["from vmapnets._rules import hashing"]


def test_no_other_code_goes_by_the_name_of_a_loss():
    for path in set(PACKAGE.rglob("*.py")) - {
        PACKAGE / "_rules/losses.py",
        PACKAGE / "_io/legacy.py",
    }:
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
        assert not texts & set(LOSSES), path


EXTENDED = """
import numpy as np, vmapnets as vn
from tests import cards, oracle
from tests.engines import test_contract
from vmapnets._engines.table import ENGINES
assert vn.__file__.startswith(sys.argv[1])
oracle.ACTIVATIONS["softsign"] = lambda z: z / (1 + z * np.sign(z.real))
cauchy = lambda error: np.log(1 + error**2)
oracle.loss_and_slope = lambda _, out, y: (cauchy(out - y), oracle.slope(cauchy, out - y))
mlps = test_contract.variations(activation="softsign", loss="cauchy")
sys.modules["cupy"], ENGINES["cuda"] = cards.cupy, cards.AsTheCpu()
for engine in ("fused", "cuda", "stacked"):
    test_contract.check(engine, mlps, "cauchy")
X, y, _ = test_contract.problem("cauchy")
study = vn.train(mlps[0], X, y[:, 1:])
error = np.sqrt(np.mean((study[0].predict(X) - study[0](X)) ** 2))
print(error < 1e-5)
"""


@pytest.mark.slow
def test_the_activation_and_the_loss_of_the_manual_work_in_a_rebuilt_kernel(tmp_path):
    """The page's two changes go into a copy of the package, whose kernel would be in the cache."""
    cards.require_a_compiler()
    shutil.copytree(PACKAGE, tmp_path / "vmapnets")
    before = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n"
    place = before + "from vmapnets._engines.fused import cache; print(cache.DIGEST)"
    assert run_python(place).stdout.strip() == cache.DIGEST
    follow_the_manual(tmp_path, "_rules/activations.py", "_rules/losses.py")
    assert run_python(place).stdout.strip() != cache.DIGEST
    found = run_python(before + EXTENDED, tmp_path, NUMBA_CACHE_DIR=str(tmp_path))
    assert found.stdout.split() == ["True"]
