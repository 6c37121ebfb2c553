"""The same data in each form, through each entry point, gives the same result."""

import datetime
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import vmapnets as vn
from tests.support import train
from vmapnets.sklearn import EnsembleClassifier, EnsembleRegressor

ROWS = 40
RNG = np.random.default_rng(0)
GAPS = np.arange(ROWS) % 7 == 3
SIZE = RNG.integers(64, size=ROWS) / 8  # exact in float32
COUNT = RNG.integers(-3, 9, size=ROWS)
WORD = np.array(["red", "green", "青"])[RNG.integers(3, size=ROWS)]
Y = SIZE + COUNT + 3 * (WORD == "red")
LABELS = np.where(np.median(Y) < Y, "high", "low")
KEYS, WEIGHT = np.array(["north", "south"])[np.arange(ROWS) % 2], 1.0 + np.arange(ROWS) % 3
MLPS = vn.grid(hidden=3, epochs=2, lr=0.05, patience=None, loss="auto", seed=[0, 1])

# Each kind of column: its values, and which of them are missing. Under a gap lies a wild value.
KINDS = {
    "floats": (SIZE * 3, None),
    "float32": (SIZE.astype("f4") + 1, None),
    "floats with gaps": (np.where(GAPS, -9999, SIZE + 2), GAPS),
    "integers": (COUNT, None),
    "integers with gaps": (np.where(GAPS, -9999, COUNT), GAPS),
    "bools": (COUNT > 2, None),
    "bools with gaps": (COUNT > 2, GAPS),
    "text": (WORD, None),
    "text with gaps": (np.where(GAPS, "wild", WORD), GAPS),
    "levels like numbers": (np.array(["0", "1", "2", "3+"])[COUNT % 4], None),
    "empty": (np.full(ROWS, "wild"), np.ones(ROWS, bool)),
}


def listed(values, gaps=None):
    return [None if gaps is not None and gaps[i] else v for i, v in enumerate(values.tolist())]


def arrow(values, gaps=None):
    return pa.array(values, mask=gaps)


def is_text(values):
    return values.dtype.kind == "U"


def plain(columns):
    return pd.DataFrame({name: pd.Series(listed(*c), dtype=object) for name, c in columns.items()})


def records(columns):
    masks = [np.zeros(ROWS, bool) if gaps is None else gaps for _, gaps in columns.values()]
    table = np.rec.fromarrays([values for values, _ in columns.values()], names=list(columns))
    return (
        np.ma.array(np.asarray(table), mask=list(zip(*masks, strict=True)))
        if np.any(masks)
        else table
    )


def masked(columns):
    dtype = object if any(is_text(values) for values, _ in columns.values()) else None
    data = np.stack([values for values, _ in columns.values()], 1, dtype=dtype)
    return np.ma.array(data, mask=plain(columns).isna().to_numpy())


def table(columns):
    return pa.table({name: arrow(*column) for name, column in columns.items()})


def dictionaries(columns):
    arrays = {name: arrow(*column) for name, column in columns.items()}
    return pa.table(
        {n: a.dictionary_encode() if is_text(columns[n][0]) else a for n, a in arrays.items()}
    )


# For each form: how X comes in it, and how one column such as y does.
FORMS = {
    "array": (lambda c: np.array(plain(c).infer_objects()), np.asarray),
    "lists": (lambda c: plain(c).to_numpy().tolist(), listed),
    "masked": (masked, np.ma.array),
    "masked rows": (lambda c: list(masked(c)), np.ma.array),
    "records": (records, np.asarray),
    "pandas": (lambda c: table(c).to_pandas(), pd.Series),
    "pandas, nullable": (
        lambda c: plain(c).convert_dtypes(),
        lambda v: pd.Series(v).convert_dtypes(),
    ),
    "pandas, categories": (lambda c: dictionaries(c).to_pandas(), pd.Series),
    "pandas, Arrow": (
        lambda c: table(c).to_pandas(types_mapper=pd.ArrowDtype),
        lambda v: pd.Series(pd.arrays.ArrowExtensionArray(arrow(v))),
    ),
    "Polars": (lambda c: pl.from_arrow(table(c)), pl.Series),
    "Polars, categories": (lambda c: pl.from_arrow(dictionaries(c)), pl.Series),
    "Arrow": (table, lambda v: pa.chunked_array([v[:9], v[9:]])),
    "Arrow, dictionaries": (lambda c: dictionaries(c).to_batches()[0], arrow),
}


