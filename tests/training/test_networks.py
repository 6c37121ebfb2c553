"""A user's own Network, against a plain Optax loop and through all that a study does."""

import copy
import pickle
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import vmapnets as vn
from tests.networks import GRU, RESIDUAL, alone, gru, gru_init, residual, residual_init
from tests.support import (
    classification,
    contents,
    jax_programs,
    regression,
    rewrite,
    run_python,
    train,
)

X, Y = regression(90)
SETTINGS = {"epochs": 4, "batch_size": 32, "weight_decay": 0.3}
MLPS = vn.grid(network=RESIDUAL, lr=[0.003, 0.03], seed=range(2), **SETTINGS)


@pytest.fixture(scope="module")
def study():
    return train(MLPS, X, Y)


def assert_same_params(one, other, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance), one, other)


def saved(model, folder, *functions):
    model.save(folder / "saved.npz")
    return vn.load(folder / "saved.npz", functions=functions)


@pytest.mark.parametrize("network", [RESIDUAL, pytest.param(GRU, marks=pytest.mark.slow)], ids=repr)
def test_a_member_trains_as_a_plain_loop_does_whatever_its_neighbours(network):
    mlps = vn.grid(network=network, lr=[0.003, 0.03], seed=[1, 2**31 + 5], **SETTINGS)
    others = [replace(mlps[0], batch_size=7, epochs=2, clip_norm=0.1), vn.MLP(hidden=3, epochs=2)]
    crowd = train(mlps + others, X, Y, validation=None)
    assert crowd.table()["engine"].tolist() == ["stacked"] * 5 + ["fused"]
    for member in (0, 3):
        params, predicted = alone(mlps[member], X, Y)
        assert_same_params(crowd[member].params, params, 1e-4)
        np.testing.assert_allclose(crowd[member].predict(X), predicted, atol=1e-3)
        np.testing.assert_allclose(crowd[member](X), predicted, atol=1e-3)
        assert crowd[member](X[0]) == pytest.approx(predicted[0], abs=1e-3)
        rmse = np.sqrt(np.mean((predicted - Y) ** 2))
        assert crowd.table()["train_rmse"][member] == pytest.approx(rmse, rel=1e-4)


def test_other_rates_and_seeds_need_no_compile(study):
    with jax_programs() as programs:
        other = train(vn.grid(network=RESIDUAL, lr=[0.1, 0.2], seed=[7, 8], **SETTINGS), X, Y)
    assert not programs and other.table()["val_rmse"].is_unique


def test_training_on_and_a_checkpoint_equal_one_call(study, tmp_path):
    half = train([replace(mlp, epochs=2) for mlp in MLPS], X, Y)
    more = saved(half, tmp_path, RESIDUAL).train_more(X, Y, epochs=2, progress=False)

    def stop(study):
        raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="Interrupted"):
        train(MLPS, X, Y, checkpoint=tmp_path / "run", callback=stop, every=2)
    resumed = train(MLPS, X, Y, checkpoint=tmp_path / "run")
    for found in (more, resumed):
        assert_same_params([net.params for net in found], [net.params for net in study])
    changed = vn.Network(residual_init, lambda p, x, key: -residual(p, x, key), "residual")
    with pytest.raises(ValueError, match="not a checkpoint of this call"):
        train([replace(m, network=changed) for m in MLPS], X, Y, checkpoint=tmp_path / "run")


@pytest.mark.slow
def test_folds_keys_pruning_and_ensembles():
    (x, labels), per = classification(200), np.arange(200) % 2
    mlps = vn.grid(network=GRU, lr=[1e-4, 0.03, 0.05], epochs=12, patience=2, numbers="robust")
    mixed = [*mlps, vn.MLP(hidden=3, epochs=12)]
    study = train(mixed, x, labels, cv=2, per=per, prune=vn.Halving(2, 2))
    table = study.table()
    assert set(table["status"][table["lr"] == 1e-4]) == {"pruned"}
    member = table[table["key"] == 1].query("mlp == 1").index[0]
    ended = replace(mlps[1], epochs=table["epochs_run"][member])
    by_itself = train(ended, x[per == 1], labels[per == 1], cv=2)
    assert_same_params(study[member].params, by_itself[0].params, 1e-4)
    greedy = study.ensemble(greedy=True)[1]
    each = [net.predict_proba(x) for net in greedy.nets]
    np.testing.assert_allclose(
        greedy.predict_proba(x), np.tensordot(greedy.weights, each, 1), atol=1e-6
    )
    assert np.isfinite(study.predict_held_out(x)).all()


