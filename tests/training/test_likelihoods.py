"""`vn.Loss`: likelihoods match their own fits, and work with the rest of the package."""

import pickle
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import r2_score, root_mean_squared_error

import vmapnets as vn
from tests.support import (
    assert_same_members,
    contents,
    flat,
    heard,
    onnx_session,
    regression,
    rewrite,
    train,
)

ROWS = 300
TO_THE_OPTIMUM = vn.MLP(hidden=(), lr=0.1, schedule="cosine", batch_size=None, epochs=500)


def censored_exponential(outputs, y):
    time, event = y
    return jnp.exp(outputs[0]) * time - event * outputs[0]


def poisson(outputs, y):
    count, exposure = y
    return jnp.exp(outputs[0]) * exposure - count * outputs[0]


def mixture(outputs, y):
    logits, means, log_stds = outputs.reshape(3, -1)
    densities = jax.scipy.stats.norm.logpdf(y[0], means, jnp.exp(log_stds) + 0.01)
    return -jax.nn.logsumexp(jax.nn.log_softmax(logits) + densities)


def soft_labels(outputs, y):
    return -y @ jax.nn.log_softmax(outputs)


def squares(outputs, y):
    return ((outputs - y) ** 2).mean()


def rate(outputs):
    return jnp.exp(outputs[0])


def branches(outputs):
    """The components' shares and means, with the lower mean first."""
    logits, means, _ = outputs.reshape(3, -1)
    return jnp.stack([jax.nn.softmax(logits), means])[:, jnp.argsort(means)]


def probabilities(outputs):
    return jax.nn.softmax(outputs)


class Case(NamedTuple):
    """A Loss with its data, and its two functions in NumPy, over rows."""

    loss: vn.Loss
    X: np.ndarray
    y: np.ndarray
    losses: object
    predictions: object


def survival():
    rng = np.random.default_rng(0)
    X, ends = rng.normal(size=(ROWS, 2)) + 3, rng.uniform(0, 30, ROWS)
    times = rng.exponential(np.exp(X @ [-0.5, 0.8] + 1))
    y = np.column_stack([np.minimum(times, ends), times <= ends])
    loss = vn.Loss(censored_exponential, outputs=1)
    return Case(loss, X, y, lambda o, y: np.exp(o[:, 0]) * y[:, 0] - y[:, 1] * o[:, 0], lambda o: o)


def claims():
    rng = np.random.default_rng(1)
    X, exposure = rng.normal(size=(ROWS, 2)), rng.uniform(0.2, 5, ROWS)
    y = np.column_stack([rng.poisson(exposure * np.exp(X @ [0.5, -0.3])), exposure])

    def losses(o, y):
        return np.exp(o[:, 0]) * y[:, 1] - y[:, 0] * o[:, 0]

    return Case(vn.Loss(poisson, outputs=1, predict=rate), X, y, losses, lambda o: np.exp(o[:, 0]))


def two_valued():
    rng = np.random.default_rng(2)
    X = rng.uniform(1, 4, (ROWS, 1))
    y = rng.choice([-1, 1], ROWS) * np.sqrt(X[:, 0]) + 0.05 * rng.normal(size=ROWS)

    def losses(o, y):
        std = np.exp(o[:, 4:]) + 0.01
        densities = -(((y[:, None] - o[:, 2:4]) / std) ** 2) / 2 - np.log(std * np.sqrt(2 * np.pi))
        return -logsumexp(densities, axis=1, b=softmax(o[:, :2], axis=1))

    def predictions(o):
        both = np.stack([softmax(o[:, :2], axis=1), o[:, 2:4]], axis=1)
        return np.take_along_axis(both, o[:, None, 2:4].argsort(), axis=2)

    return Case(vn.Loss(mixture, outputs=6, predict=branches), X, y, losses, predictions)


def teacher():
    X = np.random.default_rng(3).normal(size=(ROWS, 2))
    y = softmax(X @ [[1, 0, -1], [0.5, -1, 0]], axis=1)

    def losses(o, y):
        return -(y * np.log(softmax(o, axis=1))).sum(axis=1)

    return Case(vn.Loss(soft_labels, predict=probabilities), X, y, losses, lambda o: softmax(o, 1))


def outputs_by_hand(net, X):
    x = (X - net.scaling.x_mean) / net.scaling.x_scale
    for layer, (W, b) in enumerate(net.params):
        x = (np.tanh(x) if layer else x) @ W + b
    return x


