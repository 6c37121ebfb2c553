"""Mistakes in a custom function that JAX would let pass are refused, or get a warning."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.ndimage import map_coordinates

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
        (lambda o, t: jax.checkpoint(lambda a: 0.5 * a[4])(o - t), 4),
        (lambda o, t: jax.lax.cond(t[0] > 0, lambda a: a[1], lambda a: a[0], o - t), 1),
        (lambda o, t: jnp.where(t[0] > 0, o[1], o[0]), 1),
    ],
)
def test_a_loss_that_reads_past_its_outputs_or_targets_is_refused(loss, index):
    with pytest.raises(ValueError, match=f"reads the index {index} .* one for each column of y"):
        train(vn.MLP(hidden=2, loss=loss), X, Y)


def test_a_loss_that_an_empty_slice_makes_constant_is_refused():
    with pytest.raises(ValueError, match="an empty slice"):
        plan(lambda o, t: ((o[:1] - t) ** 2 * jnp.exp(-o[1:]) + o[1:]).sum())


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, label: o[label] + jnp.where(label < 2, o[label + 1], 0),
        lambda o, label: o[label] + o[label + 1] * (label < 2),
        lambda o, label: o[label] + o[label + 1] * (label != 2),
        lambda o, label: o[label] * jnp.array([1.0, 2.0])[label.astype(bool).astype(int)],
        lambda o, label: map_coordinates(o, [jnp.arange(3) + 1], 0)[label],
    ],
)
def test_a_read_past_the_end_that_is_masked_is_no_mistake(loss):
    assert len(plan(loss, classification(40, 3)[1], task="classification").table())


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
        lambda o, t: ((o - t) ** 2).sum() + (o[1:] - o[:-1]).sum(),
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
