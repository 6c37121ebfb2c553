"""Joined studies against the one call of them all, and joined ensembles against their parts."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import fbeta_score, make_scorer

import vmapnets as vn
from tests.support import assert_same_members, classification, regression, stored, train

A = vn.grid(hidden=4, lr=[0.01, 0.1], epochs=4, seed=range(2))
B = [replace(A[0], seed=2), *vn.grid(hidden=[(), (3, 3)], loss="gaussian", epochs=3, seed=[0, 1])]
X, Y = regression()
KEYS = np.arange(120) % 3


def shops(rows=150, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["a", "b"])
    frame["kind"], frame["town"] = rng.choice(list("pqr"), rows), rng.integers(0, 14, rows)
    y = frame["a"] + (frame["kind"] == "q") + frame["town"] / 7
    frame.loc[::9, "b"] = np.nan
    return frame.astype({"town": "category"}), y


def saved(model, path):
    model.save(path / "saved.npz")
    return vn.load(path / "saved.npz")


def assert_same_study(joined, whole, *rows):
    pd.testing.assert_frame_equal(joined.table(), whole.table(), rtol=1e-4)
    pd.testing.assert_frame_equal(joined.summary(), whole.summary(), rtol=1e-3, atol=1e-5)
    assert_same_members(joined, whole, 1e-4)
    for model_of in (lambda s: s, vn.Study.best, lambda s: s.ensemble(greedy=True)):
        np.testing.assert_allclose(
            *(model_of(s).predict(*rows) for s in (joined, whole)), atol=1e-4
        )


@pytest.mark.parametrize("arguments", [{}, {"cv": 3}, {"per": KEYS}, {"cv": 2, "per": KEYS}])
def test_two_studies_joined_are_the_one_call_and_train_on(arguments, tmp_path):
    a, b, whole = (train(mlps, X, Y, **arguments) for mlps in (A, B, A + B))
    per, before = arguments.get("per"), a.table()
    assert_same_study(vn.concat([a, b]), whole, X, per)
    joined = saved(vn.concat([saved(a, tmp_path), b]), tmp_path)
    assert_same_study(joined, whole, X, per)
    more = (s.train_more(X, Y, epochs=2, per=per, progress=False) for s in (joined, whole))
    assert_same_study(*more, X, per)
    pd.testing.assert_frame_equal(a.table(), before)


@settings(max_examples=10)
@given(
    st.lists(
        st.builds(
            vn.MLP,
            hidden=st.just(3),
            epochs=st.just(2),
            inputs=st.sampled_from([None, ("a",), ("kind", "b"), ("town", "a")]),
            numbers=st.sampled_from(["standard", "robust", "bins"]),
            bins=st.sampled_from([2, 5]),
            categories=st.sampled_from(["one_hot", "target"]),
        ),
        min_size=2,
        max_size=4,
    )
)
def test_studies_of_any_columns_and_encodings_join_and_know_their_data(mlps):
    (frame, y), held = shops(), shops(30, seed=1)
    mlps = [replace(mlp, lr=0.01 * (i + 1)) for i, mlp in enumerate(mlps)]
    *parts, whole = (train(some, frame, y, cv=2, validation=held) for some in (*mlps, mlps))
    joined = pickle.loads(pickle.dumps(vn.concat([vn.concat(parts[:2]), *parts[2:]])))
    assert_same_study(joined, whole, frame)
    np.testing.assert_allclose(*(s.predict_held_out(frame) for s in (joined, whole)), atol=1e-4)
    assert_same_study(*(s.train_more(frame, y, epochs=1) for s in (joined, whole)), frame)
    changed = frame.assign(a=frame["a"].mask(frame.index == 7, 0), b=frame["b"] + 1)
    with pytest.raises(ValueError, match="only the same X"):
        joined.train_more(changed, y, epochs=1)


def test_studies_of_other_sizes_keep_the_held_out_rows_of_the_one_call(monkeypatch):
    monkeypatch.setattr("vmapnets._state.record._VALUES", 100)
    monkeypatch.setattr("vmapnets._state.record._RANGE", (4, 1000))
    parts = A[:1], A[1:], B
    *studies, whole = (train(mlps, X, Y, cv=2) for mlps in (*parts, A + B))
    assert len({stored(study)["held_out.lengths"][0] for study in studies}) == 3
    joined = vn.concat(studies)
    assert_same_study(joined, whole, X)
    np.testing.assert_array_equal(stored(joined)["held_out.y"], stored(whole)["held_out.y"])


def test_a_study_with_resamples_joins_one_without():
    bagged = [replace(mlp, bootstrap=True) for mlp in A]
    with pytest.warns(UserWarning, match="ranked on their training rows"):
        a, b, whole = (train(mlps, X, Y, validation=None) for mlps in (B, bagged, B + bagged))
        assert_same_study(vn.concat([a, b]), whole, X)


def test_slices_join_to_the_whole_and_the_least_that_was_kept_counts():
    study = train(A, X, Y)
    assert_same_study(vn.concat([study[:1], study[:0], study[1:]]), study, X)
    joined = vn.concat([study, train(B, X, Y, keep="scores")])
    assert len(joined.top(9)) == 4 and len(study[0].params) == 2
    with pytest.raises(ValueError, match="keep='scores'"):
        joined.best()


@pytest.mark.filterwarnings("ignore:.* repeat an MLP")
def test_a_saved_function_is_taken_for_the_live_one_of_its_name(tmp_path):
    def squared(outputs, targets):
        return ((outputs - targets) ** 2).sum()

    study = train(vn.MLP(hidden=(), loss=squared, epochs=1), X, Y)
    joined = vn.concat([saved(study, tmp_path), study])
    assert joined.summary()["members"].tolist() == [2] and joined[0].mlp.loss is squared


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": X + (np.arange(120) == 5)[:, None]}, "their X differs"),
        ({"X": X[:, :3]}, "4 columns, and another 3"),
        ({"X": pd.DataFrame(X)}, "a frame, and another on an array"),
        ({"y": Y[::-1]}, "their y differs"),
        ({"y": Y > 5}, "task differs, 'regression' against 'classification'"),
        ({"sample_weight": KEYS + 1}, "sample_weight differs"),
        ({"per": KEYS}, "only some were trained with per"),
        ({"cv": 3}, "cv differs, None against '3 folds'"),
        ({"split_seed": 1}, "validation rows differ"),
        ({"validation": (X[:9], Y[:9])}, r"validation=\(X_val"),
        ({"standardize": False}, "standardize differs"),
        ({"metric": "r2"}, "metric differs, None against 'r2'"),
        ({"mlps": replace(A[0], loss=vn.Quantiles(0.5))}, "These Studies cannot be joined"),
    ],
)
def test_other_data_or_splits_are_refused_by_name(change, message):
    same = {"mlps": A[0], "X": X, "y": Y}
    with pytest.raises(ValueError, match=message):
        vn.concat([train(**same), train(**same | change)])


def test_differences_that_codes_and_checksums_would_hide():
    frame, y = shops()
    study = train(replace(A[0], inputs=("a", "kind")), frame, y)
    for changed, name in ((frame.assign(a=-frame["a"]), "a"), (frame.replace("r", "s"), "kind")):
        with pytest.raises(ValueError, match=f"X differs in the column '{name}'"):
            vn.concat([study, train(A[0], changed, y)])
    with pytest.raises(ValueError, match="per differs"):
        vn.concat([train(A[0], X, Y, per=keys) for keys in (KEYS, KEYS + 1)])
    elsewhere = train(A[0], 2 * X, Y).train_more(X, Y, epochs=1, validation=0.2)
    with pytest.raises(ValueError, match="scaling differs"):
        vn.concat([train(A[0], X, Y), elsewhere])
    first, second = (train(A[0], X, Y, init=net) for net in train(A[:2], X, Y))
    with pytest.raises(ValueError, match="same init"):
        vn.concat([first, second])


@pytest.mark.filterwarnings("ignore:.* repeat an MLP")
def test_scorers_of_one_name_are_told_apart(tmp_path):
    one, two = (train(A[0], X, Y > 5, metric=make_scorer(fbeta_score, beta=b)) for b in (1, 2))
    with pytest.raises(ValueError, match=r"'fbeta_score\(beta=1\)' against 'fbeta_score\(beta=2"):
        vn.concat([saved(one, tmp_path), two])
    functions = lambda a, b: (a - b).max(), lambda a, b: (a - b).min()
    one, two = (train(A[0], X, Y, metric=make_scorer(f)) for f in functions)
    for first in (one, saved(one, tmp_path)):
        assert len(vn.concat([first, one])) == 2
        with pytest.raises(ValueError, match="metric 'lambda' differs"):
            vn.concat([first, two])


@pytest.mark.filterwarnings("ignore:.* repeat an MLP")
def test_saved_losses_of_one_name_stay_two_configurations(tmp_path):
    losses = lambda out, y: ((out - y) ** 2).sum(), lambda out, y: abs(out - y).sum()
    one, two = (train(replace(A[0], loss=loss), X, Y) for loss in losses)
    for first, second, configs in [(one, two, [0, 1]), (two, two, [0, 0])]:
        for other in (second, saved(second, tmp_path)):
            table = vn.concat([saved(first, tmp_path), other]).table()
            assert table["config"].tolist() == configs
            assert table["loss"].tolist() == ["<lambda>"] * 2


def test_a_configuration_is_not_mixed_from_before_and_after_train_more():
    more, late = train(A, X, Y).train_more(X, Y, epochs=3), train(B[0], X, Y)
    with pytest.raises(ValueError, match="has 7 epochs in one and 4 in another"):
        vn.concat([more, late])
    assert vn.concat([more, late.train_more(X, Y, epochs=3)]).summary()["members"].max() == 3
    assert len(vn.concat([more[2:], late]).summary()) == 2


def test_what_is_no_list_of_one_kind_is_refused():
    study = train(A[0], X, Y)
    for parts, error, message in [
        (study, TypeError, "takes a list"),
        ([], ValueError, "at least one"),
        ([study, study.best()], TypeError, "Study and Ensemble"),
        ([study[0]], TypeError, "got Net"),
        ([study.best()] * 2, ValueError, "not trained with per"),
    ]:
        with pytest.raises(error, match=message):
            vn.concat(parts)


@pytest.mark.parametrize("fields", [{}, {"numbers": "bins", "categories": "target"}])
def test_joined_ensembles_predict_each_key_as_the_last_part_that_has_it(fields, tmp_path):
    (old, y_old), (new, y_new) = shops(), shops(seed=1)
    old_keys, new_keys = np.resize(["b", "c"], 150), np.resize(["a", "c"], 150)
    # Other levels, a gap in another column, and another order of columns.
    new = new.replace("p", "o").assign(a=new["a"].mask(new.index < 4), b=new["b"].fillna(0))
    new = new.assign(town=pd.Categorical(new["town"].astype(int) + 5)).iloc[:, ::-1]
    first = train([replace(m, **fields) for m in A], old, y_old, per=old_keys).ensemble()
    second = train(replace(B[-1], **fields), new, y_new, per=new_keys).ensemble()
    second = second.calibrate(new, y_new + 0.1, new_keys)
    joined = saved(vn.concat([first, second]), tmp_path)
    assert joined.keys.tolist() == ["a", "b", "c"] and len(joined) == 6
    rows = pd.concat([old, new], ignore_index=True).astype({"town": "category"})
    rows.loc[:3, "kind"] = [None, "z", "o", "p"]
    for key, part in {"a": second, "b": first, "c": second}.items():
        found, expected = joined.predict_dist(rows, [key] * 300), part[key].predict_dist(rows)
        np.testing.assert_allclose(
            [found.mean, found.std], [expected.mean, expected.std], atol=1e-5
        )
    np.testing.assert_allclose(
        joined["c"].predict_interval(rows), second["c"].predict_interval(rows), atol=1e-5
    )
    with pytest.raises(ValueError, match="as few as 0 for the keys 'b'"):
        joined.predict_interval(rows[:2], per=["a", "b"])


def test_a_column_without_values_joins_one_of_any_kind():
    (frame, y), keys = shops(), np.zeros(150, int)
    parts = [
        train(A[0], rows, y, per=keys + i).best()
        for i, rows in enumerate((frame.assign(kind=None), frame))
    ]
    for key, part in enumerate(parts):
        found = vn.concat(parts).predict(frame, keys + key)
        np.testing.assert_allclose(found, part[key].predict(frame), atol=1e-5)


def test_ensembles_that_differ_are_refused_by_name():
    (frame, y), keys = shops(), np.zeros(150, int)
    mlp, labels = replace(A[0], categories="target"), classification(150)[1]

    def best(rows=frame, y=y, per=keys + 1):
        return train(mlp, rows, y, per=per).best()

    for first, second, message in [
        (best(per=keys), best(frame.drop(columns="b")), "only some have the columns 'b'"),
        (best(per=keys), best(frame.assign(kind=1.0)), "'kind' holds numbers in one"),
        (best(), best(per=["1"] * 150), "per has 1 in one, and '1' in another"),
        (best(y=labels), best(y=labels == labels[0]), "classes differ"),
        (best(per=keys), best(frame.assign(town=pd.Categorical(keys + frame.index % 3))), "'town'"),
    ]:
        with pytest.raises(ValueError, match=message):
            vn.concat([first, second])
