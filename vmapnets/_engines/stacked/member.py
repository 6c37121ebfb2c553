"""Defines one member's training: its batches, its step with Optax, and the end of its epoch.

`program.py` maps these over a stack. A row's *position* is its turn in the epoch, and its *slot* is
its index in the member's list of rows.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from vmapnets._data.read.inputs import MEAN
from vmapnets._engines.kinds import ADAM_EPSILON
from vmapnets._engines.stacked.network import Fields, Params, forward, loss_sums, numbered, total
from vmapnets._engines.stacked.rows import DeviceData, bounded, read, with_means
from vmapnets._engines.stacked.stacks import ProgramSpec
from vmapnets._model.architecture import Architecture
from vmapnets._rules import hashing, stopping
from vmapnets._rules.schedules import SCHEDULES, stage
from vmapnets._rules.stopping import DIVERGED
from vmapnets._util.arrays import Pytree


class Member(NamedTuple):
    params: Params
    best: Params | None
    moments: Pytree
    progress: Fields  # the fields of PROGRESS


class Batch(NamedTuple):
    x: Array  # (rows, inputs)
    y: Array  # (rows, targets), NaN where missing
    weight: Array  # (rows,), zero for padding
    inner_folds: Array | None = None  # (rows,), until the target means are looked up


def is_active(progress: Fields, recipe: Fields) -> Array:
    return stopping.is_active(progress["status"], progress["epoch"], recipe["pause_epoch"])


def fetch(data: DeviceData, indices: Array, real: Array, spare: Array) -> Batch:
    """Gather the unscaled rows at these indices of the row lists. Padding reads index `spare`."""

    def take(arrays: Pytree, at: Array) -> Pytree:
        return jax.tree.map(lambda array: array.at[at].get(mode="promise_in_bounds"), arrays)

    rows, inner_folds = take((data.rows, data.inner_folds), jnp.where(real, indices, spare))
    x, y, weight = take(data.table, rows)
    weight = jnp.where(real, jnp.float32(1) if weight is None else weight, 0)
    return Batch(x, y, weight, inner_folds)


def scaled(spec: ProgramSpec, data: DeviceData, recipe: Fields, stored: Batch) -> Batch:
    x = scaled_inputs(spec, data.means, recipe, stored.x, stored.inner_folds)
    return Batch(x, read(stored.y, recipe["y_reader"], spec.y_direct), stored.weight)


def scaled_inputs(
    spec: ProgramSpec, means: Array | None, recipe: Fields, x: Array, inner_folds: Array | None
) -> Array:
    reader = recipe["x_reader"]
    x = bounded(read(x, reader, spec.x_direct), reader, spec.encodings)
    if means is None or inner_folds is None or MEAN not in spec.encodings:
        return x
    return with_means(x, reader, recipe["means"], inner_folds, means)


def shuffle_keys(recipe: Fields, progress: Fields) -> tuple[Array, Array, Array]:
    epoch_key = hashing.order_key(recipe["rng_key"], progress["epoch"])
    rounds = jnp.arange(hashing.SHUFFLE_ROUNDS, dtype=jnp.uint32)
    return hashing.round_keys(epoch_key, rounds, recipe["rows"])


def batch_slots(spec: ProgramSpec, recipe: Fields, batch: Array, keys: Pytree) -> Array:
    """Return the slots of batch number `batch`, after any shuffling and resampling."""
    slot = position = _positions(spec, recipe, batch)
    if spec.shuffled:
        for index in range(hashing.SHUFFLE_ROUNDS):
            pivot, multiplier, offset = (key[index] for key in keys)
            slot = hashing.swap(slot, (pivot, multiplier, offset), recipe["rows"], jnp)
        slot = jnp.where(recipe["batches"] > 1, slot, position)
    if spec.bootstrap:
        again = hashing.resampled(recipe["rng_key"], slot, recipe["rows"])
        slot = jnp.where(recipe["bootstrap"] > 0, again, slot)
    return slot


def training_rows(
    spec: ProgramSpec, data: DeviceData, recipe: Fields, batch: Array, slots: Array
) -> Batch:
    end = jnp.minimum((batch + 1) * recipe["batch_size"], recipe["rows"])
    real = _positions(spec, recipe, batch) < end
    return fetch(data, recipe["train_start"] + slots, real, recipe["train_start"])


def _positions(spec: ProgramSpec, recipe: Fields, batch: Array) -> Array:
    return batch * recipe["batch_size"] + numbered(spec.batch, batch)


def step(spec: ProgramSpec, member: Member, recipe: Fields, batch: Batch) -> Member:
    """Train on `batch`, unless the member has ended or is waiting for the end of the epoch."""
    progress, row_keys = member.progress, None
    if spec.dropout:
        positions = _positions(spec, recipe, progress["batch"])
        row_keys = hashing.dropout_row_key(recipe["rng_key"], progress["epoch"], positions)

    def mean_loss(params: Params) -> tuple[Array, tuple[Array, Array]]:
        outputs = forward(spec, params, batch.x, recipe, row_keys)
        loss, weight, count = loss_sums(spec, outputs, batch.y, batch.weight)
        divisor = count * recipe["mean_weight"] if spec.weighted else count
        return (loss / jnp.where(count > 0, divisor, 1)).sum(), (loss, weight)

    grads, (loss, weight) = jax.grad(mean_loss, has_aux=True)(member.params)
    stepping = is_active(progress, recipe) & (progress["batch"] < recipe["batches"])
    moving = stepping & (weight > 0)
    before = member.params, member.moments

    def update(grads: Params) -> tuple[Params, Pytree]:
        moved = _optimizer_step(spec, member, grads, recipe)
        return optax.tree.where(moving, moved, before)

    # With the member axis last, XLA would recompute the gradient for each use. On a CPU only a
    # branch prevents that. A GPU gets a barrier, since a branch would take more launches.
    if spec.lanewise:
        params, moments = jax.lax.platform_dependent(
            grads,
            cpu=lambda grads: jax.lax.cond(moving.any(), update, lambda _: before, grads),
            default=lambda grads: update(jax.lax.optimization_barrier(grads)),
        )
    else:
        params, moments = update(grads)
    progress = progress | {
        "batch": progress["batch"] + stepping,
        "updates": progress["updates"] + moving,
        "loss_sum": progress["loss_sum"] + jnp.where(moving, loss, 0),
        "weight_sum": progress["weight_sum"] + jnp.where(moving, weight, 0),
    }
    return Member(params, member.best, moments, progress)


def _optimizer_step(
    spec: ProgramSpec, member: Member, grads: Params, recipe: Fields
) -> tuple[Params, Pytree]:
    params, _, moments, progress = member
    optimizer = spec.architecture.optimizer
    lr = _learning_rate(recipe, progress) if spec.scheduled else recipe["lr"]
    if spec.clipped:
        norm = jnp.sqrt(sum(total(leaf * leaf, lr) for leaf in jax.tree.leaves(grads)))
        grads = optax.tree.scale(jnp.where(norm > recipe["clip"], recipe["clip"] / norm, 1), grads)
    grads = _plus_decay(spec, grads, recipe["penalty"], params)
    if callable(optimizer):
        updates, moments = optimizer(lr).update(grads, moments, params)
        return optax.apply_updates(params, updates), moments
    first, second = moments
    if optimizer == "sgd":
        steps, (first,) = optax.trace(recipe["beta1"]).update(grads, optax.TraceState(first))
    else:
        adam = optax.scale_by_adam(recipe["beta1"], recipe["beta2"], ADAM_EPSILON)
        state = optax.ScaleByAdamState(progress["updates"].astype(jnp.int32), first, second)
        steps, (_, first, second) = adam.update(grads, state)
    steps = _plus_decay(spec, steps, recipe["decay"], params)
    return optax.tree.add_scale(params, -lr, steps), (first, second)


def _learning_rate(recipe: Fields, progress: Fields) -> Array:
    span = recipe["first_epoch"], recipe["last_epoch"], recipe["batches"]
    rise, left = stage(progress["epoch"], progress["batch"], *span, recipe["warmup"], jnp)
    shares = [schedule(left, jnp) for schedule in SCHEDULES.values()]
    return recipe["lr"] * rise * jax.lax.select_n(recipe["schedule"], *shares)


def _plus_decay(spec: ProgramSpec, values: Pytree, share: Array, params: Params) -> Params:
    leaves, tree = jax.tree.flatten(values)
    each = zip(spec.architecture.blocks, leaves, jax.tree.leaves(params), strict=True)
    return jax.tree.unflatten(tree, [v + share * p if block.decays else v for block, v, p in each])


def judged_outputs(
    spec: ProgramSpec, data: DeviceData, params: Params, recipe: Fields, rows: tuple[Array, ...]
) -> tuple[Array, Batch]:
    """Return the outputs and the batch. `rows` has a list's start, slots, and which are real."""
    start, slots, real = rows
    batch = scaled(spec, data, recipe, fetch(data, start + slots, real, start))
    return forward(spec, params, batch.x, recipe, None), batch