def coefficients(net):
    ((W, b),), scaling = net.params, net.scaling
    slopes = W[:, 0] / scaling.x_scale
    return np.r_[slopes, b - slopes @ scaling.x_mean]


def assert_close(found, expected, tolerance=1e-4):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.slow
def test_a_linear_censored_exponential_model_matches_its_maximum_likelihood_fit():
    loss, X, y, losses, _ = survival()
    best = minimize(lambda c: losses((X @ c[:2] + c[2])[:, None], y).mean(), np.zeros(3))
    study = train(replace(TO_THE_OPTIMUM, loss=loss), X, y, validation=None)
    assert 0.1 < 1 - y[:, 1].mean() < 0.5
    assert_close(coefficients(study[0]), best.x, 1e-3)
    assert study[0].evaluate(X, y) == {"loss": pytest.approx(best.fun, 1e-5)}


def test_a_poisson_loss_with_exposure_matches_scikit_learn():
    loss, X, y, *_ = claims()
    theirs = PoissonRegressor(alpha=0, tol=1e-9).fit(X, y[:, 0] / y[:, 1], sample_weight=y[:, 1])
    net = train(replace(TO_THE_OPTIMUM, loss=loss), X, y, validation=None)[0]
    assert_close(coefficients(net), np.r_[theirs.coef_, theirs.intercept_], 1e-3)
    assert_close(net.predict(X), theirs.predict(X), 1e-3)


@pytest.mark.slow
def test_a_mixture_density_network_finds_both_branches():
    loss, X, y, *_ = two_valued()
    mlps = vn.grid(hidden=16, activation="tanh", loss=loss, lr=0.01, epochs=300, seed=range(4))
    grid = np.linspace(1.2, 3.8, 14)[:, None]
    shares, means = train(mlps, X, y).ensemble(greedy=True).predict(grid).swapaxes(0, 1)
    np.testing.assert_allclose(means, np.sqrt(grid) * [-1, 1], atol=0.08)
    np.testing.assert_allclose(shares, 0.5, atol=0.15)


@pytest.mark.slow
def test_soft_labels_give_the_teachers_probabilities():
    loss, X, y, *_ = teacher()
    net = train(replace(TO_THE_OPTIMUM, loss=loss), X, y, validation=None)[0]
    assert_close(net.predict(X), y, 1e-3)


SLOW = [pytest.param(make, marks=pytest.mark.slow) for make in (survival, two_valued, teacher)]


@pytest.fixture(scope="module", params=[claims, *SLOW])
def searched(request):
    case = request.param()
    mlps = vn.grid(
        hidden=6, activation="tanh", loss=case.loss, lr=[1e-5, 3e-3, 0.01, 0.03], epochs=9
    )
    return case, train(mlps, case.X, case.y, cv=3, prune=vn.Halving(3, 2))


def test_the_loss_ranks_and_prunes_on_folds(searched):
    (loss, X, y, losses, predictions), study = searched
    table = study.table()
    has_the_shape_of_y = loss.function is soft_labels
    assert ("test_rmse" in table) == ("val_r2" in table) == has_the_shape_of_y
    assert set(table["loss"]) == {loss.function.__name__}
    assert set(table["status"][table["lr"] == 1e-5]) == {"pruned"}
    for member, net in enumerate(study):
        _, validation, test = study.rows(member)
        for column, rows in (("val_loss", validation), ("test_loss", test)):
            assert_close(
                table[column][member], losses(outputs_by_hand(net, X[rows]), y[rows]).mean()
            )
        if has_the_shape_of_y:
            found = predictions(outputs_by_hand(net, X[test]))
            assert_close(table["test_rmse"][member], root_mean_squared_error(y[test], found))
            assert_close(table["test_r2"][member], r2_score(y[test], found), 1e-3)
    assert study.scores().name == study.summary().columns[-1] == "test_loss"
    finished = table[table["status"] == "finished"].groupby("lr")["test_loss"].agg(["size", "mean"])
    assert study.top(1)[0].lr == finished[finished["size"] == 3]["mean"].idxmin()


