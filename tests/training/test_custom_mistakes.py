"""Mistakes in a custom function that JAX would let pass are refused, or get a warning."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vmapnets as vn
from tests.support import classification, regression, train

X, Y = regression(40, 3)


def plan(loss, y=Y, **arguments):
    return vn.plan(vn.MLP(hidden=2, loss=loss), X, y, device="cpu", **arguments)


@pytest.mark.parametrize(
    ("loss", "index"),
    [
        (lambda o, t: (o[0] - t[0]) ** 2 * jnp.exp(-o[1]), 1),
        (lambda o, t: (o[0] - t[2]) ** 2, 2),
        (lambda o, t: (o[-2] - t[0]) ** 2, -2),
        (lambda o, t: (o[jnp.array([0, 1])] - t).sum(), 1),
        (lambda o, t: jax.jit(lambda a: a[None][0, 3])(o - t), 3),
    ],
)
def test_a_loss_that_reads_past_its_outputs_or_targets_is_refused(loss, index):
    with pytest.raises(ValueError, match=f"reads the index {index} .* one for each column of y"):
        train(vn.MLP(hidden=2, loss=loss), X, Y)


def test_a_table_that_is_too_short_for_the_classes_is_refused():
    def weighted(weights):
        return lambda logits, label: -jnp.array(weights)[label] * jax.nn.log_softmax(logits)[label]

    labels = classification(40, 3)[1]
    assert len(plan(weighted([1.0, 2.0, 3.0]), labels, task="classification").table())
    with pytest.raises(ValueError, match=r"the index 2 of an array of the shape \(2,\)"):
        plan(weighted([1.0, 2.0]), labels, task="classification")


def test_a_network_that_reads_past_its_inputs_is_refused():
    def network(column):
        return vn.Network(lambda key, i, o: jnp.ones(o), lambda params, x, key: params * x[column])

    assert len(vn.plan(vn.MLP(network=network(2)), X, Y, device="cpu").table())
    with pytest.raises(ValueError, match="reads the index 3 .* a row of 3 inputs"):
        train(vn.MLP(network=network(3)), X, Y)


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, t: (o[-1] - t[0]) ** 2,
        lambda o, t: (o - t).at[jnp.arange(3)].get(mode="fill", fill_value=0).sum() ** 2,
        lambda o, t: jnp.take(o - t, 5, mode="clip") ** 2,
        lambda o, t: jnp.interp(o - t, jnp.arange(3.0), jnp.arange(3.0) ** 2).sum(),
        lambda o, t: jnp.median(jnp.abs(o - t)),
    ],
)
def test_a_sound_loss_passes_in_silence(loss):
    assert len(plan(loss).table())


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, t: jnp.abs(o / t - 1).mean(),
        lambda o, t: ((jnp.log1p(o) - jnp.log1p(t)) ** 2).sum(),
        lambda o, t: (jnp.exp(o) - o * t).sum(),
    ],
    ids=["relative", "logarithmic", "Poisson"],
)
def test_a_loss_that_depends_on_the_level_of_y_is_told_that_y_is_scaled(loss):
    with pytest.warns(UserWarning, match="given scaled targets.*standardize=False"):
        plan(loss)
    assert len(plan(loss, np.abs(Y), standardize=False).table())