def has_diverged(member: Member, recipe: Fields) -> Array:
    loss = member.progress["loss_sum"]
    poison = sum(total(leaf * 0, loss) for leaf in jax.tree.leaves(member.params))
    return is_active(member.progress, recipe) & ~jnp.isfinite(loss + poison)


def close_epoch(
    spec: ProgramSpec, member: Member, recipe: Fields, val_loss: Array, allowed: Array
) -> tuple[Member, tuple[Array, Array]]:
    """Keep the best weights and decide whether to stop. Also return the epoch's two losses."""
    p, diverged = member.progress, has_diverged(member, recipe)
    closing = allowed & is_active(p, recipe) & ~diverged & (p["batch"] >= recipe["batches"])
    after, train_loss, better = stopping.close_epoch(
        stopping.Progress(**p), closing, val_loss, recipe["patience"], recipe["last_epoch"], jnp
    )
    progress = after._asdict() | {"status": jnp.where(diverged, DIVERGED, after.status)}
    best = optax.tree.where(better, member.params, member.best) if spec.patient else None
    return Member(member.params, best, member.moments, progress), (train_loss, val_loss)


def flatten(tree: Pytree) -> Array:
    """Join the leaves into one float32 vector. Other 32-bit types keep their bits."""
    parts = [jnp.zeros(0, jnp.float32)]
    for leaf in map(jnp.asarray, jax.tree.leaves(tree)):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        parts.append((leaf.view if leaf.itemsize == 4 else leaf.astype)(jnp.float32).reshape(-1))
    return jnp.concatenate(parts)


def initial_moments(architecture: Architecture, weights: Array, lr: Array) -> Pytree:
    params = architecture.params(weights, with_constants=False)
    if callable(architecture.optimizer):
        return architecture.optimizer(lr).init(params)
    return optax.tree.zeros_like((params, params))


def unflatten_moments(architecture: Architecture, flat: Array) -> Pytree:
    """Return the optimizer's state from the vector that `flatten` made of it."""
    weights, lr = (jax.ShapeDtypeStruct(s, jnp.float32) for s in ((architecture.size,), ()))
    template = jax.eval_shape(lambda w, r: initial_moments(architecture, w, r), weights, lr)
    leaves, start = [], 0
    for like in jax.tree.leaves(template):
        is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
        like = jax.eval_shape(jax.random.key_data, like) if is_key else like
        part = flat[start : (start := start + like.size)].reshape(like.shape)
        leaf = (part.view if like.dtype.itemsize == 4 else part.astype)(like.dtype)
        leaves.append(jax.random.wrap_key_data(leaf) if is_key else leaf)
    return jax.tree.unflatten(jax.tree.structure(template), leaves)
