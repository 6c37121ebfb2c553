"""What an editor and a type checker make of the public interface."""

import ast
import dataclasses
import re
import subprocess
import sys
from typing import get_args

import pytest

import vmapnets as vn
from tests.support import ROOT
from vmapnets._engines.table import ENGINES, EngineName
from vmapnets._rules.losses import LOSSES, LossName
from vmapnets._settings.spaces import Fields

# Each line with an `ignore` must be an error, and no other may be.
PROGRAM = """
# mypy: warn-unused-ignores
from typing import assert_type

import numpy as np
import scipy.stats

import vmapnets as vn
from vmapnets.sklearn import EnsembleRegressor

X, y = np.ones((9, 2)), [1.0] * 9
mlp = vn.MLP(hidden=8, activation="sine", loss=vn.Quantiles([0.5]), init_scale=(1, 2), warmup=0.1)
assert_type(mlp.hidden, tuple[int, ...])
mlps = vn.grid(hidden=[(8,), (4, 4)], activation=["elu", "tanh"], lr=np.ones(2), seed=range(3))
assert_type(vn.sample(5, lr=scipy.stats.uniform(), loss="poisson"), list[vn.MLP])
study = vn.train(mlps, X, y, cv=3, keep="weights", device="cpu", prune=vn.Halving())
assert_type(study[0], vn.Net)
assert_type(study[np.int64(0)], vn.Net)
assert_type(study[1:], vn.Study)
assert_type(study[np.arange(9) > 2], vn.Study)
assert_type(next(iter(study)), vn.Net)
assert_type(study.best().nets[0].mlp, vn.MLP)
assert_type(study.train_more(X, y, epochs=1).refit(X, y)["key"], vn.Ensemble)
assert_type(vn.concat([study, study]).top(3), list[vn.MLP])
assert_type(vn.concat([study.best().calibrate(X, y)]), vn.Ensemble)
vn.train(vn.sample(2, seeds=3), X, y, init=study[0], callback=lambda s: print(len(s)), every=5)
study.best().predict_interval(X, 0.8, per=y, unknown=study.best())[0].mean()
assert_type(vn.load("file"), vn.Study | vn.Ensemble | vn.Net)
assert_type(EnsembleRegressor().fit(X, y).study_, vn.Study)
vn.MLP(loss=vn.Loss(lambda outputs, y: outputs @ y, outputs=2, predict=abs))
EnsembleRegressor().predict(X).mean() + study.best().to_sklearn().predict(X).mean()
study[0].predict(X).mean() + study[0].predict_dist(X).std + study.predict_quantiles(X)[0]

study[0].predicts(X)  # type: ignore[attr-defined]
study.predict(X, unknown="skip")  # type: ignore[arg-type]
vn.MLP(activation="rellu")  # type: ignore[arg-type]
vn.MLP(loss="poison")  # type: ignore[arg-type]
vn.grid(learning_rate=0.1)  # type: ignore[call-arg]
vn.train(mlp, X, y, keep="none")  # type: ignore[arg-type]
vn.plan(mlp, X, y, engine="quick")  # type: ignore[arg-type]
"""


@pytest.mark.slow
def test_a_type_checker_follows_a_users_program(tmp_path):
    """With the options of `make lint`, so that mypy can use what that has left in its cache."""
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", tmp_path / "program.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    output = result.stdout + result.stderr
    assert re.search(r"(in|checked) 1 source file", output) and "program.py" not in output, output


def test_the_types_list_the_choices_that_there_are():
    assert list(Fields.__annotations__) == [field.name for field in dataclasses.fields(vn.MLP)]
    assert set(get_args(LossName)) == set(LOSSES)
    assert set(get_args(EngineName)) == {"auto", *ENGINES}


def test_no_array_is_annotated_without_its_kind():
    for path in set((ROOT / "vmapnets").rglob("*.py")) - {ROOT / "vmapnets/_util/arrays.py"}:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if annotation := getattr(node, "annotation", None) or getattr(node, "returns", None):
                assert "ndarray" not in ast.unparse(annotation), f"{path}:{node.lineno}"
