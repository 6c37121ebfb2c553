"""A checkpoint and pickles that an earlier release made open whole, and train on."""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest

import vmapnets as vn
from tests.data import release_1, version_1
from tests.data.release_1 import more as release_1_more
from tests.support import ROOT

KEPT = ROOT / "tests" / "data"
EXPECTED = json.loads((KEPT / "release_1/expected.json").read_text())
FRAME, LABELS, PER, _ = version_1.rows()


def unpickled(name):
    return pickle.loads((KEPT / f"release_1/{name}.pickle").read_bytes())


def assert_predicts(model, name, tolerance=1e-5):
    found = model.predict_proba(FRAME[:6], PER[:6])
    np.testing.assert_allclose(found, np.array(EXPECTED[name], float), atol=tolerance)


def assert_is_the_search(study, tolerance):
    expected = pd.DataFrame(EXPECTED["table"]).drop(columns=["engine", "device"])
    table = pd.DataFrame(version_1.plain(study.table()))[expected.columns]
    pd.testing.assert_frame_equal(table, expected, rtol=tolerance)
    for name, losses in EXPECTED["history"].items():
        np.testing.assert_allclose(study.history[name], losses, rtol=tolerance)
    assert_predicts(study, "study", tolerance)


def test_the_checkpoint_goes_on_to_the_unbroken_result(engine, tmp_path):
    path = shutil.copy(KEPT / "release_1/checkpoint.npz", tmp_path)
    assert {"interrupted", "pruned"} <= set(vn.load(path).table()["status"])
    assert_is_the_search(release_1.search(checkpoint=path, engine=engine), 1e-3)


def test_a_checkpoint_with_rows_of_no_weight_goes_on_as_it_was_split_and_scaled(tmp_path):
    path = shutil.copy(KEPT / "release_1/weighted_checkpoint.npz", tmp_path)
    expected = vn.load(path).predict(release_1_more.X)
    with pytest.raises(ValueError, match="not a checkpoint of this call"):
        release_1_more.weighted(checkpoint=path, split_seed=1)
    for _ in range(2):  # the second time, it has been written anew
        found = release_1_more.weighted(checkpoint=path).predict(release_1_more.X)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("again", [False, True], ids=["as it was", "saved anew"])
def test_the_pickled_study_predicts_and_trains_on(again, tmp_path):
    study = unpickled("study")
    if again:
        pickle.loads(pickle.dumps(study)).save(tmp_path / "study.npz")
        study = vn.load(tmp_path / "study.npz")
    assert_is_the_search(study, 1e-5)
    assert set(study.table()["engine"]) == {"fused"}
    assert_predicts(study.ensemble(greedy=True), "ensemble")
    more = study.train_more(FRAME, LABELS, epochs=2, per=PER, progress=False)
    assert_predicts(more, "study_further", 1e-3)


@pytest.mark.filterwarnings("ignore:.* repeat an MLP")
def test_the_pickled_study_joins_one_of_today():
    old, new = unpickled("study"), release_1.search()
    joined = vn.concat([old, new])
    assert joined.summary()["members"].tolist() == (2 * old.summary()["members"]).tolist()
    assert_predicts(joined[: len(old)], "study")
    assert len(joined.ensemble(greedy=True))


def test_the_pickled_ensemble_and_net_predict():
    ensemble, net = unpickled("ensemble"), unpickled("net")
    assert_predicts(ensemble, "ensemble")
    assert len(ensemble[PER[0]].nets[0].params) > 1
    spread = net.predict_dist(FRAME[:6])
    np.testing.assert_allclose([spread.mean, spread.std], EXPECTED["net"], rtol=1e-5)
    assert net.mlp == version_1.GAUSSIAN


def test_the_pickled_estimator_predicts_and_fits_again():
    estimator, frame = unpickled("estimator"), FRAME.rename(columns=str)
    np.testing.assert_allclose(estimator.predict_proba(frame[:6]), EXPECTED["estimator"], atol=1e-5)
    assert len(estimator.study_.table()) == 2 * len(release_1.MLPS)
    again = estimator.fit(frame, LABELS).predict_proba(frame[:6])
    np.testing.assert_allclose(again, EXPECTED["estimator"], atol=1e-3)
