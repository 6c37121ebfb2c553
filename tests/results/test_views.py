import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import vmapnets as vn
from tests.support import classification, regression, train

AWKWARD = ["$a$ or $b$", "<b>bold</b>", "_hidden", 'R&D "</td>']
TAGS = {"div", "p", "b", "table", "thead", "tbody", "tr", "th", "td", "br"}


@pytest.fixture(scope="module")
def study():
    mlps = vn.grid(hidden=[(), (4,), (4, 4)], lr=[0.1, 0.03, 0.01], epochs=4, seed=range(2))
    return train(mlps, *regression())


def page(thing):
    return ElementTree.fromstring(thing._repr_html_().replace("<br>", "<br/>"))


def shown(thing):
    """The table of the HTML view, as text; and the text view must hold the same."""
    header, *rows = [[cell.text for cell in row] for row in page(thing).iter("tr")]
    lines = [re.split(r" {2,}", line.strip()) for line in repr(thing).splitlines()]
    start = lines.index(header) + 1
    assert lines[start : start + len(rows)] == rows
    return pd.DataFrame(rows, columns=header)


def test_a_study_shows_its_size_and_the_top_of_its_summary(study):
    lines, table, best = repr(study).splitlines(), shown(study), study.summary().head(5)
    assert lines[0] == "Study of 18 members (regression, 9 configurations): 18 finished"
    assert lines[0] == page(study).findtext("p/b")
    assert lines[-1] == "... and 4 more" and page(study)[-1].text == "… and 4 more"
    assert list(table) == ["config", "hidden", "lr", "val_rmse", "val_r2"]
    assert table["hidden"].tolist() == list(map(str, best["hidden"]))
    numbers = ["config", "lr", "val_rmse", "val_r2"]
    np.testing.assert_allclose(table[numbers].astype(float), best[numbers], rtol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "scores"),
    [
        ({"cv": 2}, ["test_log_loss", "test_accuracy"]),
        ({"validation": None}, ["train_log_loss", "train_accuracy"]),
        ({"metric": "f1_macro"}, ["val_log_loss", "val_accuracy", "val_f1_macro"]),
    ],
)
def test_the_scores_are_from_the_rows_that_rank(arguments, scores):
    study = train(vn.grid(hidden=(4,), lr=[0.1, 0.01], epochs=1), *classification(), **arguments)
    assert list(shown(study)) == ["config", "hidden", "lr", *scores]


def test_large_scores_have_no_exponent():
    X, y = regression()
    study = train(vn.MLP(hidden=(), epochs=1), X, y * 1e5)
    assert shown(study)["val_rmse"][0] == f"{study.table()['val_rmse'][0]:,.0f}"


def test_failures_are_counted():
    with pytest.warns(UserWarning, match="diverged"):
        study = train(vn.grid(optimizer="sgd", lr=[1e9, 0.01], epochs=5), *regression())
    assert repr(study).splitlines()[0].endswith("1 finished, 1 diverged")
    assert shown(study)["failures"].tolist() == ["0", "1"]
    assert "val_rmse" not in shown(study[:1])


def test_small_studies(study):
    assert repr(study[:1]).startswith("Study of 1 member (regression, 1 configuration)")
    assert shown(study[:1]).loc[0, ["hidden", "lr", "epochs"]].tolist() == ["()", "0.1", "4"]
    assert repr(study[:0]) == "".join(page(study[:0]).itertext()) == "Study of no members"


def test_the_best_ensemble_shows_the_settings_that_won(study):
    best, winner = study.best(), study.summary().iloc[0]
    assert repr(best).startswith("Ensemble of 2 networks (regression, 1 configuration)\n")
    assert shown(best).to_dict("records") == [
        {
            "hidden": str(winner["hidden"]),
            "lr": str(winner["lr"]),
            "epochs": "4",
            "nets": "2",
            "weight": "1.000",
        }
    ]


def test_an_ensemble_shows_its_heaviest_configurations_first(study):
    ensemble = study.ensemble(greedy=True)
    names = [f"{net.mlp.hidden} {net.mlp.lr}" for net in ensemble.nets]
    weights, table = pd.Series(ensemble.weights).groupby(np.array(names)).sum(), shown(ensemble)
    drawn = table["weight"].astype(float)
    np.testing.assert_allclose(drawn, weights[table["hidden"] + " " + table["lr"]], atol=1e-3)
    np.testing.assert_allclose(drawn, weights.nlargest(5), atol=1e-3)


