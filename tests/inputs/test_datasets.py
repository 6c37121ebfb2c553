"""A dataset for each member: `vn.EACH`, `vn.ALL`, `independent` and `rows`."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import mean_absolute_error, root_mean_squared_error

import vmapnets as vn
from tests.networks import RESIDUAL
from tests.support import assert_same_members, contents, flat, heard, regression, rewrite, train

MLP = vn.MLP(hidden=5, activation="tanh", lr=0.02, batch_size=8, dropout=0.1, epochs=3, seed=4)
XS, YS = map(np.array, zip(*(regression(30, 3, seed=seed) for seed in range(4)), strict=True))
RAGGED = [[own[: 30 - 7 * i] for i, own in enumerate(stack)] for stack in (XS, YS)]
NAMES = ["west", "east", "south", "north"]
NAMED = [dict(zip(NAMES, own, strict=True)) for own in RAGGED]
FORMS = {"stacked": (XS, YS), "ragged": RAGGED, "named": NAMED}


def each(mlps, Xs, ys, **arguments):
    return train(mlps, Xs, ys, per=vn.EACH, **arguments)


def shop(seed, shops, soils=("clay", "sand"), gaps=False, rows=48):
    X, y = regression(rows, 1, seed=seed)
    X[::5] = np.nan if gaps else X[::5]
    columns = {"size": X[:, 0], "shop": np.resize([f"shop {n}" for n in shops], rows)}
    return pd.DataFrame(columns | {"soil": np.resize(soils, rows)}), pd.Series(y)


# They differ in their levels and missing values, and only two have enough shops for target means.
SHOPS = {
    "a": shop(0, range(12)),
    "b": shop(1, range(3), ("clay", "loam", "peat"), gaps=True),
    "c": shop(2, range(4, 17), ("sand", None), rows=60),
}
FRAMES = [{name: own[part] for name, own in SHOPS.items()} for part in (0, 1)]


def assert_as_alone(study, mlp, Xs, ys, tolerance=1e-5, **by_dataset):
    for net, row in zip(study, study.table().itertuples(), strict=True):
        own = {name: values[row.key] for name, values in by_dataset.items()}
        alone = train(replace(mlp, seed=row.member_seed), Xs[row.key], ys[row.key], **own)[0]
        assert (net.input_names, net.mlp) == (alone.input_names, alone.mlp)
        np.testing.assert_allclose(flat(net), flat(alone), rtol=tolerance, atol=tolerance)


@pytest.fixture(scope="module")
def study():
    return each([MLP, replace(MLP, hidden=(3, 2))], XS, YS)


@pytest.mark.parametrize("form", [*FORMS, "frames"])
def test_a_member_is_the_mlp_with_its_seed_alone_on_its_dataset(engine, form):
    Xs, ys = (FORMS | {"frames": FRAMES})[form]
    found = each(MLP, Xs, ys, engine=engine)
    assert found.table()["member_seed"].is_unique and set(found.table()["seed"]) == {4}
    assert_as_alone(found, MLP, Xs, ys, 1e-4)


@pytest.mark.parametrize(
    "fields",
    [
        {"categories": "target", "numbers": "bins", "bins": 3, "bootstrap": True},
        {"inputs": ["soil", "size"], "numbers": "robust", "loss": "huber"},
    ],
)
def test_frames_keep_their_own_levels_under_any_encoding_with_weights_and_groups(fields):
    mlp, (Xs, ys) = replace(MLP, **fields), FRAMES
    weights = {name: (X["soil"] != "peat") * (1.0 + X.index % 2) for name, X in Xs.items()}
    more = {"sample_weight": weights, "groups": {name: X.index // 3 for name, X in Xs.items()}}
    assert_as_alone(each(mlp, Xs, ys, **more), mlp, Xs, ys, **more)


@pytest.mark.slow
def test_a_network_gets_the_key_of_its_member_seed():
    mlp = vn.MLP(network=RESIDUAL, epochs=2, batch_size=8)
    found = each(mlp, XS, YS)
    assert_as_alone(found, mlp, XS, YS, 1e-4)
    own = [net.predict(X) for net, X in zip(found, XS, strict=True)]
    np.testing.assert_allclose(found.predict(XS, vn.EACH)[0], own, rtol=1e-5)
    ensemble = found.ensemble()
    np.testing.assert_allclose(ensemble.to_jax(members=True)(XS[0])[0], own[0], rtol=1e-4)


def test_adding_or_reordering_named_datasets_changes_no_other():
    mlp = replace(MLP, categories="target")
    two = each(mlp, *({name: own[name] for name in "ca"} for own in FRAMES))
    three = each(mlp, FRAMES[0], dict(reversed(FRAMES[1].items())))
    assert_same_members(two, three[[0, 2]])
    assert list(three.keys) == ["a", "b", "c"] and list(three[1:].keys) == ["b", "c"]


def test_training_on_gives_no_target_means_to_the_levels_of_other_datasets():
    first, (X, y) = each(replace(MLP, categories="target"), *FRAMES), SHOPS["c"]
    with pytest.warns(UserWarning):
        more = first.train_more({"a": X}, {"a": y}, per=vn.EACH, epochs=2)
        alone = train(first[0].mlp, *SHOPS["a"]).train_more(X, y, epochs=2)
    np.testing.assert_allclose(more[0].predict(X), alone[0].predict(X), rtol=1e-5)


def test_a_series_of_datasets_is_matched_by_its_index():
    Xs, ys = (pd.Series(list(own.values()), NAMES) for own in NAMED)
    assert_same_members(each(MLP, Xs, ys[::-1]), each(MLP, *NAMED))


def test_a_file_whose_datasets_begin_elsewhere_is_refused(study, tmp_path):
    study.save(path := tmp_path / "study.npz")
    header, arrays = contents(path)
    for firsts in ([0, 60, 30, 90], [0, 30, 60, 95], [0, 30]):
        rewrite(path, header, arrays | {"splits.first_rows": np.array(firsts)})
        with pytest.raises(ValueError, match="the datasets is not consistent"):
            vn.load(path)


def test_training_on_keeps_each_datasets_inputs_and_warns_of_the_levels_of_others():
    first, (X, y) = each(MLP, *FRAMES), SHOPS["b"]
    alone = train(first[0].mlp, *SHOPS["a"])
    with heard() as texts:
        more = first.train_more({"a": X}, {"a": y}, per=vn.EACH, epochs=2)
    with heard() as expected:
        alone = alone.train_more(X, y, epochs=2)
    assert texts == expected and "no inputs for, in the columns 'soil'" in texts[0]
    np.testing.assert_allclose(flat(more[0]), flat(alone[0]), atol=1e-5)
    tuned = train(replace(first[1].mlp, epochs=0), X, y, init=first[1])
    np.testing.assert_allclose(tuned[0].predict(X), first[1].predict(X), rtol=1e-6)


@pytest.mark.parametrize("independent", [False, True])
def test_each_is_per(independent):
    Xs, ys = NAMED
    keys = np.repeat(NAMES, [len(y) for y in ys.values()])
    X, y = (np.concatenate(list(own.values())) for own in NAMED)
    shared = {"cv": 2, "validation": 0.3, "independent": independent}
    found, expected = each(MLP, Xs, ys, **shared), train(MLP, X, y, per=keys, **shared)
    assert_same_members(found, expected)
    pd.testing.assert_frame_equal(found.table(), expected.table())
    assert ("member_seed" in found.table()) == independent
    pd.testing.assert_frame_equal(found.evaluate(Xs, ys, vn.EACH), expected.evaluate(X, y, keys))
    held = found.predict_held_out(Xs)
    np.testing.assert_allclose(np.hstack(list(held.values())), expected.predict_held_out(X))
    more = found.train_more(Xs, ys, per=vn.EACH, epochs=1, lr=0.0)
    assert_same_members(more, expected.train_more(X, y, per=keys, epochs=1, lr=0.0))
    refitted = found.refit(Xs, ys, per=vn.EACH), expected.refit(X, y, per=keys)
    np.testing.assert_array_equal(*(model.predict(X, keys) for model in refitted))
    with pytest.warns(UserWarning, match="were trained on"):
        one, other = refitted[0].calibrate(Xs, ys, vn.EACH), refitted[1].calibrate(X, y, keys)
    low, high = one.predict_interval(Xs, 0.5, vn.EACH)
    bounds = [np.concatenate(list(bound.values())) for bound in (low, high)]
    np.testing.assert_allclose(bounds, other.predict_interval(X, 0.5, keys))
    assert one.evaluate(Xs, ys, vn.EACH) == pytest.approx(other.evaluate(X, y, keys))


def test_a_seed_comes_from_the_key_the_target_and_the_fold_alone():
    Y = pd.DataFrame({"u": YS[0], "v": YS[1], "w": YS[2]})
    given = {"per_target": True, "cv": 2, "independent": True, "validation": None}
    mlps = [MLP, replace(MLP, lr=0.1), replace(MLP, seed=5)]
    study = train(mlps, XS[0], Y, per=np.arange(30) % 2 + 7, **given)
    seeds = study.table().set_index(["mlp", "key", "target", "fold"])["member_seed"]
    assert seeds[0].equals(seeds[1]) and seeds.nunique() == 2 * 2 * 3 * 2 and seeds.max() < 2**32
    part = train(MLP, XS[0][1::2], Y[["w", "u"]][1::2], per=[8.0] * 15, **given)
    assert part.table()["member_seed"].tolist() == [*seeds[0, 8, "w"], *seeds[0, 8, "u"]]
    rows, net = study.rows(5), study[5]
    alone = train(net.mlp, XS[0][rows.train], Y["w"][rows.train], validation=None)[0]
    np.testing.assert_allclose(flat(net), flat(alone), atol=1e-5)


def test_the_seeds_of_keys_of_any_type_never_change():
    ys = dict.fromkeys(["a", 7, 2.5, ("b", 1), pd.Timestamp("2020-01-02")], YS[0])
    table = each(replace(MLP, epochs=0), dict.fromkeys(ys, XS[0]), ys).table()
    assert sorted(table["member_seed"]) == [
        798671369,
        1421868310,
        1461116222,
        2151490918,
        3389218819,
    ]


def test_the_means_of_a_simulation_differ_by_what_their_standard_errors_say():
    rng, mlps = np.random.default_rng(0), vn.grid(hidden=4, lr=0.01, epochs=20, seed=range(30))
    Xs, test = rng.normal(size=(100, 15, 2)), rng.normal(size=(50, 2))
    ys, ratios = np.sin(Xs[..., 0]) + 0.1 * rng.normal(size=(100, 15)), {}
    for independent in (True, False):
        found = each(mlps, Xs, ys, independent=independent).predict(test, per=vn.ALL)
        errors = ((found - np.sin(test[:, 0])) ** 2).mean(axis=2)
        ratios[independent] = errors.mean(axis=1).std(ddof=1) / (errors.std(axis=1).mean() / 10)
    assert 0.65 < ratios[True] < 1.3 and ratios[False] > 4


@pytest.mark.parametrize("form", FORMS)
def test_predictions_come_in_the_form_of_the_datasets(form):
    Xs, ys = FORMS[form]
    study = each(vn.grid(hidden=4, loss="gaussian", epochs=1, seed=[0, 1]), Xs, ys)
    keys, model = list(Xs) if form == "named" else range(4), study.ensemble()
    of_study, of_mean = study.predict(Xs, vn.EACH), model.predict_dist(Xs, vn.EACH)
    assert type(of_study) is type(of_mean.std) is type(Xs)
    assert form != "named" or list(of_study) == keys
    for key in keys:
        nets = study[study.table()["key"] == key]
        expected = [net.predict(Xs[key]) for net in nets]
        found = of_study[:, key] if form == "stacked" else of_study[key]
        np.testing.assert_allclose(found, expected, rtol=1e-6)
        np.testing.assert_allclose(of_mean.mean[key], np.mean(expected, 0), rtol=1e-6)
        np.testing.assert_allclose(of_mean.model_std[key], np.std(expected, 0), atol=1e-5)


def test_every_key_predicts_and_is_scored_on_all_rows(study):
    X, y = regression(7, 3, seed=9)
    expected = np.array([net.predict(X) for net in study])
    np.testing.assert_allclose(study.predict(X, vn.ALL), expected.reshape(2, 4, 7), rtol=1e-6)
    np.testing.assert_allclose(study[[3, 1]].predict(X, vn.ALL)[0], expected[[1, 3]], rtol=1e-6)
    scores = study.evaluate(X, y, vn.ALL, metric="neg_mean_absolute_error")
    for name, score in (
        ("rmse", root_mean_squared_error),
        (scores.columns[-1], mean_absolute_error),
    ):
        np.testing.assert_allclose(scores[name].abs(), [score(y, p) for p in expected], rtol=1e-6)
    means, model = expected.reshape(2, 4, 7).mean(axis=0), study.ensemble()
    np.testing.assert_allclose(model.predict(X, vn.ALL), means, rtol=1e-6)
    assert model.evaluate(X, y, vn.ALL)["rmse"] == pytest.approx(np.sqrt(((means - y) ** 2).mean()))
    assert model.predict(X[:0], vn.ALL).shape == (4, 0)


def test_classes_quantiles_and_targets_have_an_axis_of_keys():
    labels = np.where(YS > 5, "high", "low")
    model = each(MLP, XS, labels).ensemble()
    assert model.predict_proba(XS, vn.EACH).shape == (4, 30, 2)
    np.testing.assert_array_equal(model.predict(XS[0], vn.ALL)[2], model[2].predict(XS[0]))
    mlp = replace(MLP, loss=vn.Quantiles([0.2, 0.5, 0.9]))
    study = each(mlp, XS, np.stack([YS, -YS], axis=2), per_target=True)
    found = study.predict_quantiles(XS[0], vn.ALL)
    np.testing.assert_allclose(found[0, 2, :, 1], study[5].predict_quantiles(XS[0]), rtol=1e-5)
    np.testing.assert_allclose(study.best().predict_quantiles(XS, vn.EACH)[0], found[0, 0], 1e-5)


def test_unknown_and_failed_datasets_go_to_another_model():
    Xs, ys = FRAMES
    general = train(MLP, *SHOPS["a"])[0]
    with heard() as texts:
        study = each(MLP, Xs, ys | {"b": ys["b"] * np.nan})
    assert "a target and a weight for the keys 'b'" in texts[-1]
    new = {"z": Xs["c"][Xs["c"].columns[::-1]], "empty": Xs["a"][:0]} | Xs
    found = study.best().predict(new, vn.EACH, unknown=general)
    for name, model in (("z", general), ("b", general), ("c", study[2]), ("empty", general)):
        np.testing.assert_allclose(found[name], model.predict(new[name]), rtol=1e-6)
    of_all = study.predict(Xs["a"], vn.ALL, unknown=general)[0]
    np.testing.assert_allclose(of_all[1], general.predict(Xs["a"]), rtol=1e-6)


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from([1, 2, 9, 21, 30]), min_size=1, max_size=6),
    st.sampled_from([None, 0.3]),
)
def test_datasets_of_any_sizes_are_split_and_scaled_as_alone(sizes, validation):
    Xs, ys = zip(*(regression(n, 2, seed=i) for i, n in enumerate(sizes)), strict=True)
    study = each(replace(MLP, epochs=0), Xs, ys, validation=validation)
    for member, (X, y) in enumerate(zip(Xs, ys, strict=True)):
        rows = study.rows(member)
        alone = train(replace(MLP, epochs=0), X, y, validation=validation).rows(0)
        assert list(map(list, rows)) == list(map(list, alone))
        assert sorted([*rows.train, *rows.validation]) == list(range(len(X)))
        np.testing.assert_allclose(study[member].scaling.x_mean, X[rows.train].mean(axis=0))


def test_rows_are_those_that_a_member_trained_and_was_scored_on():
    mlp = replace(MLP, bootstrap=True, patience=None)
    study = each(mlp, *RAGGED, cv=3, validation=0.25, standardize=False)
    X, y, rows, net = XS[1], YS[1], study.rows(4), study[4]
    assert rows._fields == ("train", "validation", "test") and len(set(rows.train)) < len(
        rows.train
    )
    for part, own in (("val", rows.validation), ("test", rows.test)):
        expected = root_mean_squared_error(y[own], net.predict(X[own]))
        assert study.table()[f"{part}_rmse"][4] == pytest.approx(expected, rel=1e-4)
    plain = replace(net.mlp, bootstrap=False)
    alone = train(plain, X[rows.train], y[rows.train], validation=None, standardize=False)
    np.testing.assert_allclose(flat(net), flat(alone[0]), atol=1e-5)
    assert type(pickle.loads(pickle.dumps(rows))) is type(rows)
    with pytest.raises(IndexError, match="has 12 members"):
        study.rows(12)


def test_a_custom_splitter_gets_each_dataset_as_it_was_passed():
    class ByShop:
        def split(self, X, y, groups):
            assert isinstance(y, pd.Series) and groups is None
            yield (
                np.flatnonzero(X["shop"] != X["shop"][0]),
                np.flatnonzero(X["shop"] == X["shop"][0]),
            )

    assert each(MLP, *FRAMES, cv=ByShop()).rows(2).test.tolist() == [0, 13, 26, 39, 52]


def test_datasets_go_through_files_checkpoints_pruning_and_executors(tmp_path):
    mlps = vn.grid(hidden=4, lr=[0.001, 0.01, 0.1], epochs=4, bootstrap=True)
    given = {"prune": vn.Halving(2, 3), "checkpoint": tmp_path / "run.npz"}
    whole = each(mlps, *FRAMES, prune=given["prune"])

    def interrupt(so_far):
        raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="Interrupted"):
        each(mlps, *FRAMES, callback=interrupt, **given)
    with pytest.raises(ValueError, match="not a checkpoint of this call"):
        each(mlps, *FRAMES, independent=False, **given)
    with ThreadPoolExecutor(2) as pool:
        resumed = each(
            mlps, *(dict(reversed(own.items())) for own in FRAMES), executor=pool, **given
        )
    assert_same_members(resumed, whole, 1e-6)
    for copy in (vn.load(given["checkpoint"]), pickle.loads(pickle.dumps(whole))):
        assert copy.table()["member_seed"].equals(whole.table()["member_seed"])
        np.testing.assert_array_equal(copy.rows(2).train, whole.rows(2).train)
    assert pickle.loads(pickle.dumps([vn.EACH, vn.ALL])) == [vn.EACH, vn.ALL]
    with pytest.raises(ValueError, match="independent differs"):
        vn.concat([whole, each(mlps, *FRAMES, independent=False)])


@pytest.mark.parametrize(
    "convert",
    [
        lambda i, X: X[X.columns[::-1]] if i else X,
        lambda i, X: X.astype({"shop": "category", "soil": "category"}),
        lambda i, X: [pl.from_pandas, pa.table, pd.DataFrame][i](X),
    ],
    ids=["reordered", "categories", "libraries"],
)
def test_frames_of_any_kind_give_the_same_members(convert):
    Xs, ys = (list(own.values()) for own in FRAMES)
    assert_same_members(each(MLP, [convert(*own) for own in enumerate(Xs)], ys), each(MLP, Xs, ys))


def test_numbered_categories_stay_categories():
    Xs = [
        pd.DataFrame({"code": pd.Categorical(np.resize(codes, 30))}) for codes in ([1, 5], [5, 9])
    ]
    assert each(MLP, Xs, YS[:2])[1].input_names == ["code=5", "code=9"]


@pytest.mark.parametrize(
    "convert",
    [
        list,
        iter,
        np.ndarray.tolist,
        np.asfortranarray,
        np.ma.array,
        lambda stack: np.repeat(stack, 2, axis=1)[:, ::2],
        lambda stack: np.concatenate([stack, stack], axis=1)[:, :30],
        lambda stack: pd.Series(list(stack)),
        lambda stack: np.asarray(jnp.asarray(stack)).astype(float),
    ],
)
def test_stacks_of_any_kind_give_the_same_members(convert, study):
    assert_same_members(each(MLP, convert(XS), convert(YS)), study[:4], 1e-5)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_stacked_float32_array_is_not_copied_nor_is_x_for_all_keys(on_disk, tmp_path):
    Xs = np.random.default_rng(0).standard_normal((100, 1000, 128), np.float32)
    ys, mlp = Xs[..., 0].copy(), vn.MLP(hidden=2, epochs=1)
    if on_disk:
        np.save(tmp_path / "Xs.npy", Xs)
        Xs = np.load(tmp_path / "Xs.npy", mmap_mode="r")
    each(mlp, Xs[:2], ys[:2])
    tracemalloc.start()
    try:
        model = each(mlp, Xs, ys).best()
        assert model.predict(Xs, vn.EACH).shape == model.predict(Xs[0], vn.ALL).shape
        assert tracemalloc.get_traced_memory()[1] < Xs.nbytes / 3
    finally:
        tracemalloc.stop()


def changed(datasets, key, value):
    copy = datasets.copy()
    copy[key] = value
    return copy


A, B = SHOPS["a"][0], SHOPS["b"][0]
REFUSED = [
    (XS, YS[:3], "X has 4 datasets and y has 3, so one of them lacks dataset 3"),
    (XS, YS[:, :29], "In dataset 0, X has 30 rows and y has 29"),
    (RAGGED[0], changed(RAGGED[1], 2, YS[0]), "In dataset 2, X has 16 rows and y has 30"),
    (changed(RAGGED[0], 3, XS[0, :9, :2]), RAGGED[1], r"X of dataset 3 differs .* \(9, 2\)"),
    (RAGGED[0], changed(RAGGED[1], 1, YS[0, :23, None]), "y of dataset 1 differs"),
    (changed(RAGGED[0], 1, XS[0, :, 0]), RAGGED[1], r"In dataset 1: X must have the shape \(rows"),
    (*(changed(own, "east", own["east"][:0]) for own in NAMED), "dataset 'east' has none"),
    (*(changed(own, 2, []) for own in RAGGED), "dataset 2 has none"),
    (XS[:, :0], YS[:, :0], "dataset 0 has none, nor have 3 more"),
    ([], [], "at least one dataset"),
    (XS[0], YS[0], r"\(datasets, rows, columns\); got \(30, 3\). For one column"),
    (XS[None], YS[None], r"\(datasets, rows, columns\); got \(1, 4, 30, 3\)"),
    (XS, YS.ravel(), r"y must have the shape \(datasets, rows\); got \(120,\)"),
    (XS, None, "y must have a target for each row"),
    (A, YS, "got a DataFrame. For one table"),
    (A.groupby("shop"), YS, r"dict\(list\(X\)\)"),
    (NAMED[0], RAGGED[1], "must both be dicts"),
    (NAMED[0], changed(NAMED[1], "up", YS[0]), "Only one of X and y has the datasets 'up'"),
    ({None: XS[0]}, {None: YS[0]}, "none may be missing"),
    (changed(XS, (2, 5, 1), np.inf), YS, "Column 1 of X has inf in row 5 of dataset 2"),
    (XS, changed(YS, (3, 0), np.inf), "y has inf in row 0 of dataset 3"),
    (changed(FRAMES[0], "b", B.drop(columns="soil")), FRAMES[1], "dataset 'b' .* it lacks 'soil'"),
    (changed(FRAMES[0], "b", B.assign(more=1)), FRAMES[1], "dataset 'b' .* it also has 'more'"),
    (
        changed(FRAMES[0], "b", B.to_numpy()),
        FRAMES[1],
        "dataset 'b' .* only one of them is a frame",
    ),
    (changed(FRAMES[0], "b", B[::-1]), FRAMES[1], "In dataset 'b': X and y have different pandas"),
    (changed(FRAMES[0], "b", B.assign(size="?")), FRAMES[1], "numbers in dataset 'a', but text in"),
]


@pytest.mark.parametrize(("Xs", "ys", "message"), REFUSED, ids=[case[2][:30] for case in REFUSED])
def test_bad_datasets_are_named(Xs, ys, message):
    with pytest.raises((ValueError, TypeError), match=message):
        each(MLP, Xs, ys)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"per": None}, r"\(4, 30, 3\).* pass per=vn.EACH"),
        ({"per": vn.ALL}, "only for predict and evaluate"),
        ({"validation": YS > 5}, "must be a fraction"),
        ({"independent": "yes"}, "independent.* must be True or False"),
        ({"sample_weight": changed(YS, (1, 2), -1)}, "got -1.0 in row 2 of dataset 1"),
        ({"groups": changed(YS, (3, 4), np.nan)}, "missing in row 4 of dataset 3"),
    ],
)
def test_bad_arguments_beside_datasets(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(MLP, XS, YS, **{"per": vn.EACH} | arguments)


def test_datasets_without_each_and_keys_without_datasets(study):
    for Xs, ys in (RAGGED, NAMED):
        with pytest.raises((ValueError, TypeError), match="pass per=vn.EACH"):
            train(MLP, Xs, ys)
    with pytest.raises(ValueError, match="row 1 of dataset 2, and loss='poisson'"):
        each(replace(MLP, loss="poisson"), XS, changed(YS, (2, 1), -1))
    with pytest.raises(ValueError, match="no keys"):
        train(MLP, XS[0], YS[0]).predict(XS[0], per=vn.ALL)
    with pytest.raises(ValueError, match="only for predict and evaluate"):
        study.best().calibrate(XS[0], YS[0], per=vn.ALL)
    with pytest.raises(ValueError, match="unknown keys: 4"):
        study.predict([*XS, XS[0]], per=vn.EACH)
    with pytest.raises(ValueError, match="Pass a dict"):
        each(MLP, *NAMED).predict(XS, per=vn.EACH)
    for some in (study, study[2:4], study[1:3]):
        with pytest.warns(UserWarning, match="X has 2 datasets, which go to the keys from 0"):
            some.predict(XS[2:], per=vn.EACH)
    with pytest.raises(ValueError, match="first is in row 0 of dataset 1"):
        each(MLP, XS, np.where(YS > 5, "a", "b")).evaluate(
            XS, changed(np.full((4, 30), "a"), 1, "c"), vn.EACH
        )
    with pytest.raises(ValueError, match="None or vn.EACH"):
        study.predict_held_out(XS, per=[0, 1])
    assert study[:0].predict(XS[0], vn.ALL).size == 0
