"""One member's training step and the end of its epoch. `program` maps them over a stack."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from vmapnets._data.read.inputs import MEAN
from vmapnets._engines.stacked import optimizers
from vmapnets._engines.stacked.losses import loss_sums
from vmapnets._engines.stacked.network import Fields, Params, forward, numbered, total
from vmapnets._engines.stacked.rows import DeviceData, bounded, read, with_means
from vmapnets._engines.stacked.spec import ProgramSpec
from vmapnets._rules import hashing, stopping
from vmapnets._rules.stopping import DIVERGED
from vmapnets._util.arrays import Pytree


class Member(NamedTuple):
    params: Params
    best: Params | None
    moments: Pytree
    progress: Fields  # PROGRESS


class Batch(NamedTuple):
    x: Array  # (rows, inputs)
    y: Array  # (rows, targets), NaN where missing
    weight: Array  # (rows,), zero for padding
    inner_folds: Array | None = None  # (rows,), until the target means are looked up


def is_active(progress: Fields, recipe: Fields) -> Array:
    return stopping.is_active(progress["status"], progress["epoch"], recipe["pause_epoch"])


def fetch(data: DeviceData, places: Array, real: Array, spare: Array) -> Batch:
    """The rows at these places of the row lists, as stored. Padding repeats the place `spare`."""

    def take(arrays: Pytree, at: Array) -> Pytree:
        return jax.tree.map(lambda array: array.at[at].get(mode="promise_in_bounds"), arrays)

    rows, inner_folds = take((data.rows, data.inner_folds), jnp.where(real, places, spare))
    x, y, weight = take(data.table, rows)
    return Batch(
        x, y, jnp.where(real, jnp.float32(1) if weight is None else weight, 0), inner_folds
    )


def scaled(spec: ProgramSpec, data: DeviceData, recipe: Fields, stored: Batch) -> Batch:
    reader = recipe["x_reader"]
    x = bounded(read(stored.x, reader, spec.x_direct), reader, spec.encodings)
    if stored.inner_folds is not None and MEAN in spec.encodings:
        x = with_means(x, reader, recipe["means"], stored.inner_folds, data.means)
    y = read(stored.y, recipe["y_reader"], spec.y_direct)
    return Batch(x, y, stored.weight)


def shuffle_keys(recipe: Fields, progress: Fields) -> tuple[Array, Array, Array]:
    epoch_key = hashing.order_key(recipe["rng_key"], progress["epoch"])
    rounds = jnp.arange(hashing.SHUFFLE_ROUNDS, dtype=jnp.uint32)
    return hashing.round_keys(epoch_key, rounds, recipe["rows"])


def batch_slots(spec: ProgramSpec, recipe: Fields, batch: Array, keys: Pytree) -> Array:
    """The place in the member's training rows of each row of its batch number `batch`."""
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
    """Train on `batch`, unless the member has ended or waits for the end of its epoch."""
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
        moved = optimizers.update(spec, *before, grads, recipe, progress)
        return optax.tree.where(moving, moved, before)

    # With members last XLA would work out the gradient anew for each use. On a CPU only a branch
    # keeps it from that; on a GPU a branch would be more launches.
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


def judged_outputs(
    spec: ProgramSpec,
    data: DeviceData,
    params: Params,
    recipe: Fields,
    start: Array,
    slots: Array,
    real: Array,
) -> tuple[Array, Batch]:
    """The outputs at these slots of the row list that begins at `start`."""
    batch = scaled(spec, data, recipe, fetch(data, start + slots, real, start))
    return forward(spec, params, batch.x, recipe, None), batch


def close_epoch(
    spec: ProgramSpec, member: Member, recipe: Fields, val_loss: Array, allowed: Array
) -> tuple[Member, tuple[Array, Array]]:
    """Keep the best weights and decide who stops. Also returns the epoch's two losses."""
    p = member.progress
    poison = sum(total(leaf * 0, val_loss) for leaf in jax.tree.leaves(member.params))
    diverged = is_active(p, recipe) & ~jnp.isfinite(p["loss_sum"] + poison)
    closing = allowed & is_active(p, recipe) & ~diverged & (p["batch"] >= recipe["batches"])
    after, train_loss, better = stopping.close_epoch(
        stopping.Progress(**p), closing, val_loss, recipe["patience"], recipe["last_epoch"], jnp
    )
    progress = after._asdict() | {"status": jnp.where(diverged, DIVERGED, after.status)}
    best = optax.tree.where(better, member.params, member.best) if spec.patient else None
    return Member(member.params, best, member.moments, progress), (train_loss, val_loss)
