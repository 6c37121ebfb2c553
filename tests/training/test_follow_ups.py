"""Fine-tuning and `train_more` give a good result, or say why they do not."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import vmapnets as vn
from tests.mixes import smooth_error
from tests.support import heard, name_of, train

MLP = vn.MLP(hidden=16, lr=0.01, epochs=30, schedule="cosine")


def sales(seed, rows=400, shops=12):
    rng = np.random.default_rng(seed)
    shop = rng.integers(shops, size=rows)
    X = pd.DataFrame({"price": rng.normal(size=rows), "age": rng.normal(size=rows)})
    y = 10 + X["price"] + shop % 3 + 0.1 * rng.normal(size=rows)
    return X.assign(shop=[f"shop {n}" for n in shop]), y


@pytest.fixture(params=["init", "train_more"])
def go_on(request):
    """Returns a Study that has gone on from a one-member Study, and the warnings of that call."""

    def call(study, X, y, **arguments):
        with heard() as said:
            if request.param == "init":
                found = train(study[0].mlp, X, y, init=study[0], **arguments)
            else:
                found = study.train_more(X, y, epochs=MLP.epochs, **arguments)
        return found, said

    return call


@pytest.fixture(scope="module")
def study():
    return train(MLP, *sales(0))


def test_more_rows_of_the_same_kind_get_no_warning(study, go_on):
    assert go_on(study, *sales(1), validation=sales(2))[1] == []


@pytest.mark.parametrize("patience", ["auto", None])
@pytest.mark.parametrize(
    "loss",
    ["mse", vn.Quantiles([0.2, 0.8]), pytest.param(smooth_error, marks=pytest.mark.slow)],
    ids=name_of,
)
def test_ending_worse_than_the_start_is_one_warning(loss, patience, go_on):
    study = train(replace(MLP, loss=loss, patience=patience), *sales(0))
    (X, y), validation = sales(1), sales(2)
    found, (said,) = go_on(study, X, y - 2 * X["price"], validation=validation)
    assert "ended worse on the validation rows" in said
    assert found[0].evaluate(*validation)["rmse"] > study[0].evaluate(*validation)["rmse"]


def test_test_rows_stand_in_for_validation_rows(study):
    with pytest.warns(UserWarning, match="ended worse on the test rows"):
        train(replace(MLP, lr=3.0, epochs=2), *sales(1), init=study[0], cv=2, validation=None)


def test_a_worse_configuration_is_no_cause_for_a_warning():
    general = train(replace(MLP, epochs=2), *sales(0))[0]
    tuned = train([MLP, replace(MLP, lr=30.0)], *sales(1), init=general, validation=sales(2))
    assert tuned.top(1) == [MLP]


def test_new_levels_are_one_warning_unless_they_are_rare(study, go_on):
    (said,) = go_on(study, *sales(1, shops=15), validation=None)[1]
    assert "no inputs for, in the columns 'shop'" in said
    X, y = sales(1)
    X.loc[0, "shop"] = "a kiosk"
    assert go_on(study, X, y, validation=None)[1] == []


@pytest.mark.parametrize(("factor", "shift"), [(1000, 0), (1, 500), (0.01, 10)])
def test_a_y_of_another_scale_is_one_warning(study, go_on, factor, shift):
    X, y = sales(1)
    (said,) = go_on(study, X, factor * y + shift, validation=None)[1]
    assert "another scale" in said


def test_a_y_that_was_not_scaled_is_compared_by_its_spread(go_on):
    (X, y), (X_new, y_new) = sales(0), sales(1)
    study = train(MLP, X, y + 50, standardize=False)
    assert go_on(study, X_new, y_new + 50, validation=None)[1] == []
    assert len(go_on(study, X_new, 100 * y_new, validation=None)[1]) == 1


def test_the_warning_names_the_keys_and_ignores_an_outlier(study):
    (X, y), per = sales(1), np.repeat(["town", "city"], 200)
    y[0], y[200:] = 1e5, y[200:] * 1000
    with pytest.warns(UserWarning, match="y for the keys 'city' is of another scale"):
        train(MLP, X, y, init=study[0], per=per, validation=None)


def test_a_pruned_member_stays_as_its_scores_say():
    (X, y), (X_new, y_new) = sales(0), sales(1)
    mlps = vn.grid(hidden=8, lr=[1e-3, 0.03], epochs=8, categories="target")
    X["age"] = 0.0  # It gets a scale once it varies.
    study = train(mlps, X, y, prune=vn.Halving(4, 2))
    more = study.train_more(X_new, 22 - y_new, epochs=2)
    assert more.table()["status"].tolist() == ["pruned", "finished"]
    np.testing.assert_array_equal(more[0].predict(X_new), study[0].predict(X_new))
    assert more.table()["val_rmse"][0] == study.table()["val_rmse"][0]
    assert not np.allclose(more[1].scaling.level_means, study[1].scaling.level_means)


def test_no_epochs_on_other_rows_show_no_loss_of_the_earlier_best():
    study = train(replace(MLP, lr=0.3, schedule="constant", patience=2), *sales(0))
    assert (study.table()["best_epoch"] < study.table()["epochs_run"]).all()
    more = study.train_more(*sales(1), epochs=0, validation=sales(2))
    row = more.table().iloc[0]
    assert row["best_epoch"] == row["epochs_run"] and np.isnan(row["val_loss"])
    assert row["val_rmse"] == pytest.approx(more[0].evaluate(*sales(2))["rmse"], rel=1e-4)


def test_frames_that_go_on_from_arrays_are_matched_by_name_afterwards(go_on):
    X, y = sales(0)
    X, Y = X[["price", "age"]], pd.DataFrame({"sold": y, "lost": -X["age"]})
    found, _ = go_on(train(MLP, X.to_numpy(), Y.to_numpy()), X, Y)
    swapped = X.iloc[:, ::-1]
    np.testing.assert_array_equal(found.predict(swapped), found.predict(X))
    assert found[0].evaluate(swapped, Y.iloc[:, ::-1]) == found[0].evaluate(X, Y)
    np.testing.assert_array_equal(found.refit(swapped, Y).predict(X), found.refit(X, Y).predict(X))


def test_a_frame_without_names_gives_none(go_on):
    X, y = sales(0)
    array = X[["price", "age"]].to_numpy()
    found, _ = go_on(train(MLP, array, y), pd.DataFrame(array), y)
    np.testing.assert_array_equal(found.predict(X[["price", "age"]]), found.predict(array))
