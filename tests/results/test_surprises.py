"""Rankings, tables and figures show what the members did, or warn of what they rest on."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.colors import LogNorm
from sklearn.metrics import make_scorer
from sklearn.model_selection import KFold, ShuffleSplit, TimeSeriesSplit

import vmapnets as vn
from tests.support import regression, train
from vmapnets.sklearn import EnsembleRegressor

X, Y = regression(240, 3)
MLPS = vn.grid(hidden=4, epochs=3, lr=[0.003, 0.03], seed=range(2))


@pytest.fixture(autouse=True)
def no_figures_left():
    yield
    pyplot.close("all")


@pytest.mark.parametrize("per", [None, np.arange(240) % 2], ids=["one series", "two"])
def test_a_mean_over_folds_in_time_gets_a_warning_and_its_ways_out_get_none(per):
    study = train(MLPS, X, Y, cv=TimeSeriesSplit(3), per=per)
    for mean in (study.best, study.ensemble, lambda: study.ensemble(greedy=True)):
        with pytest.warns(UserWarning, match="time order.*refit"):
            mean()
    assert len(study.refit(X, Y, per=per)) == len(study[study.table()["fold"] == 2].best())


def test_the_estimators_warn_of_folds_in_time_and_of_no_others():
    with pytest.warns(UserWarning, match="time order"):
        EnsembleRegressor(MLPS, cv=TimeSeriesSplit(3)).fit(X, Y)
    for cv in (KFold(3), ShuffleSplit(3, test_size=0.3, random_state=0)):
        EnsembleRegressor(MLPS, cv=cv).fit(X, Y)


def test_a_winner_of_a_second_round_is_not_sunk_in_silence():
    slow, quick = (vn.MLP(hidden=16, lr=lr, epochs=60, patience=None) for lr in (0.01, 0.4))
    first = train([slow, quick], X, Y, callback=lambda _: [True, False], every=59)
    joined = vn.concat([first, train([replace(m, seed=1) for m in (slow, quick)], X, Y)])
    for ranking in (joined.best, joined.summary, lambda: joined.top(1)):
        with pytest.warns(UserWarning, match="lr=0.01.* does best in the seeds that finished"):
            ranking()
    finished = joined[joined.table()["status"].isin(["finished", "early_stopped"])]
    assert finished.top(1)[0].lr == 0.01


@pytest.mark.parametrize("paired", [False, True])
def test_a_study_that_is_cut_into_pieces_and_joined_is_the_same(paired):
    per = np.arange(240) % 3
    study = train(dict(enumerate(MLPS[:3])) if paired else MLPS, X, Y, per=per, cv=2)
    table = study.table()
    for names in (["key"], ["fold"], ["key", "fold"]):
        pieces = [study[rows.index] for _, rows in table.groupby(names)]
        joined = vn.concat(pieces[::-1])
        pd.testing.assert_frame_equal(joined.table(), table)
        np.testing.assert_array_equal(joined.predict(X, per), study.predict(X, per))


@pytest.mark.parametrize(
    ("name", "used"),
    [
        ("bins", {"numbers": "bins", "bins": 2}),
        ("momentum", {"optimizer": "sgd", "momentum": 0.5}),
        ("activation", {"hidden": 6, "activation": "tanh"}),
    ],
)
def test_a_field_gets_no_importance_from_members_that_ignore_it(name, used):
    shared = {"hidden": (), "epochs": 3, "lr": [0.01, 0.011, 0.012]}
    shares = train(vn.grid(**shared) + vn.grid(**shared | used), X, Y).importance()
    assert shares[name] == 0 and shares.sum() == pytest.approx(1)


def test_a_field_keeps_its_importance_where_it_is_used():
    shared = {"hidden": (), "epochs": 10, "lr": 0.01, "batch_size": None}
    mlps = vn.grid(**shared) + vn.grid(optimizer="sgd", momentum=[0, 0.5, 0.9], **shared)
    assert train(mlps, X, Y).importance()["momentum"] > 0.3


@pytest.mark.parametrize("cv", [None, 2])
def test_no_figure_of_a_summary_depends_on_the_unit_of_y(cv):
    mlps = vn.grid(hidden=[(2,), (6,)], epochs=2, lr=[0.01, 0.03], seed=range(3))
    plain, tiny = (train(mlps, X, unit * Y, cv=cv) for unit in (1, 1e-200))
    columns = ["gap", "gap_se", "val_rmse", "val_rmse_std"]
    np.testing.assert_allclose(tiny.summary()[columns] * 1e200, plain.summary()[columns], 1e-2)
    np.testing.assert_allclose(tiny.importance(), plain.importance(), atol=0.01)


def test_a_summary_of_many_configurations_calls_a_scorer_for_few_and_only_once():
    def counted(y, predicted):
        calls.append(None)
        return -np.abs(y - predicted).mean()

    calls, mlps = [], vn.grid(hidden=2, epochs=2, lr=np.geomspace(1e-3, 0.1, 120), seed=range(2))
    study = train(mlps, X, Y, metric=make_scorer(counted))
    calls.clear()
    errors = study.summary()["gap_se"]
    assert study.summary()["gap_se"].equals(errors) and len(calls) < 40 * 2 * 10 + 10
    exact = train(mlps, X, Y, metric="neg_mean_absolute_error").summary()["gap_se"]
    np.testing.assert_allclose(errors[:21], exact[:21], rtol=1e-3)
    np.testing.assert_allclose(errors, exact, rtol=0.25)


@pytest.mark.parametrize(
    "fields",
    [
        {"patience": ["auto", 5, None]},
        {"init_scale": [1.0, (0.5, 2.0)]},
        {"inputs": [("a",), (1, "c"), None]},
        {"loss": [vn.Quantiles([0.1, 0.9])]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_column_of_mixed_types_can_be_written_and_keeps_its_values(fields, tmp_path):
    ((name, values),) = fields.items()
    study = train(vn.grid(hidden=2, epochs=1, **fields), pd.DataFrame(X, columns=list("abc")), Y)
    for table in (study.summary(), study.table()):
        table.to_parquet(tmp_path / "table.parquet")
    read = pd.read_parquet(tmp_path / "table.parquet")[name]
    assert read.dropna().tolist() == [str(value) for value in values if value is not None]
    assert table[name].tolist() == values == pickle.loads(pickle.dumps(table))[name].tolist()
    assert pickle.loads(pickle.dumps(study.summary())).attrs == study.summary().attrs != {}
    table[::-1].to_parquet(tmp_path / "part.parquet")


def test_keys_of_mixed_types_can_be_written(tmp_path):
    for keys in ([7, "north"], [("north", 1), ("south", 2)]):
        train(MLPS[0], X, Y, per=pd.Series(keys * 120)).table().to_parquet(tmp_path / "a.parquet")
        assert set(pd.read_parquet(tmp_path / "a.parquet")["key"]) == set(map(str, keys))


def test_a_zero_leaves_a_logarithmic_axis_logarithmic():
    decays = [0, *np.geomspace(1e-5, 1, 20)]
    (ax,) = train(vn.grid(hidden=2, epochs=1, weight_decay=decays), X, Y).plot.slices()
    places = ax.transData.transform([[decay, 1] for decay in decays])[:, 0]
    np.testing.assert_allclose(np.diff(places[1:]), places[2] - places[1], rtol=1e-6)
    assert places[0] < places[1]

    study = train(vn.grid(hidden=2, epochs=[0, 1, 5, 25, 100], lr=[0.1, 0.2], patience=None), X, Y)
    assert study.plot.slices(value="epochs_run")[0].get_yscale() == "symlog"
    assert isinstance(
        study.plot.heatmap("epochs", "lr", value="epochs_run").images[0].norm, LogNorm
    )