def test_every_way_to_predict_gives_what_predict_makes_of_the_outputs(searched):
    (_, X, _, _, predictions), study = searched
    each = np.array([predictions(outputs_by_hand(net, X)) for net in study])
    assert_close(study.predict(X), each)
    assert_close(study[4].predict(X), each[4])
    assert_close(study[4](X), each[4])
    assert_close(study[4](X[0]), each[4, 0])
    assert_close(study[4].to_jax()(X[0]), each[4, 0])
    assert_close(study.learner()(X), each)
    assert study[4].predict(X[:0]).shape == each[4, :0].shape
    test = study.rows(4).test
    assert_close(study.predict_held_out(X)[1, test], each[4, test])

    greedy = study.ensemble(greedy=True)
    each = np.array([predictions(outputs_by_hand(net, X)) for net in greedy.nets])
    mean = np.tensordot(greedy.weights, each, 1)
    assert_close(greedy.predict(X), mean)
    assert_close(greedy.to_jax()(X), mean)
    assert_close(greedy.to_jax(members=True)(X), each)
    assert_close(greedy.to_sklearn().predict(X), mean)
    variance = np.tensordot(greedy.weights, (each - mean) ** 2, 1)
    assert_close(greedy.predict_dist(X).std, np.sqrt(variance))


def test_evaluate_gives_the_loss(searched):
    (loss, X, y, losses, _), study = searched
    weight, model = np.arange(ROWS) % 3, study.ensemble(greedy=True)

    def mean_loss(outputs):
        return np.average(losses(outputs, y), weights=weight)

    expected = [mean_loss(outputs_by_hand(net, X)) for net in study]
    assert_close(study.evaluate(X, y, sample_weight=weight)["loss"], expected)
    assert_close(study[2].evaluate(X, y, sample_weight=weight)["loss"], expected[2])
    outputs = [outputs_by_hand(net, X) for net in model.nets]
    of_the_mean = mean_loss(np.tensordot(model.weights, outputs, 1))
    expected = model.weights @ list(map(mean_loss, outputs)) if loss.predict else of_the_mean
    assert_close(model.evaluate(X, y, sample_weight=weight)["loss"], expected)


def test_a_greedy_ensembles_outputs_lose_no_more_than_the_best_candidates(searched):
    (_, X, y, losses, _), study = searched

    def held_out_loss(model):
        total = 0
        for fold in range(3):
            test, own = study.rows(fold).test, study[fold].scaling.x_mean
            each = zip(model.nets, model.weights, strict=True)
            nets, weights = zip(
                *(p for p in each if (p[0].scaling.x_mean == own).all()), strict=True
            )
            outputs = np.average([outputs_by_hand(net, X[test]) for net in nets], 0, weights)
            total += losses(outputs, y[test]).mean()
        return total

    assert held_out_loss(study.ensemble(greedy=True)) <= held_out_loss(study.best()) + 1e-5


def test_files_and_pickles(searched, tmp_path):
    (loss, X, y, *_), study = searched
    for saved in (study, study.best(), study[3]):
        saved.save(tmp_path / "saved.npz")
        for copy in (vn.load(tmp_path / "saved.npz", [loss]), pickle.loads(pickle.dumps(saved))):
            np.testing.assert_array_equal(copy.predict(X), saved.predict(X))
            np.testing.assert_array_equal(*(m.evaluate(X, y)["loss"] for m in (copy, saved)))
        vn.load(tmp_path / "saved.npz").save(tmp_path / "again.npz")
        unnamed = vn.load(tmp_path / "again.npz")
        if loss.predict:
            for use in (lambda: unnamed.predict(X), lambda: unnamed.evaluate(X, y)):  # noqa: B023
                with pytest.raises(ValueError, match=r"saved by name only.*functions=\["):
                    use()
        else:
            np.testing.assert_array_equal(unnamed.predict(X), saved.predict(X))
            with pytest.warns(UserWarning, match="The scores lack the loss"):
                assert not len(unnamed.evaluate(X, y).keys())
    study.save(tmp_path / "study.npz")
    pd.testing.assert_frame_equal(vn.load(tmp_path / "study.npz").summary(), study.summary())
    more = [s.train_more(X, y, epochs=1) for s in (study, vn.load(tmp_path / "study.npz", [loss]))]
    assert_same_members(*more)
    assert study.refit(X, y).predict(X).shape == study[0].predict(X).shape


