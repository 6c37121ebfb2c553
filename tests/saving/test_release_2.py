"""The files, checkpoints and pickles of release 5993300 open whole, and train on."""

import json
import pickle
import shutil

import jax
import numpy as np
import pandas as pd
import pytest

import vmapnets as vn
from tests.data import release_2
from tests.data.release_2 import FRAME, FUNCTIONS, LABELS, NUMBERS, PER, WEIGHT, Y, corrected
from tests.data.version_1 import plain
from tests.support import ROOT, follow_the_manual, run_python

KEPT = ROOT / "tests" / "data" / "release_2"
EXPECTED = json.loads((KEPT / "expected.json").read_text())
ROWS, KEYS = FRAME[30:42], PER[30:42]
with_the_same_versions = pytest.mark.skipif(
    release_2.versions() != EXPECTED["versions"], reason="digests depend on Python and JAX"
)


@pytest.fixture(scope="module")
def pickled():
    return pickle.loads((KEPT / "models.pickle").read_bytes())


@pytest.fixture(params=["file", "pickle", "saved anew", "pickled anew"])
def kept(request, pickled, tmp_path):
    def model(name):
        if request.param == "file":
            return vn.load(KEPT / f"{name}.npz", functions=FUNCTIONS)
        if request.param == "saved anew":
            vn.load(KEPT / f"{name}.npz").save(tmp_path / "new.npz")
            return vn.load(tmp_path / "new.npz", functions=FUNCTIONS)
        found = pickled[name]
        return found if request.param == "pickle" else pickle.loads(pickle.dumps(found))

    return model


def assert_close(found, name, tolerance=1e-5):
    expected = np.array(EXPECTED[name], float)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def assert_table(study, name, tolerance=1e-5):
    table, expected = pd.DataFrame(plain(study.table())), pd.DataFrame(EXPECTED[name])
    pd.testing.assert_frame_equal(table, expected, rtol=tolerance, check_like=True)


def test_a_study_with_encodings_predicts_and_trains_on(kept):
    study = kept("study")
    assert_table(study, "table")
    assert_close(study.predict(ROWS, KEYS), "study")
    more = study.train_more(FRAME, Y, per=PER, sample_weight=WEIGHT, epochs=2, progress=False)
    assert_close(more.predict(ROWS, KEYS), "study_further", 1e-3)


def test_calibrated_ensembles_and_a_net_predict(kept):
    assert_close(kept("ensemble").predict_interval(ROWS, 0.8, KEYS), "ensemble")
    assert_close(kept("tempered").predict_proba(ROWS), "tempered")
    assert_close(kept("net").predict(ROWS), "net")


def test_a_study_with_custom_functions_predicts_and_trains_on(kept, request):
    study = kept("custom")
    assert_table(study, "custom_table")
    assert_close(study.predict(NUMBERS[:6]), "custom")
    assert_close(kept("custom_net").predict(NUMBERS[:6])[None], "custom")
    if "pickle" in request.node.callspec.id:
        # The pickle holds a scorer of scikit-learn's, which its older versions cannot call.
        pytest.importorskip("sklearn", minversion="1.9")
    more = study.train_more(NUMBERS, Y, epochs=2, progress=False)
    assert_close(more.predict(NUMBERS[:6]), "custom_further", 1e-3)


def test_a_fine_tuned_study_keeps_its_init(kept):
    study = kept("tuned")
    assert_table(study, "tuned_table")
    assert_close(study.predict_proba(ROWS), "tuned")
    with pytest.warns(UserWarning, match="repeat an MLP"):
        assert len(vn.concat([study, release_2.tuned(vn.load(KEPT / "donor.npz"))])) == 2


@with_the_same_versions
def test_losses_of_one_name_are_told_apart():
    study = vn.load(KEPT / "namesakes.npz", functions=release_2.LAMBDAS[::-1])
    more = study.train_more(NUMBERS, Y, epochs=2, progress=False)
    assert_close(more.predict(NUMBERS[:6]), "namesakes_further", 1e-3)


@pytest.mark.filterwarnings("ignore:.* repeat an MLP")
def test_a_study_that_has_functions_by_name_joins_one_of_today(pickled):
    for saved in (pickled["by_name"], vn.load(KEPT / "custom.npz")):
        assert len(vn.concat([saved, release_2.custom()]).summary()) == 1


@pytest.mark.parametrize(
    ("name", "call", "table"),
    [
        ("checkpoint", release_2.encoded, "table"),
        pytest.param(
            "custom_checkpoint", release_2.custom, "custom_table", marks=with_the_same_versions
        ),
        (
            "tuned_checkpoint",
            lambda **more: release_2.tuned(vn.load(KEPT / "donor.npz"), **more),
            "tuned_table",
        ),
    ],
)
def test_a_checkpoint_goes_on_to_the_unbroken_result(name, call, table, tmp_path):
    path = shutil.copy(KEPT / f"{name}.npz", tmp_path)
    assert "interrupted" in set(vn.load(path).table()["status"])
    with pytest.raises(ValueError, match="not a checkpoint of this call"):
        call(checkpoint=path, split_seed=1)
    for _ in range(2):  # the second time, it has been written anew
        assert_table(call(checkpoint=path), table, 1e-3)


