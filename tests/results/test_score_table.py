"""Every score has one definition, wherever it is reported."""

import shutil

import numpy as np
import pytest
from scipy.special import log_softmax

import vmapnets as vn
from tests.support import ROOT, follow_the_manual, regression, run_python, train


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_the_log_loss_of_confident_mistakes_is_the_same_everywhere(engine, task):
    X, values = regression(40, targets=2)
    y = (values > 5)[:, 0] if task == "classification" else values > 5
    mlp = vn.MLP(hidden=(), epochs=0, init_scale=300)
    study = train(mlp, X, y, validation=(X, y), engine=engine)
    net, ((W, b),) = study[0], study[0].params
    logits = (X - net.scaling.x_mean) / net.scaling.x_scale @ W + b
    pairs = logits[:, None] if task == "classification" else logits[..., None] * [0, 1]
    losses = -np.take_along_axis(log_softmax(pairs, axis=2), y.reshape(40, -1, 1) * 1, axis=2)
    assert losses.max() > 100
    found = [study.table()["val_log_loss"][0], study.evaluate(X, y)["log_loss"][0]]
    found += [model.evaluate(X, y)["log_loss"] for model in (net, study.ensemble(greedy=True))]
    np.testing.assert_allclose(found, losses.mean(), rtol=1e-5)


WITH_MAPE = """
import sys
sys.path.insert(0, sys.argv[1])
import numpy as np, vmapnets as vn
from sklearn.metrics import mean_absolute_percentage_error as mape
from tests.support import ROOT, regression
assert vn.__file__.startswith(sys.argv[1])
(X, y), per, weight = regression(targets=2), np.arange(120) // 80, 1 + np.arange(120) % 3
held, mlps = np.arange(120) % 4 == 0, vn.grid(hidden=4, epochs=3, lr=[0.01, 0.1], seed=range(2))
study = vn.train(mlps, X, y, per=per, validation=held, sample_weight=weight, progress=False)
rows = [held & (per == key) for key in study.table()["key"]]
expected = [mape(y[r], net.predict(X[r]), sample_weight=weight[r]) for net, r in zip(study, rows)]
study.save(path := sys.argv[1] + "/study.npz")
again = study.evaluate(X[held], y[held], per[held], weight[held])["mape"]
for found in (study.table()["val_mape"], vn.load(path).table()["val_mape"], again):
    np.testing.assert_allclose(found, expected, rtol=1e-5)
assert np.isclose(study[0].evaluate(X, y)["mape"], mape(y, study[0].predict(X)))
summary = study[study.table()["key"] == 0].summary(by="val_mape")
assert summary["val_mape"].is_monotonic_increasing and summary["gap_se"].iloc[1] > 0
assert vn.load(ROOT / "tests/data/version_2/study.npz").table()["val_mape"].isna().all()
assert "val_mape" not in vn.train(mlps, X, y[:, 0] > 5, progress=False).table()
"""


def test_a_new_score_is_the_one_entry_that_the_manual_shows(tmp_path):
    shutil.copytree(ROOT / "vmapnets", tmp_path / "vmapnets")
    follow_the_manual(tmp_path, "_scoring/scores.py")
    assert run_python(WITH_MAPE, tmp_path).stderr == ""
