"""Ordinary input is taken, and a refusal names its real cause."""

import numpy as np
import pandas as pd
import pytest

import vmapnets as vn
from tests.support import assert_same_members, classification, regression, train

X, Y = regression(60, 2)
LABELS, MLP = classification(60, 2)[1], vn.MLP(hidden=2, epochs=1)
SHARES = np.random.default_rng(0).dirichlet([1, 1, 1], 60)


@pytest.mark.parametrize(
    "levels",
    [
        ["Market 01", "Market 02"],
        ["1 Married", "2 Separated"],
        ["Junior-10", "Decade-20"],
        ["Route 66 2019", "Route 70 2019"],
        ["12 Main 2020", "14 Main 2020"],
        ["20-20-20", "15-15-15"],
        ["25:75", "40:60"],
        ["May 12 branch", "Jun 14 branch"],
    ],
    ids=lambda levels: levels[0],
)
def test_text_that_does_not_parse_as_dates_is_levels(levels):
    net = train(MLP, pd.DataFrame({"name": levels * 30}), Y)[0]
    assert net.input_names == [f"name={level}" for level in sorted(levels)]


@pytest.mark.parametrize(
    "texts", [["1 March", "2 Sept"], ["31.12.2024", "13.01.2025"], ["30:15:00", "48:00:00"]]
)
def test_dates_and_durations_are_still_refused(texts):
    with pytest.raises(ValueError, match="dates or times"):
        train(MLP, pd.DataFrame({"when": texts * 30}), Y)


def test_a_multiindex_gives_a_tuple_for_each_row(tmp_path):
    index = pd.MultiIndex.from_product([["north", "south"], [1, 2], range(15)]).droplevel(-1)
    codes = np.arange(60) // 15
    study = train(MLP, X, Y, per=index)
    assert_same_members(study, train(MLP, X, Y, per=codes))
    assert_same_members(*(train(MLP, X, Y, groups=own, cv=2) for own in (index, codes)))
    study.ensemble().save(tmp_path / "model.npz")
    model = vn.load(tmp_path / "model.npz")
    assert list(model.keys) == list(index.unique())
    np.testing.assert_allclose(model.predict(X, index)[45:], model["south", 2].predict(X[45:]))
    with pytest.raises(ValueError, match="per is missing in row 59"):
        train(MLP, X, Y, per=pd.MultiIndex.from_tuples([*index[:-1], ("south", None)]))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"X": np.zeros((60, 4, 4))}, r"X.reshape\(len\(X\), -1\).*several datasets"),
        ({"y": SHARES, "task": "classification"}, "no soft labels"),
        ({"y": SHARES[:, 0], "task": "classification"}, "no soft labels"),
        ({"y": SHARES.round(1), "task": "multilabel"}, "no soft labels"),
        ({"y": np.eye(3)[np.arange(60) % 3], "task": "classification"}, "one-hot form"),
        ({"y": LABELS, "per_target": True}, "leave it out"),
        (
            {"y": np.c_[LABELS, LABELS], "per_target": True, "task": "classification"},
            "more than two classes, train on each column in a call of its own",
        ),
        ({"sample_weight": SHARES}, "All members and targets share these weights"),
        ({"sample_weight": {0: 1.0, 1: 2.0}}, "one value per row"),
    ],
)
def test_a_refusal_names_the_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        train(MLP, **{"X": X, "y": Y} | arguments)


@pytest.mark.parametrize("name", ["monotonic", "batchnorm", "class_weight", "num_classes"])
def test_a_field_of_another_meaning_is_not_offered(name):
    with pytest.raises(TypeError, match=rf"no field '{name}'. Its fields are"):
        vn.MLP(**{name: 1})
