"""Scores on new rows, and scorers of the user's, against scikit-learn and the table."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn import metrics
from sklearn.metrics import make_scorer

import vmapnets as vn
from tests.results.test_concat import saved
from tests.support import classification, regression, train

MLPS = vn.grid(hidden=4, lr=[0.01, 0.1], epochs=4)
X, Y = regression(targets=2)
LABELS, HELD = classification()[1], np.arange(120) % 4 == 0
KEYS, WEIGHTS = np.arange(120) % 3, np.arange(120) % 5
GAPPED = np.where(np.arange(240).reshape(120, 2) % 7 == 0, np.nan, Y)


@pytest.mark.filterwarnings("ignore:.*missing targets")
@pytest.mark.parametrize(
    ("y", "losses", "arguments"),
    [
        (Y[:, 0] + 1e6, ["mse", "gaussian", "poisson"], {"metric": "neg_median_absolute_error"}),
        (GAPPED, ["gaussian", "poisson"], {"per": KEYS, "metric": "neg_mean_absolute_error"}),
        (GAPPED, [vn.Quantiles([0.2, 0.5, 0.9])], {"per_target": True, "metric": "r2"}),
        (LABELS, ["auto"], {"per": KEYS, "metric": "f1_macro"}),
        (Y > 5, ["auto"], {"metric": "roc_auc"}),
        (Y > 5, ["auto"], {"per_target": True}),
    ],
)
def test_on_the_validation_rows_the_scores_are_those_of_the_table(
    y, losses, arguments, monkeypatch
):
    monkeypatch.setattr("vmapnets._scoring.evaluation.BLOCK_VALUES", 70)
    mlps = [replace(mlp, loss=loss) for loss in losses for mlp in MLPS]
    study = train(mlps, X, y, validation=HELD, sample_weight=WEIGHTS, **arguments)
    per = KEYS[HELD] if "per" in arguments else None
    found = study.evaluate(X[HELD], y[HELD], per, WEIGHTS[HELD]).add_prefix("val_")
    expected = study.table().filter(like="val_").drop(columns="val_loss")
    if y.ndim == 1 and y.dtype == float:  # which float32 cannot tell from a perfect prediction
        found, expected = (each.iloc[:4].drop(columns="val_deviance") for each in (found, expected))
    pd.testing.assert_frame_equal(found, expected, rtol=1e-3, atol=1e-4, check_like=True)


def test_an_ensembles_scores_are_scikit_learns_over_all_keys():
    y = Y[:, 0]
    best = train(replace(MLPS[1], loss="gaussian"), X, y, per=KEYS).best()
    dist = best.predict_dist(X, KEYS)
    assert best.evaluate(X, y, KEYS, WEIGHTS, "neg_max_error") == pytest.approx(
        {
            "rmse": metrics.root_mean_squared_error(y, dist.mean, sample_weight=WEIGHTS),
            "r2": metrics.r2_score(y, dist.mean, sample_weight=WEIGHTS),
            "nll": -np.average(norm.logpdf(y, dist.mean, dist.std), weights=WEIGHTS),
            "neg_max_error": -np.abs(y - dist.mean)[WEIGHTS > 0].max(),
        }
    )
    study = train(MLPS, X, LABELS)
    for model in (study.ensemble(), study[0]):
        assert model.evaluate(X, LABELS) == pytest.approx(
            {
                "log_loss": metrics.log_loss(LABELS, model.predict_proba(X)),
                "accuracy": metrics.accuracy_score(LABELS, model.predict(X)),
            }
        )


def test_rows_and_members_that_have_no_partner():
    y = Y[:, 0]
    with pytest.warns(UserWarning, match="diverged"):
        study = train([MLPS[0], replace(MLPS[0], optimizer="sgd", lr=1e9)], X, y, per=KEYS)
    found = study.evaluate(X[:2], y[:2], KEYS[:2])
    assert found["rmse"].notna().tolist() == [True, True] + [False] * 4
    with pytest.warns(UserWarning, match="40 rows are left out"):
        partly = study[:2].best().evaluate(X, y, KEYS)
    assert partly == pytest.approx(study.best().evaluate(X[KEYS < 2], y[KEYS < 2], KEYS[KEYS < 2]))
    general = train(MLPS[0], X, y)[0]
    assert study.best().evaluate(X, y, KEYS + 3, unknown=general) == general.evaluate(X, y)
    with pytest.raises(ValueError, match="unknown keys: 3"):
        study.evaluate(X, y, KEYS + 1)
    with pytest.raises(ValueError, match="same number of rows"):
        study.evaluate(X, y[:5], KEYS)


def cost(truth, predicted, dear):
    return np.mean((truth != predicted) * np.where(truth == dear, 10, 1))


def test_a_scorer_of_ones_own_gets_the_labels_ranks_and_prunes(engine):
    scorer = make_scorer(cost, greater_is_better=False, dear="class 1")
    study = train(MLPS, X, LABELS, validation=HELD, metric=scorer, engine=engine)
    expected = [-cost(LABELS[HELD], each, "class 1") for each in study.predict(X[HELD])]
    np.testing.assert_allclose(study.table()["val_neg_cost"], expected)
    assert study.top(1) == [MLPS[np.argmax(expected)]]


def test_a_scorer_of_ones_own_gets_exact_values_all_targets_and_probabilities():
    counts = np.round(3 * Y)

    def r2(truth, predicted, sample_weight=None):
        return np.average((truth == 15).any(axis=1), weights=sample_weight)

    study = train(MLPS, X, counts, validation=HELD, sample_weight=WEIGHTS, metric=make_scorer(r2))
    np.testing.assert_allclose(study.table()["val_own_r2"], r2(counts[HELD], None, WEIGHTS[HELD]))

    labels = np.where(Y[:, 0] > 5, "high", "low")
    scorer = make_scorer(
        metrics.average_precision_score, response_method="predict_proba", pos_label="high"
    )
    study = train(MLPS, X, labels, validation=HELD, metric=scorer)
    shares = study.predict_proba(X[HELD])[..., 0]
    expected = [metrics.average_precision_score(labels[HELD] == "high", p) for p in shares]
    np.testing.assert_allclose(study.table()["val_average_precision_score"], expected)


def test_a_file_has_a_scorer_by_name_and_a_pickle_or_a_checkpoint_in_full(tmp_path):
    def call(dear):
        scorer = make_scorer(cost, dear=dear)
        return train(MLPS, X, LABELS, metric=scorer, checkpoint=tmp_path / "run")

    study = call("class 0")
    loaded = saved(study, tmp_path)
    pd.testing.assert_frame_equal(loaded.summary(), call("class 0").summary())
    with pytest.raises(ValueError, match="not a checkpoint of this call"):
        call("class 1")
    with pytest.raises(ValueError, match=r"cost\(dear='class 0'\). was saved by name only"):
        loaded.train_more(X, LABELS, epochs=1)
    with pytest.warns(UserWarning, match="Pass it as metric"):
        assert list(loaded.evaluate(X, LABELS)) == ["log_loss", "accuracy"]
    more = pickle.loads(pickle.dumps(study)).train_more(X, LABELS, epochs=1)
    assert more.table()["val_cost"].notna().all() and "cost" in more.evaluate(X, LABELS)


def test_a_bare_function_or_an_unfit_scorer_is_refused_before_training():
    with pytest.raises(ValueError, match=r"make_scorer\(f1_score\)"):
        vn.plan(MLPS, X, LABELS, metric=metrics.f1_score)
    with pytest.raises(ValueError, match="'f1_score' cannot score this classification task"):
        vn.plan(MLPS, X, LABELS, metric=make_scorer(metrics.f1_score))


def test_a_key_that_lacks_one_target_is_left_out_or_passed_on_for_that_target_alone():
    (x, y), per = regression(targets=2), np.arange(120) % 2
    mlp, holed = vn.MLP(hidden=4, epochs=3, loss="gaussian"), y.copy()
    holed[per == 1, 1] = np.nan
    with pytest.warns(UserWarning):
        keyed = train(mlp, x, holed, per=per, per_target=True).ensemble()
    general = train(vn.MLP(hidden=4, epochs=3), x, y)[0]
    errors = keyed.predict(x, per) - y
    with pytest.warns(UserWarning, match="60 rows are left out"):
        found = keyed.evaluate(x, y, per)
    assert found["rmse"] == pytest.approx(np.sqrt(np.nanmean(errors**2, axis=0)).mean())
    errors = np.where(np.isnan(errors), general.predict(x) - y, errors)
    np.testing.assert_allclose(keyed.predict(x, per, general) - y, errors, atol=1e-5)
    found = keyed.evaluate(x, y, per, unknown=general)
    assert found["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2, axis=0)).mean())
    assert "nll" not in found


def test_the_scores_of_a_key_do_not_depend_on_the_size_of_its_weights():
    (x, y), per = regression(60), np.arange(60) % 2
    study = train(vn.MLP(hidden=4, epochs=2), x, y, per=per)
    tiny = study.evaluate(x, y, per, sample_weight=np.where(per, 1, 1e-200))
    np.testing.assert_allclose(tiny, study.evaluate(x, y, per))