def untrained(loss, y=None, **arguments):
    _, X, own, *_ = claims()
    return train(vn.grid(hidden=(), loss=loss, epochs=0), X, own if y is None else y, **arguments)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: vn.Loss("mse"), r"function must be a function \(outputs, y\)"),
        (lambda: vn.Loss(poisson, outputs=0), "outputs must be"),
        (lambda: vn.Loss(poisson, predict="exp"), "predict must be a function"),
        (lambda: vn.Loss(poisson, name=3), "name must be text"),
        (lambda: vn.Loss, "needs its function"),
        (lambda: vn.Loss(lambda o, y: o - y), r"gave shape \(2,\). Sum or average it"),
        (lambda: vn.Loss(squares, outputs=3), r"shape \(3,\), and that row of y.*\(2,\)"),
        (lambda: vn.Loss(lambda o: o.sum()), r"function \(outputs, y\) -> scalar"),
        (lambda: vn.Loss(lambda o, y: o[1] * y[0], outputs=1), r"reads the index 1 .*outputs=\)"),
        (lambda: vn.Loss(lambda o, y: o[0] * y[2], outputs=3), r"index 2 of .* shape \(2,\)"),
        (lambda: vn.Loss(poisson, predict=lambda o: o[2]), "The predict of .* reads the index 2"),
        (lambda: vn.Loss(poisson, predict=lambda o: (o[0], o[1])), "one array.*jnp.stack"),
        (lambda: vn.Loss(poisson, predict=lambda o: o[2:]), r"real numbers.*\(0,\)"),
        (lambda: vn.Loss(lambda o, y: np.exp(o).sum()), "Use jax.numpy in place of NumPy"),
        (lambda: vn.Loss(lambda o, y: o[0] if y[0] else o[1]), "jnp.where in place of if"),
        (
            lambda: vn.Loss(lambda o, y: o[0] * jnp.log(y[0])),
            r"not finite on \d+ rows of y, such as",
        ),
        (lambda: vn.Loss(poisson, predict=np.exp), "predict must be a JAX function"),
        (
            lambda: [vn.Loss(poisson, outputs=1), "mse"],
            r"\(1,\) under Loss.*\(2,\) under a built-in",
        ),
        (lambda: [vn.Loss(squares), "cross_entropy"], "given y as numbers"),
    ],
)
def test_a_mistake_is_refused_before_training(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        untrained(make())


def test_what_needs_predictions_of_y_says_so():
    loss, X, y, *_ = claims()
    study = untrained(loss)
    for use in (
        lambda: untrained(loss, metric="r2"),
        lambda: untrained(vn.Loss(mixture, outputs=6), per_target=True),
        lambda: study.evaluate(X, y, metric="r2"),
        lambda: study.best().evaluate(X, y, metric="r2"),
        lambda: study.best().calibrate(X, y),
    ):
        with pytest.raises(ValueError, match="needs predictions that have the shape of y"):
            use()
    with pytest.raises(ValueError, match="must predict the same thing"):
        vn.concat([study, untrained("mse")])
    with pytest.raises(ValueError, match="must predict the same thing"):
        vn.Ensemble([untrained("mse")[0], study[0]])
    keyed = untrained("mse", per=np.arange(ROWS) % 2)
    with pytest.raises(ValueError, match="shape of a row's prediction differs"):
        keyed.predict(X, per=np.arange(ROWS) % 3, unknown=study[0])
    with pytest.raises(ValueError, match="must have the shape of init"):
        untrained(vn.Loss(poisson, outputs=2), init=study[0])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (poisson, "that was a vn.Loss"),
        (vn.Loss(poisson, outputs=2, predict=rate), "it has 2 outputs, and not 1"),
        (vn.Loss(poisson, outputs=1), "its predict differs"),
        (vn.Loss(poisson, outputs=1, predict=lambda o: jnp.exp(-o[0])), "its predict differs"),
    ],
)
def test_a_file_refuses_a_namesake_that_predicts_something_else(other, message, tmp_path):
    untrained(claims().loss).save(tmp_path / "study.npz")
    with pytest.raises(ValueError, match=f"not the one that was saved: {message}"):
        vn.load(tmp_path / "study.npz", [other])


def test_a_loss_and_its_bare_function_are_told_apart(tmp_path):
    untrained(squares, checkpoint=tmp_path / "run.npz")
    with pytest.raises(ValueError, match="that was a bare function"):
        vn.load(tmp_path / "run.npz", [vn.Loss(squares)])
    with pytest.raises(ValueError, match="not a checkpoint of this call"):
        untrained(vn.Loss(squares), checkpoint=tmp_path / "run.npz")
    both = [squares, vn.Loss(squares), vn.Loss(squares, predict=jnp.exp)]
    untrained(both).save(tmp_path / "study.npz")
    assert [net.mlp.loss for net in vn.load(tmp_path / "study.npz", both[::-1])] == both


