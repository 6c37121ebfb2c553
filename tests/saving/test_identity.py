"""A custom function is known by what it computes, wherever it reads its numbers from."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import vmapnets as vn
from tests.support import assert_same_members, regression, train

X, Y = regression(40)
SMALL = {"hidden": (), "epochs": 1, "batch_size": None}


def from_a_dict(level):
    settings = {"level": level}
    return {"loss": lambda outputs, y: ((settings["level"] - (y < outputs)) * (y - outputs)).sum()}


def inside_a_jit(level):
    levels = np.full(1, level)
    return {"loss": jax.jit(lambda outputs, y: (levels * (y - outputs) ** 2).sum())}


def in_the_gradient_alone(level):
    square = jax.custom_jvp(lambda error: error * error)
    square.defjvp(lambda errors, changes: (errors[0] ** 2, level * errors[0] * changes[0]))
    return {"loss": lambda outputs, y: square(outputs - y).sum()}


def in_an_optimizer(level):
    settings = [level]
    return {"optimizer": lambda rate: optax.sgd(rate, momentum=settings[0])}


def in_a_network(level):
    gains = np.full(1, level)
    apply = jax.jit(lambda W, x: x @ W * gains)
    init = lambda key, inputs, outputs: jnp.ones((inputs, outputs))  # noqa: E731
    return {"network": vn.Network(init, lambda W, x, key: apply(W, x))}


def mlp_of(fields):
    return vn.MLP(**SMALL | fields | ({"hidden": (64, 64)} if "network" in fields else {}))


FORMS = [from_a_dict, inside_a_jit, in_the_gradient_alone, in_an_optimizer, in_a_network]


@pytest.mark.parametrize("form", FORMS)
def test_a_checkpoint_is_for_functions_that_compute_the_same(form, tmp_path):
    def call(level):
        return train(mlp_of(form(level)), X, Y, checkpoint=tmp_path / "run.npz")

    assert_same_members(call(0.1), call(0.1))
    with pytest.raises(ValueError, match="not a checkpoint of this call"):
        call(0.9)


@pytest.mark.filterwarnings("ignore:.* repeat an MLP")
@pytest.mark.parametrize("form", [from_a_dict, in_an_optimizer])
def test_namesakes_are_told_apart_in_a_file_and_in_concat(form, tmp_path):
    low, high = form(0.1), form(0.9)
    ((field, _),), study = low.items(), train([mlp_of(low), mlp_of(high)], X, Y)
    study.save(path := tmp_path / "study.npz")
    again = [form(0.9)[field], form(0.1)[field]]
    assert [getattr(net.mlp, field) for net in vn.load(path, functions=again)] == again[::-1]
    with pytest.raises(ValueError, match="several functions called '<lambda>'"):
        vn.load(path, functions=[form(0.5)[field], *again[:1]])
    for other in (study, vn.load(path)):
        assert vn.concat([vn.load(path), other]).summary()["members"].tolist() == [2, 2]


def test_a_function_that_has_broken_since_training_does_not_stop_a_save(tmp_path):
    settings = {"power": 2}
    study = train(mlp_of({"loss": lambda o, y: ((o - y) ** settings["power"]).sum()}), X, Y)
    settings.clear()
    study.save(tmp_path / "study.npz")
    np.testing.assert_array_equal(vn.load(tmp_path / "study.npz").predict(X), study.predict(X))


def reloaded(study, folder, *functions):
    study.save(folder / "study.npz")
    return vn.load(folder / "study.npz", functions=functions)


def test_namesakes_that_ran_on_different_shapes_stay_apart(tmp_path):
    optimizers = [in_an_optimizer(level)["optimizer"] for level in (0.1, 0.9)]
    mlps = [mlp_of({"hidden": width, "optimizer": optimizers[width - 1]}) for width in (1, 2)]
    joined = vn.concat([reloaded(train(mlp, X, Y), tmp_path) for mlp in mlps])
    assert [net.mlp for net in reloaded(joined, tmp_path, *optimizers[::-1])] == mlps


def test_under_another_version_of_jax_namesakes_go_by_their_code(tmp_path, monkeypatch):
    losses = [from_a_dict(level)["loss"] for level in (0.1, 0.9)]
    train([mlp_of({"loss": loss}) for loss in losses], X, Y).save(tmp_path / "study.npz")
    monkeypatch.setattr(jax, "__version__", "99.0")
    study = vn.load(tmp_path / "study.npz", functions=losses[::-1])
    assert [net.mlp.loss for net in study] == losses