def test_tables_and_plots_name_the_network_and_no_layers(study):
    both = vn.concat([study, train(vn.grid(hidden=[(2,), (3,)], epochs=2), X, Y)])
    table = both.table()
    assert table["network"].dropna().tolist() == ["residual"] * 4
    assert table[["hidden", "activation", "dropout"]].isna().sum().tolist() == [4, 4, 4]
    assert "hidden" not in repr(study) + repr(study.best()) and "4-residual-1" in repr(study[0])
    assert {"network", "hidden"} <= set(both.importance().index)
    assert vn.plan(MLPS, X, Y).table()["shape"][0] == "4-residual-1"
    axes = [*both.plot.slices(), both.plot.heatmap("network", "hidden"), study[:1].plot.curves()]
    for ax in axes:
        ax.figure.canvas.draw()
    pytest.importorskip("matplotlib.pyplot").close("all")


def test_fine_tuning_and_given_params(study, tmp_path):
    net = study[3]
    start = train(replace(net.mlp, epochs=0, seed=9), X + 1, Y, init=saved(net, tmp_path))
    np.testing.assert_allclose(saved(start, tmp_path, RESIDUAL)[0].predict(X), net.predict(X), 1e-5)
    shifted = net.with_params(net.params | {"bias": net.params["bias"] + 1})
    np.testing.assert_allclose(shifted.predict(X) - net.predict(X), net.scaling.y_scale[0], 1e-4)
    with pytest.raises(ValueError, match="pytree like net.params"):
        net.with_params({"bias": np.zeros(1)})
    for other in (vn.MLP(network=GRU), vn.MLP()):
        with pytest.raises(ValueError, match="shape of init, which is Network.'residual'"):
            train(other, X, Y, init=net)


@pytest.mark.slow
def test_keyed_ensembles_join_if_their_inputs_are_the_same():
    gappy, per = X.copy(), np.zeros(90)
    gappy[0, 0] = np.nan
    a, b, c = (train(MLPS, x, Y, per=per + key).best() for key, x in enumerate([X, X, gappy]))
    np.testing.assert_array_equal(vn.concat([a, b]).predict(X, per + 1), b.predict(X, per + 1))
    with pytest.raises(ValueError, match="'residual' would need other inputs"):
        vn.concat([a, c])


def test_without_its_functions_a_file_shows_its_tables_with_no_jax_and_saves_again(study, tmp_path):
    bare = saved(study, tmp_path)
    pd.testing.assert_frame_equal(bare.summary(), study.summary())
    uses = [lambda: bare.best().predict(X), lambda: bare[0].params, lambda: bare[0](X)]
    uses += [bare[0].to_jax, lambda: bare.train_more(X, Y, epochs=1), lambda: bare.refit(X, Y)]
    for use in [*uses, lambda: train(bare.top(1), X, Y)]:
        with pytest.raises(ValueError, match=r"'residual' was saved by name only.*functions="):
            use()
    code = """
import sys, vmapnets as vn
study = vn.load(sys.argv[1])
print(study), study.summary(), study.ensemble(greedy=True), study.best().save(sys.argv[1])
assert "jax" not in sys.modules
"""
    assert "residual" in run_python(code, tmp_path / "saved.npz").stdout
    best = vn.load(tmp_path / "saved.npz", functions=[GRU, RESIDUAL, abs])
    np.testing.assert_array_equal(best.predict(X), study.best().predict(X))
    for other in (study, bare):
        with pytest.warns(UserWarning, match=r"\(4\) repeat an MLP"):
            assert vn.concat([bare, other]).summary()["members"].tolist() == [4, 4]
    assert repr(bare[:0]) == "Study of no members"


def test_another_network_of_the_saved_name_is_refused(study, tmp_path):
    flipped = vn.Network(residual_init, lambda p, x, key: residual(p, x[::-1], key), "residual")
    with pytest.raises(ValueError, match="other outputs from the same weights"):
        saved(study, tmp_path, flipped)
    with pytest.raises(ValueError, match="its arrays have the shapes"):
        saved(study, tmp_path, vn.Network(gru_init, gru, "residual"))
    rewritten = vn.Network(residual_init, lambda p, x, key: residual(p, x, key), "residual")
    assert saved(study, tmp_path, rewritten)[0].mlp.network is rewritten
    with pytest.raises(TypeError, match="'residual' was a Network"):
        saved(study, tmp_path, residual_init, residual)
    with pytest.raises(TypeError, match="functions must be a list"):
        vn.load(tmp_path / "saved.npz", functions={"residual": RESIDUAL})
    header, arrays = contents(tmp_path / "saved.npz")
    header["settings"]["network"][0][3][0][3][0] = [2]
    rewrite(tmp_path / "saved.npz", header, arrays)
    with pytest.raises(ValueError, match="length of weights"):
        vn.load(tmp_path / "saved.npz")