@pytest.mark.parametrize("sizes", [[0, None], [2, ["tuple"]], [1, ["tuple", -1]], [1]])
def test_a_file_with_other_sizes_is_refused(sizes, tmp_path):
    untrained(claims().loss).save(path := tmp_path / "study.npz")
    header, arrays = contents(path)
    header["settings"]["loss"][0][4:] = sizes
    rewrite(path, header, arrays)
    with pytest.raises(ValueError, match="study.npz"):
        vn.load(path)


def test_it_gets_y_unscaled_beside_a_loss_that_gets_it_scaled():
    X, y = regression()
    mlps = vn.grid(hidden=(), loss=[vn.Loss(squares), "mse"], optimizer="sgd", lr=0.1, epochs=40)
    study = train(mlps, X, y)
    table = study.table()
    assert_close(table["val_loss"][0], table["val_rmse"][0] ** 2)
    assert study.scores().name == "val_rmse"
    assert_same_members(study[1:], train(mlps[1], X, y), 1e-5)
    each = study.predict(X)
    assert_close(each[0], outputs_by_hand(study[0], X)[:, 0])
    assert_close(study.ensemble().predict(X), each.mean(axis=0))
    low, high = study.ensemble().calibrate(*regression(seed=1)).predict_interval(X)
    assert_close(low / 2 + high / 2, each.mean(axis=0))


@pytest.mark.slow
def test_a_column_that_is_constant_is_not_taken_for_the_prediction():
    X, y = regression(targets=2)
    y[:, 1] = 3
    study = train(vn.MLP(hidden=(), loss=vn.Loss(squares), epochs=2), X, y)
    found, rows = outputs_by_hand(study[0], X), study.rows(0).validation
    assert_close(study[0].predict(X), found)
    assert_close(study.table()["val_rmse"][0], root_mean_squared_error(y[rows], found[rows]))
    other = regression(targets=2, seed=1)
    assert_close(study.train_more(other[0], 100 * other[1], epochs=1, lr=0)[0].predict(X), found)
    assert len(study.learner()) == 1


def test_a_row_that_lacks_a_target_is_left_out_whole():
    loss, X, y, losses, _ = claims()
    partly, wholly = y.copy(), y.copy()
    partly[::7, 0] = partly[1::7, 1] = wholly[::7] = wholly[1::7] = np.nan
    mlp = replace(TO_THE_OPTIMUM, loss=loss)
    with heard() as texts:
        one, other = (train(mlp, X, each, validation=None) for each in (partly, wholly))
    assert texts == ["172 missing targets are left out of the loss and the scores."] * 2
    assert_same_members(one, other)
    known = ~np.isnan(wholly[:, 0])
    expected = losses(outputs_by_hand(one[0], X[known]), y[known]).mean()
    assert_close(one.table()["train_loss"][0], expected)
    assert_close(one[0].evaluate(X, partly)["loss"], expected)
    assert_close(one.learner().step(X, partly)[0], expected)
    with pytest.raises(ValueError, match="Row 0 of y lacks some of its columns"):
        untrained([vn.Loss(squares), "mse"], partly)


@pytest.mark.slow
def test_keys_are_pooled_by_their_losses_and_unknown_keys_are_scored():
    loss, X, y, losses, _ = claims()
    key, mlps = np.arange(ROWS) % 3, vn.grid(hidden=(), loss=loss, lr=[0.001, 0.1], epochs=5)
    study = train(mlps, X[key < 2], y[key < 2], per=key[key < 2])
    assert_close(study.scores(), study.table().groupby("mlp")["val_loss"].mean())
    assert study.summary(pool=True)["lr"].tolist() == [0.1, 0.001]
    best, general = study.best(), train(mlps[1], X, y)[0]
    nets = [best[0].nets[0], best[1].nets[0], general]
    each = np.array([losses(outputs_by_hand(net, X), y) for net in nets])
    found = best.evaluate(X, y, per=key, unknown=general)
    assert_close(found["loss"], each[key, np.arange(ROWS)].mean())
    assert_close(best.evaluate(X, y, per=vn.ALL)["loss"], each[:2].mean())
    assert best.predict(X, per=vn.ALL).shape == (2, ROWS)
    tuned = train(replace(general.mlp, lr=0.0), X, y, init=general)[0]
    assert_close(flat(tuned), flat(general))


def weibull(outputs, y):
    (log_scale, log_shape), (time, event) = outputs, y
    z = jnp.exp(log_shape) * (jnp.log(time) - log_scale)
    return jnp.exp(z) - event * (log_shape + z - jnp.log(time))


