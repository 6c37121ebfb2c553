"""The stack of members, out and in: `params`, `with_params`, `vn.Ensemble` and `to_jax`."""

import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import vmapnets as vn
from tests.networks import RESIDUAL
from tests.support import assert_same_members, classification, flat, onnx_session, regression, train

X, Y = regression(60, 3)
MLPS = vn.grid(hidden=(4, 2), activation="tanh", lr=0.3, epochs=6, patience=2, seed=range(40))
FRAME = pd.DataFrame({"dose": X[:, 0], "age": X[:, 1], "soil": np.resize(["a", "b", "c"], 60)})


@pytest.fixture(scope="module")
def study():
    return train(MLPS, X, Y)


def stacked(nets):
    return jax.tree.map(lambda *arrays: np.stack(arrays), *(net.params for net in nets))


def assert_equal_trees(found, expected):
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_params_are_those_of_each_net_in_order(study):
    assert (study.table()["best_epoch"] < study.table()["epochs_run"]).any()
    order = np.random.default_rng(0).integers(40, size=50)
    for some in (study, study[order], study[:1]):
        assert_equal_trees(some.params, stacked(some))
    assert_equal_trees(study.ensemble().params, study.params)
    study.params[0][0][:] = 0
    assert study.params[0][0].all()


def test_new_weights_predict_and_are_scored_but_have_no_past(study, tmp_path):
    params = jax.tree.map(lambda array: jnp.asarray(array[::-1] * 0.5, jnp.bfloat16), study.params)
    new = study.with_params(params)
    net = study[3].with_params(jax.tree.map(lambda array: array[3], params))
    np.testing.assert_allclose(new.predict(X)[3], net.predict(X), rtol=1e-6)
    assert new.evaluate(X, Y)["rmse"][3] == pytest.approx(net.evaluate(X, Y)["rmse"])
    assert new.table()["val_rmse"].isna().all() and new.scores().isna().all()
    assert new.history["val_loss"].shape == (40, 0) and "40 finished" in repr(new)
    new.save(tmp_path / "new.npz")
    assert_equal_trees(vn.load(tmp_path / "new.npz").ensemble().params, new.params)
    scored = study.with_params(study.params).train_more(X, Y, epochs=0)
    np.testing.assert_allclose(scored.scores(), study.scores(), rtol=1e-5)
    two = train(vn.grid(hidden=2, lr=[0.1, 0.2], epochs=1), X, Y)
    with pytest.raises(ValueError, match="with_params have no scores"):
        two.with_params(two.params).best()


def test_new_weights_train_on_as_init_does_with_a_fresh_optimizer(engine):
    mlps = [replace(mlp, lr=0.02, epochs=3, patience=None, batch_size=16) for mlp in MLPS[:2]]
    study = train(mlps, X, Y, engine=engine, keep="weights", validation=None)
    swapped = study.with_params(jax.tree.map(lambda array: array[::-1], study.params))
    expected = train(mlps[0], X, Y, init=study[1], validation=None)
    assert_same_members(swapped.train_more(X, Y, epochs=3)[:1], expected, 1e-4)


def test_copies_with_new_weights_are_members_of_their_own(study):
    copies = study[[0] * 5].with_params(study[:5].params)
    np.testing.assert_array_equal(copies.predict(X), study[:5].predict(X))
    best = copies.train_more(X, Y, epochs=0).best()
    np.testing.assert_allclose(best.predict(X), study[int(study[:5].scores().idxmin())].predict(X))


def test_new_weights_remember_the_rows_that_the_old_ones_were_trained_on(study):
    with pytest.warns(UserWarning, match="trained on before"):
        study.with_params(study.params).train_more(X, Y, epochs=0, validation=vn.last(0.5))
    untrained = train(replace(MLPS[0], epochs=0), X, Y)
    untrained.with_params(untrained.params).train_more(X, Y, epochs=0, validation=vn.last(0.5))