def test_a_loaded_study_and_ensemble_look_the_same(study, tmp_path):
    for thing in (study, study.best()):
        thing.save(tmp_path / "saved.npz")
        assert repr(vn.load(tmp_path / "saved.npz")) == repr(thing)


@pytest.mark.parametrize("column", ["key", "target", "inputs"])
def test_names_stay_text(column):
    X, y = regression(targets=4 if column == "target" else None)
    mlps, arguments, names = vn.grid(hidden=(), lr=[0.1, 0.01], epochs=1), {}, AWKWARD
    if column == "key":
        arguments = {"per": AWKWARD * 30}
    elif column == "target":
        y, arguments = pd.DataFrame(y, columns=AWKWARD), {"per_target": True}
    else:
        X, inputs = pd.DataFrame(X, columns=AWKWARD), [(name,) for name in AWKWARD]
        mlps, names = vn.grid(hidden=(), epochs=1, inputs=inputs), map(str, inputs)
    study, names = train(mlps, X, y, **arguments), sorted(names)
    for thing in (study, study.ensemble() if column == "inputs" else study.best()):
        assert sorted(shown(thing)[column]) == names
        assert {node.tag for node in page(thing).iter()} <= TAGS
        assert len(page(thing).findall(".//b")) == 1
        assert {"tex2jax_ignore", "mathjax_ignore"} <= set(page(thing).get("class").split())


def test_a_long_key_of_many_lines_takes_one_short_line():
    study = train(vn.MLP(hidden=(), epochs=1), *regression(), per=["word\n" * 500, "b"] * 60)
    assert len(repr(study).splitlines()) == 6 and len(repr(study)) < 750


def test_a_plan_sums_up_its_table():
    mlps = vn.grid(hidden=[(4,), (128, 128)], seed=range(600))
    plan = vn.plan(mlps, *regression(), device="cpu")
    jobs, totals = plan.table(), shown(plan)
    assert list(jobs) == ["engine", "device", "shape", "members", "memory", "reason"]
    assert repr(plan).startswith(f"Plan of {len(jobs):,} jobs for 1,200 members\n")
    for row in totals.itertuples():
        alike = jobs[(jobs["engine"] == row.engine) & (jobs["reason"] == row.reason)]
        assert (row.jobs, row.members) == (f"{len(alike):,}", f"{alike['members'].sum():,}")
    assert set(totals["reason"]) == set(jobs["reason"])
    one = vn.plan(vn.MLP(), *regression(), device="cpu")
    assert repr(one).startswith("Plan of 1 job for 1 member\n")
    assert one.table()["shape"].tolist() == ["4-64-64-1"]


@pytest.mark.parametrize(
    ("fields", "arguments", "score"),
    [
        ({"lr": [0.1, 0.01], "seed": [0, 1]}, {}, "val_rmse"),
        ({"hidden": [(), (8, 8)], "lr": [0.1, 0.01], "dropout": [0, 0.1]}, {"cv": 2}, "test_rmse"),
        ({"bins": [2, 3], "loss": "poisson"}, {"per": np.arange(120) % 2}, "val_deviance"),
        ({"activation": ["elu", "tanh"], "epochs": [1, 2]}, {"metric": "r2"}, "val_r2"),
        ({name: [0, 0.1] for name in ("lr", "dropout", "momentum", "warmup")}, {}, "val_rmse"),
    ],
)
def test_a_narrow_screen_shows_what_varies_and_the_score(fields, arguments, score, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    study = train(vn.grid(**{"hidden": 4, "epochs": 1} | fields), *regression(), **arguments)
    varied = {name for name, values in fields.items() if isinstance(values, list)}
    varied |= {"key"} if "per" in arguments else set()
    for table in (study.table(), study.summary()):
        with pd.option_context("display.max_columns", 0):  # as in a terminal
            header = repr(table).splitlines()[0]
        assert "..." in header and "betas" not in header
        assert {score, *(varied & set(table))} <= set(header.split())
    assert study.summary(by="train_loss").columns[-1] == "train_loss"
