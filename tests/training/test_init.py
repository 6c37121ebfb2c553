"""Starting from a trained network, and handing unknown keys to one."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest

import vmapnets as vn
from tests import oracle
from tests.results.test_concat import saved, shops
from tests.support import assert_same_members, classification, flat, regression, train

X, Y = regression()
KEYS = np.arange(120) % 3
MLP = vn.MLP(hidden=5, lr=0.02, epochs=6)


@pytest.fixture(scope="module")
def pretrained():
    return train(MLP, *regression(200))[0]


@pytest.mark.parametrize("arguments", [{}, {"cv": 2}, {"per": np.arange(60) % 3}])
@pytest.mark.parametrize(
    "fields", [{}, {"numbers": "bins", "categories": "target", "inputs": ("town", "b")}]
)
def test_without_epochs_members_predict_as_the_donor_does(fields, arguments, tmp_path):
    net = train([replace(MLP, **fields), replace(MLP, numbers="robust")], *shops())[0]
    frame, y = shops(60, seed=1)
    frame = frame[list(fields.get("inputs", frame.columns))[::-1]]  # its neighbour's are not needed
    mlps = [replace(net.mlp, epochs=0, inputs=None, seed=seed) for seed in range(2)]
    study = saved(train(mlps, frame, 3 * y, init=saved(net, tmp_path), **arguments), tmp_path)
    for found in study.predict(frame, arguments.get("per")):
        np.testing.assert_allclose(found, net.predict(frame), atol=1e-5)
    assert study[0].input_names == net.input_names
    np.testing.assert_array_equal(study[-1].scaling.x_mean, net.scaling.x_mean)
    more = study.train_more(frame, 3 * y, epochs=9, per=arguments.get("per"), progress=False)
    assert more.table()["val_rmse"].mean() < study.table()["val_rmse"].mean()


def test_fine_tuning_with_the_donors_target_means_warns():
    net = train(replace(MLP, categories="target"), *shops())[0]
    with pytest.warns(UserWarning, match="each row sees its own target"):
        train(net.mlp, *shops(), init=net)


def test_each_key_trains_as_the_oracle_does_from_the_donors_weights(engine, pretrained):
    mlp = replace(MLP, loss="huber", batch_size=16, epochs=3, seed=4)
    study = train(mlp, X + 1, Y, init=pretrained, per=KEYS, validation=None, engine=engine)
    scaling, parts = (
        pretrained.scaling,
        [p.astype(float) for layer in pretrained.params for p in layer],
    )
    x, y = (
        (X + 1 - scaling.x_mean) / scaling.x_scale,
        (Y[:, None] - scaling.y_mean) / scaling.y_scale,
    )
    for key, net in enumerate(study):
        zeros = ([0 * part for part in parts] for _ in range(2))
        start = oracle.Start([p.copy() for p in parts], *zeros, 0, 0, None, 0, np.inf)
        rows = x[key::3], y[key::3], "huber", np.ones(40), np.zeros(40, bool)
        np.testing.assert_allclose(flat(net), oracle.train_on(mlp, start, *rows).flat(), atol=1e-4)


def test_the_donors_classes_hold_for_rows_that_lack_some():
    x, labels = classification()
    net, is_first = train(MLP, x, labels)[0], labels == "class 0"
    study = train(MLP, x[is_first], labels[is_first], init=net)
    assert study.classes.tolist() == net.classes.tolist()
    assert study[0].predict_proba(x)[:, 0].mean() > net.predict_proba(x)[:, 0].mean()


def test_a_column_that_was_constant_for_the_donor_is_learned():
    net = train(MLP, np.c_[X[:, :3], np.ones(120)], Y)[0]
    mlps = [replace(MLP, epochs=epochs) for epochs in (0, 60)]
    study = train(mlps, X, Y + 2 * X[:, 3], init=net)
    np.testing.assert_allclose(study[0].predict(X), net.predict(X), atol=1e-4)
    assert study.table()["val_r2"][1] > 0.8


def test_refit_starts_from_the_donor_too(pretrained, tmp_path):
    mlp = replace(MLP, patience=None, epochs=2)
    refitted = saved(train(mlp, X, Y, init=pretrained), tmp_path).refit(X, Y)
    expected = train(mlp, X, Y, init=pretrained, validation=None)[0]
    np.testing.assert_array_equal(flat(refitted.nets[0]), flat(expected))


def test_a_checkpoint_knows_its_donor(pretrained, tmp_path):
    first, again = (
        train(MLP, X, Y, init=pretrained, checkpoint=tmp_path / "run") for _ in range(2)
    )
    assert_same_members(first, again)
    for other in (None, pretrained.with_params([(2 * W, b) for W, b in pretrained.params])):
        with pytest.raises(ValueError, match="not a checkpoint of this call"):
            train(MLP, X, Y, init=other, checkpoint=tmp_path / "run")


@pytest.mark.parametrize(
    ("fields", "arguments", "message"),
    [
        ({"hidden": (8, 8)}, {}, r"4-5-1 with hidden=\(5,\); got 4-8-8-1 with hidden=\(8, 8\)"),
        ({"loss": "gaussian"}, {}, "4-5-1 with loss='auto'; got 4-5-2"),
        ({"loss": "poisson"}, {}, "loss='poisson'"),
        ({"activation": "tanh"}, {}, "activation='relu'; got"),
        ({"numbers": "robust"}, {}, "numbers='standard'; got"),
        ({"inputs": (1, 0, 2, 3)}, {}, "inputs=None; got"),
        ({}, {"task": "classification"}, "init is for task='regression'"),
        ({}, {"X": X[:, :3]}, "must have 4 columns"),
    ],
)
def test_another_shape_is_refused_with_both_shown(pretrained, fields, arguments, message):
    with pytest.raises(ValueError, match=message):
        train([MLP, replace(MLP, **fields)], **{"X": X, "y": Y} | arguments, init=pretrained)


def test_init_is_one_trained_net():
    with pytest.warns(UserWarning, match="diverged"):
        study = train([MLP, replace(MLP, optimizer="sgd", lr=1e9)], X, Y)
    with pytest.raises(TypeError, match=r"ensemble.nets\[0\]"):
        train(MLP, X, Y, init=study.best())
    with pytest.raises(ValueError, match="init has no weights"):
        train(MLP, X, Y, init=study[1])


def test_with_params_makes_a_new_net_of_copies(pretrained):
    before, (W, b), last = pretrained.predict(X), *pretrained.params
    W[0] = 0
    net = pretrained.with_params([(W.tolist(), b), last])
    hidden = np.maximum((X - pretrained.scaling.x_mean) / pretrained.scaling.x_scale @ W + b, 0)
    expected = (hidden @ last[0] + last[1])[
        :, 0
    ] * pretrained.scaling.y_scale + pretrained.scaling.y_mean
    b += 1
    np.testing.assert_allclose([net.predict(X), net(X)], [expected] * 2, atol=1e-4)
    np.testing.assert_array_equal(pretrained.predict(X), before)
    with pytest.raises(ValueError, match=r"\(\(4, 5\), \(5,\)\).*got \[\(\(5, 4\)"):
        pretrained.with_params([(W.T, b), last])
    with pytest.raises(ValueError, match="finite"):
        pretrained.with_params([(W, b + np.nan), last])
    with pytest.raises(TypeError, match=r"list of \(W, b\)"):
        pretrained.with_params([W, b, *last])


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("loss", "method"),
    [
        ("mse", "predict"),
        ("gaussian", "predict_dist"),
        (vn.Quantiles([0.2, 0.8]), "predict_quantiles"),
        ("cross_entropy", "predict"),
        ("cross_entropy", "predict_proba"),
    ],
)
def test_rows_of_unknown_keys_go_to_the_model(loss, method, form):
    x, y = classification() if loss == "cross_entropy" else (X, Y)
    study, general = (train(replace(MLP, loss=loss), x, y, per=per) for per in (KEYS, None))
    study = study[:2]  # so that the key 2 is known, and has no network
    per, best = [0, 9, 2, 1], study.best()
    assert best.keys.tolist() == [0, 1] and general.best().keys is None

    def predicted(model, *rows, **arguments):
        found = getattr(model, method)(*rows, **arguments)
        return np.c_[found.mean, found.std] if method == "predict_dist" else found

    models = best[0], general[0], general[0], best[1]
    expected = np.array([predicted(model, x[:4])[i] for i, model in enumerate(models)])
    check = np.testing.assert_array_equal if expected.dtype.kind in "OU" else assert_close
    check(predicted(best, form(x[:4]), per, unknown=general[0]), expected)
    check(predicted(best, form(x[:1]), per[:1], unknown=general.best()), expected[:1])
    if method != "predict_dist":
        check(predicted(study, form(x[:4]), per, unknown=general.best())[0], expected)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_model_that_predicts_something_else_is_refused():
    study = train(MLP, X, Y, per=KEYS)
    for unknown, message in [
        (train(MLP, X, Y > 5)[0], "task differs"),
        (train(MLP, X, np.c_[Y, Y])[0], "shape of a row of y"),
        (study.best(), "without keys"),
        (study, "got a Study"),
    ]:
        with pytest.raises(ValueError, match=message):
            study.best().predict(X, KEYS, unknown=unknown)
