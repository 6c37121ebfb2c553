"""The compiled programs: `member`'s functions mapped over a stack and looped over steps.

Every argument has the member axis first. Numbers are data, so one program serves any rates and
seeds.
"""

from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vmapnets import _hashing
from vmapnets._engines.stacked import member as one
from vmapnets._engines.stacked.form import Form
from vmapnets._engines.stacked.network import loss_sums
from vmapnets._engines.stacked.optimizers import flatten, initial_moments, unflatten, unflatten_moments
from vmapnets._engines.stacked.rows import DeviceData
from vmapnets._members.recipes import RECIPE
from vmapnets._members.state import PROGRESS

PLACED_RECIPE = np.dtype([*RECIPE.descr, ("train_start", "u4"), ("val_start", "u4")])
MOST_EPOCHS = 256  # in one call


class Stack(NamedTuple):
    """What training changes. It is a few flat arrays, because each transfer has its price."""

    weights: Any
    best: Any  # None unless the form is patient
    moments: Any
    progress: Any  # the words of PROGRESS


class Constants(NamedTuple):
    recipe: Any  # the words of PLACED_RECIPE, then the true width of each hidden layer
    x_reader: Any
    y_reader: Any


class Lengths(NamedTuple):
    """The loops of one call. As Python integers they are compiled in, which a GPU needs: a loop
    whose bound is data waits for the host at every turn."""

    epochs: Any
    steps: Any
    val_chunks: Any  # 0 where members validate but this call does not reach the epoch's end


def val_chunk(form: Form) -> int:
    return max(form.batch, 32)


def train(
    form: Form, reading: one.Reading, lengths: Lengths, stack: Stack, fixed: Constants, data: DeviceData
) -> tuple[Stack, Array]:
    """Returns the stack and (epochs, members, 2), the training and validation loss by epoch."""
    recipe, count = _recipe(fixed), len(stack.weights)
    as_params = jax.vmap(partial(unflatten, form.architecture))
    members = one.Member(
        as_params(stack.weights),
        as_params(stack.best) if form.patient else None,
        jax.vmap(partial(unflatten_moments, form.architecture))(stack.moments),
        _fields(stack.progress, PROGRESS),
    )

    def batches(number: Array, keys: Any) -> one.Batch:
        slots = jax.vmap(partial(one.batch_slots, form))(recipe, number, keys)
        slots = jax.lax.optimization_barrier(slots)  # or XLA shuffles again for every column
        return jax.vmap(partial(one.training_batch, form, reading, data))(recipe, number, slots)

    only_batch = None if form.shuffled else batches(jnp.zeros(count, jnp.uint32), None)

    def validate(params: Any, recipe: one.Fields) -> Array:
        def add(chunk: Array, sums: Array) -> Array:
            places = (chunk * val_chunk(form) + jnp.arange(val_chunk(form))).astype(jnp.uint32)
            outputs, batch = one.judged_outputs(form, reading, data, params, recipe, places)
            return sums + jnp.stack(loss_sums(form, outputs, batch.y, batch.weight))

        total, weight = jax.lax.fori_loop(0, lengths.val_chunks, add, jnp.zeros(2))
        return total / weight

    def epoch(index: Array, carry: tuple[one.Member, Array]) -> tuple[one.Member, Array]:
        members, history = carry
        keys = jax.vmap(one.shuffle_keys)(recipe, members.progress)

        def step(_: Any, members: one.Member) -> one.Member:
            batch = only_batch or batches(members.progress["batch"], keys)
            return jax.vmap(partial(one.step, form))(members, recipe, batch)

        members = jax.lax.fori_loop(0, lengths.steps, step, members) if form.shuffled else step(0, members)
        val_loss, allowed = jnp.full(count, jnp.nan), True
        if form.validates:
            val_loss, allowed = jax.vmap(validate)(members.params, recipe), lengths.val_chunks > 0
        close = partial(one.close_epoch, form, allowed=jnp.asarray(allowed))
        members, losses = jax.vmap(close)(members, recipe, val_loss)
        return members, history.at[index].set(losses)

    room = lengths.epochs if isinstance(lengths.epochs, int) else MOST_EPOCHS
    members, history = jax.lax.fori_loop(0, lengths.epochs, epoch, (members, jnp.zeros((room, count, 2))))
    flat = jax.vmap(flatten)
    progress = jnp.stack([members.progress[n].view(jnp.uint32) for n in PROGRESS.names or ()], axis=1)
    best = flat(members.best) if form.patient else None
    return Stack(flat(members.params), best, flat(members.moments), progress), history


def predict(
    form: Form, reading: one.Reading, rows: int, weights: Array, fixed: Constants, data: DeviceData, first: Array
) -> Array:
    """(members, outputs, rows), from place `first` of the rows that the recipe validates on."""

    def outputs(weights: Array, recipe: one.Fields) -> Array:
        params, places = unflatten(form.architecture, weights), first + jnp.arange(rows, dtype=jnp.uint32)
        return one.judged_outputs(form, reading, data, params, recipe, places)[0].T

    return jax.vmap(outputs)(weights, _recipe(fixed))


def first_weights(form: Form, fixed: Constants) -> Array:
    """The initial weights of an unpadded stack, made where they are needed."""
    parts, keys = [], _recipe(fixed)["key"][:, None]
    for layer, (inputs, outputs) in enumerate(pairwise(form.architecture.widths)):
        unit = _hashing.initial_weight(keys, layer, jnp.arange(inputs * outputs, dtype=jnp.uint32))
        parts += [unit * np.float32(np.sqrt(6 / (inputs + outputs))), jnp.zeros((len(keys), outputs))]
    return jnp.concatenate(parts, axis=1)


def first_moments(form: Form, weights: Array, fixed: Constants) -> Array:
    def moments(weights: Array, rate: Array) -> Array:
        return flatten(initial_moments(form.architecture, weights, rate))

    return jax.vmap(moments)(weights, _recipe(fixed)["lr"])


def first_stack(form: Form, progress: Array, fixed: Constants) -> Stack:
    weights = first_weights(form, fixed)
    best = jnp.zeros_like(weights) if form.patient else None
    return Stack(weights, best, first_moments(form, weights, fixed), progress)


def _fields(words: Array, dtype: Any) -> one.Fields:
    return {name: words[:, i].view(dtype[name]) for i, name in enumerate(dtype.names)}


def _recipe(fixed: Constants) -> one.Fields:
    hidden = fixed.recipe[:, PLACED_RECIPE.itemsize // 4 :]
    readers = {"x_reader": fixed.x_reader, "y_reader": fixed.y_reader}
    return _fields(fixed.recipe, PLACED_RECIPE) | readers | {"hidden": hidden}