def linear(scale):
    return vn.Network(
        lambda key, inputs, outputs: {"W": jnp.zeros((inputs, outputs)), "b": 0.0, "kind": "plain"},
        lambda params, x, key: x @ params["W"] + scale * params["b"],
    )


@pytest.mark.slow
def test_namesakes_keep_apart_in_tables_and_files(tmp_path):
    networks = [linear(1), linear(-3)]
    study = train(vn.grid(network=networks, epochs=2, batch_size=16), X, Y)
    assert study.table()["network"].tolist() == ["<lambda>", "<lambda> (2)"]
    assert study[0].params["b"] != 0 and study[0].params["kind"] == "plain"
    loaded = saved(study, tmp_path, linear(-3), linear(1))
    np.testing.assert_array_equal(loaded.predict(X), study.predict(X))


@pytest.mark.slow
def test_own_losses_optimizers_and_a_scorer_come_back_by_name_or_by_code(tmp_path):
    from sklearn.metrics import make_scorer, max_error

    def power(exponent):
        return lambda out, y: jnp.sum(jnp.abs(out - y) ** exponent)

    def only_the_head(rate):  # which goes by the user's own tree
        labels = dict.fromkeys(["in", "block", "gain"], "fixed") | {"out": "free", "bias": "free"}
        return optax.partition({"fixed": optax.set_to_zero(), "free": optax.lion(rate)}, labels)

    mlps = [replace(MLPS[0], loss=power(1.5), optimizer=only_the_head)]
    mlps += [vn.MLP(hidden=(), loss=power(3), epochs=2)]
    functions = [power(3), only_the_head, RESIDUAL, power(1.5), make_scorer(max_error)]
    study = train(mlps, X, Y, metric=functions[-1])
    first = residual_init(jax.random.key(0), 4, 1)
    assert [np.allclose(study[0].params[n], first[n]) for n in ("in", "out")] == [True, False]
    loaded = saved(study, tmp_path, *functions)
    assert [net.mlp.loss for net in loaded] == [functions[3], functions[0]]
    more = (each.train_more(X, Y, epochs=1, progress=False).table() for each in (loaded, study))
    pd.testing.assert_frame_equal(*more)
    with pytest.raises(ValueError, match="several functions called '<lambda>'"):
        saved(study, tmp_path, power(2))


def test_pickles_and_copies_hold_the_network(study):
    for model in (study, study.best(), study[0]):
        for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
            np.testing.assert_array_equal(twin.predict(X), model.predict(X))


def configured(**settings):
    config = SimpleNamespace(**settings)

    def init(key, inputs, outputs):
        return {"W": jax.random.normal(key, (inputs, outputs)), "on": np.ones(inputs, bool)}

    def apply(params, x, key):
        x = x if key is None else x * jax.random.bernoulli(key, config.kept, x.shape)
        return config.activation((x * params["on"]) @ params["W"])

    return config, partial(vn.Network, init, apply)


def test_a_change_to_what_the_functions_read_reaches_only_a_new_network():
    config, make = configured(kept=1.0, activation=jnp.tanh)
    old = train(vn.MLP(network=make(), epochs=1), X, Y, validation=None)
    net, expected = old[0], old[0].predict(X[:5])
    assert make() == net.mlp.network
    config.activation = jax.nn.relu
    np.testing.assert_allclose(net.predict(X)[:5], expected, rtol=1e-5)
    with pytest.raises(ValueError, match="has changed since it was first used"):
        train(net.mlp, X, Y)
    with pytest.raises(ValueError, match="other outputs and arrays"):
        train(replace(net.mlp, network=make()), X, Y, init=net)
    new = train(replace(net.mlp, network=make()), X, Y, validation=None)
    assert new[0].predict(X).min() == pytest.approx(Y.mean())
    for study in (old, new):
        assert study.table()["train_rmse"][0] == pytest.approx(study[0].evaluate(X, Y)["rmse"])
    with pytest.raises(ValueError, match="read-only"):
        net.params["on"][0] = False
    with pytest.raises(ValueError, match="is a constant of the Network"):
        net.with_params(net.params | {"on": np.zeros(4, bool)})


