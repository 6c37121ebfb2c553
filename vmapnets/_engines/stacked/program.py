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
from vmapnets._engines.stacked.optimizers import (
    flatten,
    initial_moments,
    unflatten,
    unflatten_moments,
)
from vmapnets._engines.stacked.rows import DeviceData
from vmapnets._members.recipes import RECIPE
from vmapnets._members.state import PROGRESS

PLACED_RECIPE: Any = np.dtype([*RECIPE.descr, ("train_start", "u4"), ("val_start", "u4")])
MOST_EPOCHS = 256  # in one call


class Stack(NamedTuple):
    """What training changes. It is a few flat arrays, because each transfer has its price."""

    weights: Any
    best: Any  # None unless the form is patient
    moments: Any
    progress: Any  # the words of PROGRESS


class Constants(NamedTuple):
    recipe: Any  # the words of PLACED_RECIPE, then the member's own widths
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
    form: Form,
    reading: one.Reading,
    lengths: Lengths,
    stack: Stack,
    fixed: Constants,
    data: DeviceData,
) -> tuple[Stack, Array]:
    """Returns the stack and (epochs, 2, members), the training and validation loss by epoch."""
    recipe, count = _recipe(fixed), len(stack.weights)
    axis = -1 if form.lanewise else 0  # of members, inside the loops
    mapped: Any = (lambda function: function) if form.lanewise else jax.vmap
    inner_recipe = jax.tree.map(lambda a: jnp.moveaxis(a, 0, axis), recipe)
    as_params = jax.vmap(partial(unflatten, form.architecture), out_axes=axis)
    members = one.Member(
        as_params(stack.weights),
        as_params(stack.best) if form.patient else None,
        jax.vmap(partial(unflatten_moments, form.architecture), out_axes=axis)(stack.moments),
        _fields(stack.progress, PROGRESS),
    )
    slots_of = partial(jax.vmap(partial(one.batch_slots, form)), recipe)
    rows_of = partial(jax.vmap(partial(one.training_rows, form, data)), recipe)
    scale = partial(jax.vmap(partial(one.scaled, reading), out_axes=axis), recipe)
    step = partial(mapped(partial(one.step, form)), recipe=inner_recipe)
    zero = jnp.zeros(count, jnp.uint32)
    only_batch = None if form.shuffled else scale(rows_of(zero, slots_of(zero, None)))

    def take_steps(members: one.Member) -> one.Member:
        if only_batch is not None:
            return step(members, batch=only_batch)
        keys = jax.vmap(one.shuffle_keys)(recipe, members.progress)
        start = members.progress["batch"]

        # Shuffling runs two batches ahead and fetching one. Done in the same turn, XLA fuses them
        # with the scaling into a loop that works on one value at a time.
        def turn(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            members, stored, slots = carry
            number = start + index.astype(jnp.uint32)
            return (
                step(members, batch=scale(stored)),
                rows_of(number + 1, slots),
                slots_of(number + 2, keys),
            )

        ahead = rows_of(start, slots_of(start, keys)), slots_of(start + 1, keys)
        return jax.lax.fori_loop(0, lengths.steps, turn, (members, *ahead))[0]

    def validate(params: Any, recipe: one.Fields) -> Array:
        def add(chunk: Array, sums: Array) -> Array:
            places = (chunk * val_chunk(form) + jnp.arange(val_chunk(form))).astype(jnp.uint32)
            outputs, batch = one.judged_outputs(form, reading, data, params, recipe, places)
            return sums + jnp.stack(loss_sums(form, outputs, batch.y, batch.weight))

        total, weight = jax.lax.fori_loop(0, lengths.val_chunks, add, jnp.zeros(2))
        return total / weight

    def epoch(index: Array, carry: tuple[one.Member, Array]) -> tuple[one.Member, Array]:
        members, val_loss, allowed = take_steps(carry[0]), jnp.full(count, jnp.nan), True
        if form.validates:
            val_loss = jax.vmap(validate, (axis, 0))(members.params, recipe)
            allowed = lengths.val_chunks > 0
        close = partial(one.close_epoch, form, allowed=jnp.asarray(allowed))
        members, losses = mapped(close)(members, inner_recipe, val_loss)
        return members, carry[1].at[index].set(jnp.stack(losses))

    room = lengths.epochs if isinstance(lengths.epochs, int) else MOST_EPOCHS
    members, history = jax.lax.fori_loop(
        0, lengths.epochs, epoch, (members, jnp.zeros((room, 2, count)))
    )
    flat = jax.vmap(flatten, axis)
    progress = jnp.stack(
        [members.progress[n].view(jnp.uint32) for n in PROGRESS.names or ()], axis=1
    )
    best = flat(members.best) if form.patient else None
    return Stack(flat(members.params), best, flat(members.moments), progress), history


def predict(
    form: Form,
    reading: one.Reading,
    rows: int,
    stack: Stack,
    fixed: Constants,
    data: DeviceData,
    first: Array,
) -> Array:
    """(members, outputs, rows) at the kept weights, from place `first` of the validation rows."""

    def outputs(weights: Array, recipe: one.Fields) -> Array:
        params = unflatten(form.architecture, weights)
        places = first + jnp.arange(rows, dtype=jnp.uint32)
        return one.judged_outputs(form, reading, data, params, recipe, places)[0].T

    has_best = jnp.isfinite(_fields(stack.progress, PROGRESS)["best_loss"])[:, None]
    kept = jnp.where(has_best, stack.best, stack.weights) if form.patient else stack.weights
    return jax.vmap(outputs)(kept, _recipe(fixed))


def _first_weights(form: Form, recipe: one.Fields) -> Array:
    """One member's initial weights, zero in the padding."""
    padded, parts = form.architecture.widths, []
    own = [recipe["widths"][i] for i in range(len(padded))]
    for layer, (shape, (inputs, outputs)) in enumerate(
        zip(pairwise(padded), pairwise(own), strict=True)
    ):
        row, column = jnp.indices(shape, jnp.uint32)
        unit = _hashing.initial_weight(recipe["key"], layer, row * outputs + column)
        W = unit * jnp.sqrt(6 / (inputs + outputs).astype(jnp.float32))
        parts += [jnp.where((row < inputs) & (column < outputs), W, 0), jnp.zeros(shape[1])]
    return flatten(parts)


def first_moments(form: Form, weights: Array, fixed: Constants) -> Array:
    def moments(weights: Array, rate: Array) -> Array:
        return flatten(initial_moments(form.architecture, weights, rate))

    return jax.vmap(moments)(weights, _recipe(fixed)["lr"])


def first_stack(form: Form, progress: Array, fixed: Constants) -> Stack:
    """An untrained stack, made on the device to save a GPU the transfer."""
    weights = jax.vmap(partial(_first_weights, form))(_recipe(fixed))
    best = jnp.zeros_like(weights) if form.patient else None
    return Stack(weights, best, first_moments(form, weights, fixed), progress)


def _fields(words: Array, dtype: Any) -> one.Fields:
    return {name: words[:, i].view(dtype[name]) for i, name in enumerate(dtype.names)}


def _recipe(fixed: Constants) -> one.Fields:
    widths = fixed.recipe[:, PLACED_RECIPE.itemsize // 4 :]
    readers = {"x_reader": fixed.x_reader, "y_reader": fixed.y_reader}
    return _fields(fixed.recipe, PLACED_RECIPE) | readers | {"widths": widths}