def through_every_entry(X, column, made=None):
    """What each entry point gives. Those that go on from a model get the ones in `made`."""
    y, labels, per, weight = map(column, (Y, LABELS, KEYS, WEIGHT))
    rows = {"per": per, "sample_weight": weight}
    models = {
        "values": train(MLPS, X, y, **rows),
        "classes": train(MLPS, X, labels, cv=2, groups=column(np.arange(ROWS) // 2)),
        "separate": train(MLPS, X, y, validation=(X, y)),
        "regressor": EnsembleRegressor(MLPS, cv=2, random_state=0).fit(X, y, weight),
        "classifier": EnsembleClassifier(MLPS, cv=2, random_state=0).fit(X, labels, weight),
    }
    values, classes = ((made or models)[name] for name in ("values", "classes"))
    return models, {
        "train": models["values"].predict(X, per),
        "train on labels": models["classes"].predict_proba(X),
        "X_val": models["separate"].table()["val_rmse"],
        "refit": values.refit(X, y, **rows).predict(X, per),
        "refit on labels": classes.refit(X, labels).predict_proba(X),
        "train_more": values.train_more(X, y, epochs=1, **rows).predict(X, per),
        "Study.predict": values.predict(X, per),
        "Study.predict_proba": classes.predict_proba(X),
        "Study.predict_held_out": models["classes"].predict_held_out(X),
        "Ensemble.predict": values.best().predict(X, per),
        "Ensemble.predict_proba": classes.best().predict_proba(X),
        "Ensemble.predict_dist": values.best().predict_dist(X, per).std,
        "Net.predict": classes[0].predict(X) == "high",
        "Net.predict_proba": classes[0].predict_proba(X),
        "Net.predict_dist": values[0].predict_dist(X).mean,
        "EnsembleRegressor": models["regressor"].predict(X),
        "EnsembleClassifier": models["classifier"].predict_proba(X),
        "EnsembleClassifier.predict": models["classifier"].predict(X) == "high",
    }


def columns_with(kind):
    return {"size": (SIZE, None), "other": KINDS[kind]}


@cache
def expected_for(kind):
    return through_every_entry(plain(columns_with(kind)), np.asarray)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_form_through_each_entry_point(kind, form):
    (models, expected), (frame, column) = expected_for(kind), FORMS[form]
    _, found = through_every_entry(frame(columns_with(kind)), column, models)
    for entry, result in found.items():
        np.testing.assert_allclose(result * 1.0, expected[entry], atol=1e-5, err_msg=entry)


X = pd.DataFrame({"id": np.arange(ROWS) * 1.0, "size": SIZE, "word": WORD})
LEARNER = vn.MLP(hidden=8, lr=0.05, epochs=60, patience=None)


@pytest.mark.parametrize("kind", [EnsembleRegressor, EnsembleClassifier])
def test_the_estimators_take_a_masked_target_for_a_missing_one(kind):
    with pytest.raises(ValueError, match="NaN"):
        kind(MLPS, cv=2).fit(X, np.ma.array(COUNT % 2, mask=GAPS))


@pytest.mark.parametrize(
    "empty", [[None], [np.nan], pd.array([None], "string"), pd.Categorical([None])]
)
def test_a_column_that_was_empty_may_hold_anything_later(empty, tmp_path):
    study = train(MLPS, X.assign(note=pd.Series(empty).repeat(ROWS).array), Y)
    study.save(tmp_path / "study.npz")
    for model in (study, vn.load(tmp_path / "study.npz")):
        for note in ("late", 3.5):
            np.testing.assert_array_equal(
                model.predict(X.assign(note=note)), study.predict(X.assign(note=None))
            )
    assert "note=red" in study.refit(X.assign(note=WORD), Y).input_names
    with pytest.warns(UserWarning, match="'note'.* had no values.*refit"):
        study.train_more(X.assign(note=WORD), Y + 1, epochs=1)
    with pytest.raises(ValueError, match="was numeric in training; got 'late'"):
        study.train_more(X.assign(note=COUNT), Y, epochs=1).predict(X.assign(note="late"))


DAY = datetime.date(2024, 5, 1)
RETYPED = [
    ("1", 1),
    ("01", 1),
    ("1", 1.0),
    ("2.50", 2.5),
    (7, "7"),
    ("True", True),
    (DAY, "2024-05-01"),
    (0.1, np.float32(0.1)),
]


@pytest.mark.parametrize(("known", "later"), RETYPED)
def test_a_known_value_in_another_type_is_an_error_everywhere(known, later):
    before, after = (np.array([value, "A", "B", "C"] * 10, object) for value in (known, later))
    with pytest.raises(ValueError, match="Column 'code' of X has the level .*, which was"):
        train(MLPS, X.assign(code=before), Y).predict(X.assign(code=after))
    keyed = train(MLPS, X, Y, per=before)
    with pytest.raises(ValueError, match="per has the key .*, which was"):
        keyed.predict(X, after, unknown="nan")
    with pytest.raises(KeyError, match="of another type"):
        keyed.ensemble()[later]
    with pytest.raises(ValueError, match="y has the class .*, which was"):
        train(MLPS, X, before).train_more(X, after, epochs=1)
    with pytest.raises(ValueError, match="y has the class .*, which was"):
        train(MLPS, X, before).refit(X, after)
    with pytest.warns(UserWarning, match="has both"):
        train(MLPS, X.assign(code=np.r_[before[:20], after[:20]]), Y)


def test_listed_labels_come_back_from_the_classifier_as_numpy_text():
    assert EnsembleClassifier(MLPS, cv=2).fit(X, LABELS.tolist()).predict(X).dtype == LABELS.dtype


def test_bytes_are_the_text_that_they_spell():
    net = train(MLPS, X, Y)[0]
    np.testing.assert_array_equal(net.predict(X.assign(word=np.char.encode(WORD))), net.predict(X))


def test_a_few_levels_with_one_that_is_no_number_are_classes_too():
    assert train(MLPS, X, KINDS["levels like numbers"][0]).classes.tolist() == ["0", "1", "2", "3+"]
    with pytest.raises(ValueError, match="looks like numbers, with values such as '3\\+'"):
        train(MLPS, X.assign(many=[*map(str, range(19)), "3+"] * 2), Y)


def test_large_arrow_integers_beside_a_gap_stay_apart():
    labels = pa.array([2**60, 2**60 + 1, None, 2**60] * 10)
    with pytest.warns(UserWarning, match="missing targets"):
        assert train(MLPS, X, labels).classes.tolist() == [2**60, 2**60 + 1]


@pytest.mark.parametrize("inputs", [(1,), ("size",), (-2,)])
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_refit_reads_the_columns_that_the_study_read(inputs, convert):
    study = train(vn.MLP(hidden=3, epochs=2, inputs=inputs), X, Y)
    expected = study.refit(X, Y).predict(X)
    for later in (convert(X[["size"]]), convert(X[["word", "id", "size"]]), X.to_numpy()):
        refitted = study.refit(later, Y)
        assert refitted.input_names == ["size"]
        np.testing.assert_array_equal(refitted.predict(X), expected)
    with pytest.raises(ValueError, match="lacks columns that were trained on: 'size'"):
        study.refit(convert(X.drop(columns="size")), Y)


def test_refit_keeps_codes_and_numbers_as_they_were():
    coded = pd.DataFrame({"store": pd.Categorical(COUNT % 2), "size": COUNT})
    swapped = coded.astype({"store": int, "size": "category"})
    assert train(MLPS, coded, Y).refit(swapped, Y).input_names == ["size", "store=0", "store=1"]


def test_refit_matches_targets_by_name():
    y = pd.DataFrame({"a": Y, "b": -100 * Y})
    study = train(MLPS, X, y, per_target=True)
    refitted = study.refit(X, pa.Table.from_pandas(y[["b", "a"]]))
    np.testing.assert_array_equal(refitted.predict(X), study.refit(X, y).predict(X))


class Halves:
    def __init__(self):
        self.calls = []

    def split(self, X, y=None, groups=None):
        self.calls.append((X, y, groups))
        yield np.arange(len(y) // 2), np.arange(len(y) // 2, len(y))


@pytest.mark.parametrize("form", FORMS)
def test_a_users_splitter_gets_what_the_user_passed(form):
    frame, column = FORMS[form]
    given = frame(columns_with("text")), column(LABELS), column(WORD)
    train(MLPS, *given[:2], groups=given[2], cv=(cv := Halves()))
    EnsembleClassifier(MLPS, cv=cv).fit(*given[:2])
    assert all(
        a is b for a, b in zip(cv.calls[0] + cv.calls[1][:2], given + given[:2], strict=True)
    )
    train(MLPS, *given[:2], groups=given[2], per=KEYS, cv=cv)
    for key, call in enumerate(cv.calls[2:]):
        assert list(map(type, call)) == list(map(type, given)) and len(call[0]) == ROWS // 2
        assert np.asarray(call[2]).tolist() == WORD[key::2].tolist()


def test_fields_with_parts_and_masked_row_numbers_are_refused():
    with pytest.raises(TypeError, match="Column 'pair' of X must hold one number"):
        train(MLPS, np.zeros(ROWS, [("a", "f8"), ("pair", "f8", 2)]), Y)
    with pytest.raises(ValueError, match="validation has masked values"):
        train(MLPS, X, Y, validation=np.ma.array(COUNT > 2, mask=GAPS))