def test_a_change_to_what_a_loss_or_an_optimizer_reads_is_compiled_anew():
    config = SimpleNamespace(loss=1.0, rate=1.0)
    mlp = vn.MLP(
        hidden=(),
        loss=lambda out, y: config.loss * jnp.sum((out - y) ** 2),
        optimizer=lambda rate: optax.sgd(config.rate * rate),
        epochs=1,
    )
    before = train(mlp, X, Y).table()["val_loss"][0]
    config.loss, config.rate = 4.0, 0.25  # the same steps
    assert train(mlp, X, Y).table()["val_loss"][0] == pytest.approx(4 * before, rel=1e-5)


@pytest.mark.slow
def test_namesakes_that_differ_only_in_training_keep_apart(tmp_path):
    networks = [configured(kept=kept, activation=jnp.tanh)[1]() for kept in (0.9, 0.5)]
    mlps = vn.grid(network=networks, epochs=1)
    one, other = train(mlps[0], X, Y, checkpoint=tmp_path / "run"), train(mlps[1], X, Y)
    with pytest.raises(ValueError, match="not a checkpoint of this call"):
        train(mlps[1], X, Y, checkpoint=tmp_path / "run")
    for second in (other, saved(other, tmp_path)):
        assert len(vn.concat([saved(one, tmp_path), second]).summary()) == 2
    both = vn.concat([one, other])
    assert [net.mlp for net in saved(both, tmp_path, *networks[::-1])] == mlps
    assert saved(both, tmp_path, networks[1])[1].mlp == mlps[1]
    assert saved(both[1:], tmp_path, networks[1])[0].mlp == mlps[1]


def test_layer_fields_beside_a_network_are_refused():
    for make in (vn.MLP, vn.grid, lambda **fields: vn.sample(1, **fields)):
        with pytest.raises(ValueError, match="hidden and dropout cannot be set beside network"):
            make(network=GRU, hidden=8, dropout=0.1)
    with pytest.raises(TypeError, match=r"vn.Network\(init, apply\).*got a function"):
        vn.MLP(network=gru)
    with pytest.raises(TypeError, match="init must be a function"):
        vn.Network({}, gru)
    with pytest.raises(ValueError, match="cannot run the network 'gru'"):
        train(vn.MLP(network=GRU), X, Y, engine="fused")
    assert repr(vn.MLP(network=GRU, lr=0.1)) == "MLP(network=Network('gru'), lr=0.1)"


REMEMBERED = {}


def remembers(params, x, key):
    if key is not None:
        REMEMBERED["mean"] = x.mean()
    return residual(params, x - REMEMBERED["mean"], key)


def averages(params, x, key):
    if key is not None:
        x -= REMEMBERED.get("last", 0)
        REMEMBERED["last"] = x
    return residual(params, x, key)


def counts(params, x, key):
    params["bias"] += 1
    return residual(params, x, key)


def until_small(params, x, key):
    return jax.lax.while_loop(lambda h: h[0] > 1, lambda h: h / 2, residual(params, x, key))


@pytest.mark.parametrize(
    ("init", "apply", "message"),
    [
        (residual_init, lambda p, x, k: residual(p, x, k)[0], r"\(1,\) for this y.*shape \(\)"),
        (residual_init, lambda p, x, k: x, r"got float32 of shape \(4,\)"),
        (residual_init, lambda p, x, k: None, "got NoneType"),
        (residual_init, lambda p, x, k: (residual(p, x, k), p), "keeps state: it returns a pair"),
        (residual_init, counts, "keeps state: it changes its params"),
        (residual_init, lambda p, x, k: p["bias"] * np.random.rand(1), "differs from call to call"),
        (residual_init, averages, "keeps state: it reads a value that an earlier call stored"),
        (residual_init, remembers, "keeps state: it reads a value that an earlier call stored"),
        (residual_init, lambda p, x, k: jax.random.normal(k, (1,)), "where key is None"),
        (residual_init, lambda p, x, k: np.tanh(x), "on a row of 4 inputs in training"),
        (residual_init, until_small, "under jax.vmap and jax.grad"),
        (lambda key: 0, residual, "while it was made for 4 inputs and 1 outputs"),
        (lambda key, i, o: {}, residual, "has no weights"),
        (lambda key, i, o: {"steps": jnp.arange(3)}, residual, r"\['steps'\] of the type int32"),
    ],
)
def test_an_unfit_network_is_refused_before_training(init, apply, message):
    with pytest.raises(TypeError, match=f"(?s)The network 'mine'.*{message}"):
        vn.plan(vn.MLP(network=vn.Network(init, apply, "mine")), X, Y)


def test_a_network_too_large_is_refused_before_it_is_made():
    huge = vn.Network(lambda k, i, o: jnp.zeros((10**6, 10**6)), lambda p, x, k: p[0, :1] * x[0])
    with pytest.raises(MemoryError):
        train(vn.MLP(network=huge), X, Y)