def log_scale(outputs):
    return outputs[0]


@pytest.mark.slow
def test_several_likelihoods_are_ranked_by_their_values(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROWS, 2))
    times = np.exp(X[:, 0] / 2) * rng.weibull(3, ROWS)
    y = np.column_stack([np.minimum(times, 1.5), times <= 1.5])
    losses = [
        vn.Loss(censored_exponential, outputs=1, predict=lambda outputs: -outputs[0]),
        vn.Loss(weibull, predict=log_scale),
    ]
    study = train(vn.grid(hidden=(), loss=losses, lr=[0.03, 0.1], epochs=30), X, y, cv=2)
    summary, greedy = study.summary(), study.ensemble(greedy=True)
    assert summary["loss"].tolist() == ["weibull"] * 2 + ["censored_exponential"] * 2
    assert summary["test_loss"].is_monotonic_increasing
    assert {net.mlp.loss for net in greedy.nets} == {losses[1]}
    each, both = study.evaluate(X, y)["loss"], study.ensemble()
    assert_close(both.evaluate(X, y)["loss"], each.mean())
    assert_close(both.predict(X), study.predict(X).mean(axis=0))
    pd.testing.assert_frame_equal(vn.concat([study[:4], study[4:]]).summary(), summary)
    study.save(tmp_path / "study.npz")
    pd.testing.assert_frame_equal(vn.load(tmp_path / "study.npz").summary(), summary)


@pytest.mark.slow
@pytest.mark.parametrize("make", [claims, survival])
def test_a_network_that_diverged_has_no_loss(make):
    loss, X, y, *_ = make()
    with pytest.warns(UserWarning, match="diverged"):
        study = train(vn.MLP(hidden=(), loss=loss, optimizer="sgd", lr=1e6, epochs=3), X, y)
    assert np.isnan([study[0].evaluate(X, y)["loss"], study.evaluate(X, y)["loss"][0]]).all()


def test_a_fallback_that_lacks_its_function_gives_no_score(tmp_path):
    loss, X, y, *_ = survival()
    untrained(loss).best().save(tmp_path / "general.npz")
    keyed, general = (
        untrained(loss, per=np.arange(ROWS) % 2).best(),
        vn.load(tmp_path / "general.npz"),
    )
    with pytest.warns(UserWarning, match="The scores lack the loss"):
        assert keyed.evaluate(X, y, per=np.arange(ROWS) % 3, unknown=general) == {}


def test_a_row_on_which_the_loss_is_not_finite_is_named_unless_it_has_no_weight():
    _, X, y, *_ = survival()
    loss, y[:, 0] = vn.Loss(weibull), y[:, 0] / 10
    study, zero = untrained(loss, y), np.where(np.arange(ROWS)[:, None] == 17, 0, y)
    for name, use in [
        ("y", lambda: untrained(loss, zero)),
        ("y_val", lambda: untrained(loss, y, validation=(X, zero))),
        ("y", lambda: study.train_more(X, zero, epochs=1)),
        ("y", lambda: study.refit(X, zero)),
    ]:
        with pytest.raises(
            ValueError, match=rf"1 rows of {name}, such as row 17, which is \[0.0, 0"
        ):
            use()
    weighted = untrained(loss, zero, sample_weight=np.arange(ROWS) != 17)
    assert np.isfinite(weighted.evaluate(X, y)["loss"][0])


def test_a_loss_that_is_flat_or_very_steep_gets_a_warning():
    loss, _, y, *_ = claims()
    with pytest.warns(UserWarning, match="may never get to where y needs them"):
        untrained(loss, y * [1, 365])
    with pytest.warns(UserWarning, match="does not change with the outputs"):
        untrained(vn.Loss(soft_labels), np.linspace(0, 1, ROWS))


def test_onnx_takes_the_outputs_and_refuses_a_predict(tmp_path):
    loss, X, *_ = claims()
    with pytest.raises(ValueError, match=r"cannot export the predict of Loss\('poisson'\)"):
        untrained(loss)[0].to_onnx(tmp_path / "net.onnx")
    for outputs in (1, 2, 3):
        model = untrained(vn.Loss(poisson, outputs=outputs)).best()
        model.to_onnx(tmp_path / "net.onnx")
        (found,) = onnx_session(tmp_path / "net.onnx").run(None, {"X": X})
        assert_close(found, outputs_by_hand(model.nets[0], X))