def test_a_member_that_diverged_has_nan_until_it_is_given_weights():
    with pytest.warns(UserWarning, match="diverged"):
        study = train(vn.grid(hidden=3, optimizer="sgd", lr=[0.01, 1e30], epochs=3), X, Y)
    assert np.isnan(study.params[0][0]).all(axis=(1, 2)).tolist() == [False, True]
    assert study.with_params(study.params).table()["status"].tolist() == ["finished", "diverged"]
    revived = study.with_params(study[[0, 0]].params)
    assert revived.train_more(X, Y, epochs=1, lr=0.01).scores().notna().all()
    with pytest.raises(ValueError, match="finite in float32, and those of the members 0 do not"):
        study.with_params(study[::-1].params)
    with pytest.raises(ValueError, match="positions 1 have no weights"):
        vn.Ensemble(study)


def test_a_stack_of_the_wrong_shape_is_refused(study):
    for params in (study[0].params, study[1:].params, study.params[:-1]):
        with pytest.raises(ValueError, match=r"of the shapes \[\(\(40, 3, 4\), \(40, 4\)\)"):
            study.with_params(params)
    with pytest.raises(ValueError, match="real numbers"):
        study.with_params(jax.tree.map(lambda array: array * 1j, study.params))
    mixed = train(vn.grid(hidden=[(2,), (3,)], epochs=0), X, Y)
    for model, advice in ((mixed, r"study\[study.table"), (mixed.ensemble(), "vn.Ensemble")):
        with pytest.raises(ValueError, match=f"'3-2-1', '3-3-1'. Select one shape.*{advice}"):
            _ = model.params
    assert mixed[mixed.table()["hidden"] == (3,)].params[0][0].shape == (1, 3, 3)
    with pytest.raises(ValueError, match=r"Their inputs differ.* same input_names"):
        _ = train(vn.grid(hidden=2, inputs=[(0,), None], epochs=0), X, Y).params
    with pytest.raises(ValueError, match="keep='scores'"):
        _ = train(MLPS[0], X, Y, keep="scores").params


@pytest.mark.slow
def test_the_pytree_of_a_network_goes_out_and_in():
    study = train(vn.grid(network=RESIDUAL, epochs=1, seed=range(3)), X, Y, cv=2)
    assert_equal_trees(study.params, stacked(study))
    new = study.with_params(study[::-1].params)
    np.testing.assert_array_equal(flat(new[0]), flat(study[5]))
    assert new.train_more(X, Y, epochs=1).scores().notna().all()
    with pytest.raises(ValueError, match=r"\(6, 6\)"):
        study.with_params(study[0].params)
    model = vn.Ensemble(study)
    np.testing.assert_allclose(model.to_jax(members=True)(X), study.predict(X), rtol=1e-4)