def test_the_estimators_predict_and_fit_again(pickled):
    for tolerance in (1e-5, 1e-3):
        assert_close(pickled["regressor"].predict(ROWS), "regressor", tolerance)
        assert_close(pickled["classifier"].predict_proba(ROWS), "classifier", tolerance)
        pickled["regressor"].fit(FRAME, Y)
        pickled["classifier"].fit(FRAME, LABELS)


@pytest.mark.parametrize("again", [False, True], ids=["as they were", "pickled anew"])
def test_settings_and_small_results_open(pickled, again):
    found = pickle.loads(pickle.dumps(pickled)) if again else pickled
    *mlps, by_name = found["mlps"]
    assert mlps == [release_2.ENCODED[3], release_2.CUSTOM, vn.MLP(loss=vn.Quantiles([0.1, 0.9]))]
    assert (by_name.network.name, by_name.loss.name) == ("layer", "log_cosh")
    assert found["arguments"] == [vn.Halving(2, 2), vn.last(0.25)]
    functions = [vn.train, vn.plan, vn.load, vn.concat, vn.grid, vn.sample, vn.last]
    assert found["functions"] == functions
    assert repr(found["plan"]) == EXPECTED["plan"]
    spread = found["ensemble"].predict_dist(ROWS, KEYS)
    np.testing.assert_allclose(found["distribution"].std, spread.std, rtol=1e-5)
    np.testing.assert_equal(vars(found["scaling"]), vars(found["net"].scaling))
    assert_close(pickle.loads((KEPT / "protocol_0.pickle").read_bytes()).predict(ROWS), "net")


def test_networks_of_equinox_and_flax_open(pickled):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    made = vn.Network.equinox(release_2.equinox_layer), vn.Network.flax(release_2.flax_layer)
    for network, expected in zip(pickled["modules"], made, strict=True):
        assert network == expected == pickle.loads(pickle.dumps(network))
        assert network.apply(network.init(jax.random.key(0), 3, 2), np.ones(3), None).shape == (2,)


WITH_A_NEW_FIELD = """
import shutil, sys
sys.path.insert(0, sys.argv[1])
from dataclasses import replace
import pytest, vmapnets as vn
from tests.data import release_2
assert vn.__file__.startswith(sys.argv[1])
for name in ("study", "tuned"):
    assert {net.mlp.nesterov for net in vn.load(f"{sys.argv[2]}/{name}.npz")} == {False}
path = shutil.copy(f"{sys.argv[2]}/checkpoint.npz", sys.argv[1])
same, release_2.ENCODED = release_2.ENCODED, [replace(m, nesterov=True) for m in release_2.ENCODED]
with pytest.raises(ValueError, match="not a checkpoint of this call"):
    release_2.encoded(checkpoint=path)
release_2.ENCODED = same
assert "interrupted" not in set(release_2.encoded(checkpoint=path).table()["status"])
"""


@pytest.mark.slow
def test_old_files_get_the_default_of_a_field_that_is_added_as_the_manual_shows(tmp_path):
    shutil.copytree(ROOT / "vmapnets", tmp_path / "vmapnets")
    follow_the_manual(tmp_path, "_settings/mlp.py")
    assert run_python(WITH_A_NEW_FIELD, tmp_path, KEPT).stderr == ""


CORRECTED = json.loads((KEPT / "corrected" / "expected.json").read_text())


def test_calibrated_quantiles_keep_their_intervals_also_beside_new_ones(tmp_path):
    old = vn.load(KEPT / "corrected" / "quantiles.npz")
    old.save(tmp_path / "again.npz")
    for each in (old, vn.load(tmp_path / "again.npz"), pickle.loads(pickle.dumps(old))):
        np.testing.assert_allclose(
            each.predict_interval(ROWS, 0.8, KEYS), CORRECTED["quantiles"], 1e-5
        )

    only_south = vn.train(old.nets[1].mlp, FRAME[36:], Y[36:], per=PER[36:], **release_2.RUN)
    south = only_south.ensemble().calibrate(FRAME[36:], release_2.NEW_Y[36:], PER[36:])
    found = np.array(vn.concat([old, south]).predict_interval(ROWS, 0.8, KEYS))
    np.testing.assert_allclose(found[:, :6], np.array(CORRECTED["quantiles"])[:, :6], 1e-5)
    np.testing.assert_allclose(found[:, 6:], south.predict_interval(ROWS[6:], 0.8, KEYS[6:]), 1e-5)
    assert not np.allclose(found[:, 6:], np.array(CORRECTED["quantiles"])[:, 6:], 0.01)


@pytest.mark.parametrize(
    ("call", "X"), [(corrected.wild, corrected.SPARSE), (corrected.renamed, NUMBERS)]
)
def test_a_checkpoint_goes_on_as_it_began_where_new_calls_differ(call, X, tmp_path):
    path = shutil.copy(KEPT / "corrected" / f"{call.__name__}_checkpoint.npz", tmp_path)
    for _ in range(2):
        found = call(checkpoint=path).predict(X[:6])
        np.testing.assert_allclose(found, CORRECTED[call.__name__], 1e-3)
