"""The kept files of each format version open, predict and train on."""

import json
import pickle
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd
import pytest

import vmapnets as vn
from tests import oracle
from tests.data import release_2, version_1, version_2, version_3
from tests.networks import RESIDUAL
from tests.support import ROOT, contents, flat

KEPT = ROOT / "tests" / "data"
EXPECTED = json.loads((KEPT / "version_1/expected.json").read_text())
EXPECTED_2 = json.loads((KEPT / "version_2/expected.json").read_text())


def by_the_oracle(net, member, epochs):
    """A member of the kept study, trained on by hand from the numbers in its file."""
    (frame, y, _, weight), (_, file) = version_1.rows(), contents(KEPT / "version_1/study.npz")
    columns = {"größe": frame["größe"], 7: frame[7], "7 is missing": frame[7].isna()}
    columns |= {f"colour={c}": frame["colour"] == c for c in set(frame["colour"])}
    x, scaling = np.array([columns[name] for name in net.input_names], float).T, net.scaling
    x = (np.where(np.isnan(x), scaling.x_fill, x) - scaling.x_mean) / scaling.x_scale
    lists = np.split(file["splits.rows"], np.cumsum(file["splits.count"]))
    own, _, held = lists[4 * file["members.split"][member] :][:3]
    shapes = [part.shape for layer in net.params for part in layer]

    def parts(name):
        vector = np.split(file[name].astype(float), np.cumsum(file[f"{name}.lengths"]))[member]
        copies = shapes * (len(vector) // len(flat(net)))
        pieces = np.split(vector, np.cumsum([np.prod(shape) for shape in copies], dtype=int))
        return [piece.reshape(shape) for piece, shape in zip(pieces, copies, strict=False)]

    epoch, updates, kept, loss = (
        file[f"progress.{name}"][member].item()
        for name in ("epoch", "updates", "kept_epoch", "best_loss")
    )
    first, second = parts("moments")[: len(shapes)], parts("moments")[len(shapes) :]
    start = oracle.Start(parts("weights"), first, second, epoch, updates, parts("best"), kept, loss)
    rows, labels = np.r_[own, held], np.unique(y, return_inverse=True)[1][:, None] * 1.0
    given = x[rows], labels[rows], "cross_entropy", weight[rows], np.isin(rows, held)
    return oracle.train_on(replace(net.mlp, epochs=epochs), start, *given)


def test_the_study_of_version_1_opens_predicts_and_trains_on():
    study, (frame, y, per, weight) = vn.load(KEPT / "version_1/study.npz"), version_1.rows()
    assert study.classes.tolist() == ["low", "μέσο", "高"]
    found = study.predict_proba(frame[:6], per[:6])
    np.testing.assert_allclose(found, np.array(EXPECTED["study"], float), atol=1e-5)
    expected = pd.DataFrame(EXPECTED["table"])
    table = pd.DataFrame(version_1.plain(study.table()))[expected.columns]
    pd.testing.assert_frame_equal(table, expected)
    assert len(study.ensemble(greedy=True))

    # After cv, this is refused unless the data is recognised as the same.
    more = study.train_more(frame, y, epochs=2, per=per, sample_weight=weight, progress=False)
    assert more.table()["epochs_run"].tolist() == EXPECTED["epochs_run_further"]
    found = more.predict_proba(frame[:6], per[:6])
    assert np.isnan(found).tolist() == np.isnan(np.array(EXPECTED["study_further"], float)).tolist()
    trained = np.flatnonzero(more.table()["epochs_run"] > study.table()["epochs_run"])
    assert len(trained) > 4
    for member in trained:
        expected = by_the_oracle(study[member], member, epochs=2)
        np.testing.assert_allclose(flat(more[member]), expected.flat(), atol=1e-4)


def test_the_ensemble_and_net_of_version_1_open_and_predict():
    frame, _, per, _ = version_1.rows()
    ensemble, net = (vn.load(KEPT / f"version_1/{name}.npz") for name in ("ensemble", "net"))
    found = ensemble.predict_proba(frame[:6], per[:6])
    np.testing.assert_allclose(found, EXPECTED["ensemble"], atol=1e-5)
    spread = net.predict_dist(frame[:6])
    np.testing.assert_allclose([spread.mean, spread.std], EXPECTED["net"], rtol=1e-5)
    assert net.mlp == version_1.GAUSSIAN and np.isfinite(flat(net)).all()


@pytest.mark.parametrize("path", sorted(KEPT.rglob("*.npz")), ids=lambda p: "/".join(p.parts[-2:]))
def test_a_kept_file_that_is_saved_again_holds_all_that_it_held(path, tmp_path):
    header, arrays = contents(path)
    vn.load(path).save(tmp_path / "new.npz")
    new_header, new_arrays = contents(tmp_path / "new.npz")
    if header.get("checkpoint"):  # which opens as a Study whose members were interrupted
        del header["checkpoint"], arrays["progress.status"]
    if header["version"] == new_header["version"]:
        assert (header.keys(), arrays.keys()) == (new_header.keys(), new_arrays.keys())
    else:
        as_in_version_2(new_header, new_arrays)
        if header["version"] == 1:
            as_in_version_1(new_header, new_arrays)
    np.testing.assert_equal({name: new_header[name] for name in header}, header)
    np.testing.assert_equal({name: new_arrays[name] for name in arrays}, arrays)


def as_in_version_2(header, arrays):
    header["version"] = 2
    if "seen" in arrays:
        assert header["terms"].pop("independent") is False
        (header["seen"]["chance"],) = arrays["seen.chances"]
    for item in chain(*header["settings"].values(), header.get("scorer") or ()):
        if isinstance(item, list) and item[0] == "function":
            assert item.pop() == []
        elif isinstance(item, list) and item[0] == "network":
            item[3] = [[shape, *rest, digests] for shape, digests, *rest in item[3]]
    if header.get("init"):
        as_in_version_2(header["init"], {})
    if "scores" in arrays:
        named = dict(zip(header["scores"], np.moveaxis(arrays["scores"], 2, 0), strict=True))
        named["own"] = np.fmax.reduce([named[name] for name in ("nll", "deviance", "pinball")])
        order = "error", "rmse", "r2", "own", "log_loss", "accuracy", "metric", "loss"
        arrays["scores"] = np.stack([named[name] for name in order], axis=2)


def as_in_version_1(header, arrays):
    later = {"init_scale": [1], "warmup": [0], "numbers": ["standard"], "bins": [16]}
    later |= {"categories": ["one_hot"], "network": [None]}
    assert {name: header["settings"].pop(name) for name in later} == later
    header["version"] = 1
    if "scores" in arrays:
        arrays["scores"] = arrays["scores"][..., :-1]


def test_the_files_of_version_2_open_and_predict():
    frame, y = version_2.rows()
    study, net = (vn.load(KEPT / f"version_2/{kind}.npz") for kind in ("study", "net"))
    expected = EXPECTED_2["study"]
    np.testing.assert_allclose(study.predict(frame[:4]), expected, rtol=1e-5)
    np.testing.assert_allclose(net.predict(frame[:4].assign(note="late")), expected[0], rtol=1e-5)
    with pytest.warns(UserWarning, match="The scorer says: Mean Squared Logarithmic"):
        study.best()
    with pytest.warns(UserWarning, match="trained on before"):
        study.train_more(frame[::-1], y[::-1], epochs=1, validation=0.5, progress=False)


@pytest.mark.parametrize("name", version_2.FORECASTERS)
def test_the_forecasters_of_version_2_predict_and_train_on(name):
    study, frame = vn.load(KEPT / f"version_2/{name}.npz"), version_2.rows()[0]
    assert study[0].mlp == version_2.FORECASTERS[name]
    np.testing.assert_allclose(version_2.forecasts(study), EXPECTED_2[name], rtol=1e-5)
    more = study.train_more(frame, frame["size"].round(), epochs=20, progress=False)
    assert more.table()["val_loss"][0] < study.table()["val_loss"][0]


def test_the_encodings_of_version_2_predict_and_train_on():
    study, (frame, y) = vn.load(KEPT / "version_2/encoded.npz"), version_2.shops()
    np.testing.assert_allclose(study.predict(frame[:4]), EXPECTED_2["encoded"], rtol=1e-5)
    more = study.train_more(frame, y, epochs=20, progress=False)
    assert (more.table()["val_loss"] < study.table()["val_loss"]).all()


@pytest.mark.filterwarnings("ignore:.* repeat an MLP")
def test_the_tuned_study_and_the_calibrated_ensemble_of_version_2():
    study, (frame, y) = vn.load(KEPT / "version_2/tuned.npz"), version_2.shops()
    per = np.arange(48) % 2
    np.testing.assert_allclose(study.predict(frame[:4], per[:4]), EXPECTED_2["tuned"], rtol=1e-5)
    # This is refused unless the donor and the scorer are recognised.
    joined = vn.concat([study, version_2.tuning(vn.load(KEPT / "version_2/encoded.npz")[1])])
    assert len(joined.train_more(frame, y, per=per, epochs=1, progress=False)) == 4
    found = vn.load(KEPT / "version_2/calibrated.npz").predict_interval(frame[:4], 0.8, per[:4])
    np.testing.assert_allclose(found, EXPECTED_2["calibrated"], rtol=1e-5)


def test_the_users_network_of_version_2_predicts_and_trains_on():
    frame, y = version_2.shops()
    study = vn.load(KEPT / "version_2/network.npz", functions=[RESIDUAL])
    for model in (study, pickle.loads((KEPT / "version_2/network.pickle").read_bytes())):
        np.testing.assert_allclose(model.predict(frame[:4]), EXPECTED_2["network"], rtol=1e-5)
    more = study.train_more(frame, y, epochs=20, progress=False)
    assert more.table()["val_loss"][0] < study.table()["val_loss"][0]


def test_the_pickles_of_version_2_predict():
    study, *models, mlp = pickle.loads((KEPT / "version_2/models.pickle").read_bytes())
    assert mlp == version_2.FORECASTERS["quantiles"]
    for model in (study[0], *models):
        found = model.predict_quantiles(version_2.rows()[0][:4])
        np.testing.assert_allclose(found, EXPECTED_2["quantiles"][0], rtol=1e-5)


def test_the_study_of_version_3_predicts_and_trains_on():
    study = vn.load(KEPT / "version_3/study.npz", functions=release_2.FUNCTIONS)
    expected = json.loads((KEPT / "release_2/expected.json").read_text())
    more = study.train_more(release_2.NUMBERS, release_2.Y, epochs=2, progress=False)
    for model, name in ((study, "custom"), (more, "custom_further")):
        np.testing.assert_allclose(model.predict(release_2.NUMBERS[:6]), expected[name], rtol=1e-3)


def test_the_datasets_of_version_3_keep_their_seeds_inputs_and_rows():
    kept, now = vn.load(KEPT / "version_3/datasets.npz"), version_3.datasets()
    assert kept.table()["member_seed"].tolist() == now.table()["member_seed"].tolist()
    assert kept[1].input_names == ["dose", "soil=clay", "soil=peat"]
    np.testing.assert_array_equal(kept.rows(1).train, now.rows(1).train)
    more = (s.train_more(version_3.XS, version_3.YS, per=vn.EACH, epochs=1) for s in (kept, now))
    np.testing.assert_allclose(*(s.predict(version_3.XS["a"], vn.ALL) for s in more), rtol=1e-4)


def test_the_loss_of_version_3_ranks_without_its_function_and_predicts_with_it():
    path, now, X = KEPT / "version_3/claims.npz", version_3.claims(), version_3.XS["a"]
    pd.testing.assert_series_equal(vn.load(path).scores(), now.scores(), rtol=1e-4)
    kept = vn.load(path, [version_3.LOSS])
    more = (each.train_more(X, version_3.CLAIMS, epochs=1, progress=False) for each in (kept, now))
    np.testing.assert_allclose(*(each.predict(X) for each in more), atol=1e-4)