def test_nets_of_any_studies_make_an_ensemble(tmp_path):
    mlp, some = replace(MLPS[0], patience=None), FRAME["soil"] != "b"
    holed = FRAME[["soil", "age", "dose"]].assign(age=FRAME["age"].where(some))
    nets = [
        train(mlp, FRAME, Y, cv=2)[1],
        train(replace(mlp, hidden=7, loss="gaussian", lr=0.01), FRAME[some], Y[some] + 1)[0],
        train(replace(mlp, numbers="bins", bins=3), holed, Y, per=np.arange(60) % 2)[1],
        train(replace(mlp, inputs=["age"]), FRAME, np.c_[Y, -Y], per_target=True)[0],
        train(mlp, FRAME, Y)[0],
    ]
    weights, each = [1, 2, 3, 2, 0], np.array([net.predict(holed) for net in nets])
    model, mean = vn.Ensemble(nets, weights), np.average(each, 0, weights)
    assert model.weights == pytest.approx(np.array(weights) / 8) and model.keys is None
    assert [net.mlp for net in model.nets] == [net.mlp for net in nets]
    assert model.nets[1].input_names == nets[1].input_names
    model.save(tmp_path / "model.npz")
    for copy in (model, vn.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(copy.predict(holed), mean, rtol=1e-5)
    spread = np.sqrt(np.average((each - mean) ** 2, 0, weights))
    np.testing.assert_allclose(model.predict_dist(holed).model_std, spread, rtol=1e-4)
    np.testing.assert_allclose(model.to_jax(members=True)(model.encode(holed)), each, rtol=1e-4)
    np.testing.assert_allclose(model.to_jax()(model.encode(holed)), mean, rtol=1e-4)
    model.to_onnx(tmp_path / "model.onnx")
    columns = {name: holed[name].to_numpy() for name in holed}
    found = onnx_session(tmp_path / "model.onnx").run(["prediction"], columns)
    np.testing.assert_allclose(found[0], mean, rtol=1e-4)
    low, high = model.calibrate(holed, Y).predict_interval(holed, 0.8)
    assert ((low <= Y) & (high >= Y)).mean() >= 0.8 and "5 networks" in repr(model)


def test_what_makes_no_ensemble(study):
    by_target = train(MLPS[0], X, pd.DataFrame({"u": Y, "v": -Y}), per_target=True)
    for arguments, message in [
        ([[]], "at least one Net"),
        ([study[0]], "a list of Nets.* got a Net"),
        ([[study, study]], "a list of Nets.* got a Study"),
        ([study[:2], [1]], "a number for each of the 2 Nets"),
        ([study[:2], [0, 0]], "not only zeros"),
        ([study[:2], [1, -1]], "at least 0"),
        ([study[:2], [1, np.nan]], "at least 0 and finite"),
        ([[study[0], train(MLPS[0], X[:, :2], Y)[0]]], "3 columns, and another 2"),
        ([[study[0], train(MLPS[0], X, Y > 5)[0]]], "their task differs"),
        ([by_target], "their target differs"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            vn.Ensemble(*arguments)


def test_the_function_of_the_members_gives_each_nets_prediction():
    Xc, labels = classification(60, 3)
    mlps = vn.grid(seed=range(2), hidden=[(4,), (2, 2)], epochs=2)
    classes = train(mlps, Xc[:40], labels[:40], cv=2).ensemble().calibrate(Xc[40:], labels[40:])
    found = classes.to_jax(members=True)
    np.testing.assert_allclose(found(Xc), [n.predict_proba(Xc) for n in classes.nets], atol=1e-5)
    assert found(Xc[0]).shape == (8, 3)
    keyed = train(mlps, X, np.c_[Y, -Y], per=np.arange(60) % 2, per_target=True).ensemble()
    expected = [net.predict(X) for net in keyed.nets]
    np.testing.assert_allclose(keyed.to_jax(members=True)(X), expected, rtol=1e-4)


def test_seeds_that_share_a_fold_share_its_encoded_rows():
    wide = regression(40, 200)[0]
    study = train(vn.grid(hidden=2, epochs=0, seed=range(20)), wide, Y[:40], cv=2)
    model = study[1:].ensemble()  # The folds have 19 and 20 members.
    program = jax.jit(model.to_jax()).lower(wide.astype("f4")).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8 * wide.size * 4
    whole = study.ensemble()
    np.testing.assert_allclose(whole.to_jax(members=True)(wide), study.predict(wide), atol=1e-4)
    np.testing.assert_allclose(model.to_jax()(wide), model.predict(wide), atol=1e-4)


def test_the_gradient_of_the_members_spread_is_that_of_their_predictions(study):
    model, step = study.ensemble(), 0.01 * np.eye(3)
    gradient = jax.grad(lambda x: model.to_jax(members=True)(x).std())(X[0])
    ahead, behind = (model.predict_dist(X[0] + sign * step).model_std for sign in (1, -1))
    np.testing.assert_allclose(gradient, (ahead - behind) / 0.02, atol=2e-3)


@pytest.mark.parametrize("members", [False, True])
@pytest.mark.parametrize("kind", ["folds", "targets", "columns", "means"])
def test_the_program_does_not_grow_with_the_networks_of_one_shape(kind, members):
    wide, frame = regression(60, 12)[0], FRAME.assign(soil=[f"soil {n % 12}" for n in range(60)])

    def size(count):
        mlp, rows, y, more = vn.MLP(hidden=3, epochs=0), X, Y, {"cv": count}
        if kind == "targets":
            y, more = wide[:, :count], {"per_target": True}
        elif kind == "columns":
            mlp, rows = [replace(mlp, inputs=(j, j - 1)) for j in range(count)], wide
        elif kind == "means":
            mlp, rows = replace(mlp, categories="target"), frame
        model = train(mlp, rows, y, **more).ensemble()
        function, encoded = model.to_jax(members), model.encode(rows)
        if count > 3:
            expected = [net.predict(rows) for net in model.nets] if members else model.predict(rows)
            np.testing.assert_allclose(function(encoded), expected, rtol=1e-4, atol=1e-5)
        return str(jax.make_jaxpr(function)(encoded)).count(" = ")

    assert size(9) == size(3)
