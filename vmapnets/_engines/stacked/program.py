"""Defines the programs to compile, which map `member.py` over a tile and loop over its steps.

The members' arrays have the member axis first. Their settings are data, so one program serves any
learning rates and seeds.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from vmapnets._data.encode.target_means import NO_INNER_FOLD
from vmapnets._data.splits import VALIDATION
from vmapnets._engines.stacked import member as one
from vmapnets._engines.stacked.costs import LEAST_CHUNK
from vmapnets._engines.stacked.member import flatten, initial_moments, unflatten_moments
from vmapnets._engines.stacked.network import Params, first_weights, forward, loss_sums, score_sums
from vmapnets._engines.stacked.rows import DeviceData, named, read, recipe_fields
from vmapnets._engines.stacked.stacks import ProgramSpec
from vmapnets._model.architecture import CustomArchitecture
from vmapnets._rules.hashing import spaced_position
from vmapnets._rules.stopping import DIVERGED, PROGRESS, RUNNING
from vmapnets._util.arrays import Pytree

EPOCHS_PER_CALL = 256  # the most epochs in one call
_HISTORY_LENGTHS = (16, 64, EPOCHS_PER_CALL)  # The host fetches the shortest that holds its epochs.

_StepCarry = tuple[one.Member, one.Batch, Array]  # the members, the next batch, the slots after it
_EpochCarry = tuple[Any, one.Member, Array]  # the epoch's number, the members, the history


class TileState(NamedTuple):
    """All that training changes, in a few flat arrays because each one costs a transfer."""

    weights: Pytree
    best: Pytree  # None unless some member stops early
    moments: Pytree
    progress: Pytree  # the words of PROGRESS


class Lengths(NamedTuple):
    """The lengths of one call's loops. They are data too, so a call can be as long as a round."""

    epochs: Any
    steps: Any
    val_chunks: Any  # 0 where members validate but this call does not reach the epoch's end


class Given(NamedTuple):
    """The rows of a learner. Each array is a matrix, or has one for each member of the tile."""

    x: Any
    y: Any
    weight: Any  # a column, with zeros for the padding
    mean_weight: Any

    def axes(self) -> "Given":
        return jax.tree.map(lambda array: 0 if array.ndim == 3 else None, self)


def val_chunk(spec: ProgramSpec) -> int:
    return max(spec.batch, LEAST_CHUNK)


def train(
    spec: ProgramSpec, state: TileState, fixed: Array, data: DeviceData, loops: Array
) -> tuple[TileState, list[Array]]:
    """Return the new state and the losses, as (epochs, training and any validation, members)."""
    recipe, count = recipe_fields(spec, fixed), len(state.weights)
    lengths = Lengths(*loops.astype(jnp.int32))
    axis = -1 if spec.lanewise else 0  # the member axis inside the loops
    mapped: Any = (lambda function: function) if spec.lanewise else jax.vmap
    inner_recipe = jax.tree.map(lambda a: jnp.moveaxis(a, 0, axis), recipe)
    members = _as_members(spec, state, axis)
    slots_of = partial(jax.vmap(partial(one.batch_slots, spec)), recipe)
    rows_of = partial(jax.vmap(partial(one.training_rows, spec, data)), recipe)
    scale = partial(jax.vmap(partial(one.scaled, spec, data), out_axes=axis), recipe)
    step = partial(mapped(partial(one.step, spec)), recipe=inner_recipe)
    zero = jnp.zeros(count, jnp.uint32)
    only_batch = None if spec.shuffled else scale(rows_of(zero, slots_of(zero, None)))

    def take_steps(members: one.Member) -> one.Member:
        if only_batch is not None:
            members = step(members, batch=only_batch)
            return members if spec.lanewise else members._replace(params=_settled(members.params))
        keys = jax.vmap(one.shuffle_keys)(recipe, members.progress)
        start = members.progress["batch"]

        # Shuffling runs two batches ahead, and fetching one. If they were in the same iteration as
        # the scaling, XLA would fuse all three into a loop that works on one value at a time.
        def turn(index: Array, carry: _StepCarry) -> _StepCarry:
            members, stored, slots = carry
            number = start + index.astype(jnp.uint32)
            members = step(members, batch=scale(stored))
            return members, rows_of(number + 1, slots), slots_of(number + 2, keys)

        ahead = rows_of(start, slots_of(start, keys)), slots_of(start + 1, keys)
        return jax.lax.fori_loop(0, lengths.steps, turn, (members, *ahead))[0]

    def validate(params: Params, recipe: one.Fields) -> Array:
        def add(chunk: Array, sums: Array) -> Array:
            slots = (chunk * val_chunk(spec) + jnp.arange(val_chunk(spec))).astype(jnp.uint32)
            rows = recipe["val_start"], slots, slots < recipe["val_rows"]
            outputs, batch = one.judged_outputs(spec, data.of(VALIDATION), params, recipe, rows)
            return sums + jnp.stack(loss_sums(spec, outputs, batch.y, batch.weight)[:2])

        total, weight = jax.lax.fori_loop(0, lengths.val_chunks, add, jnp.zeros(2))
        return total / weight

    def epoch(carry: _EpochCarry) -> _EpochCarry:
        index, members, history = carry
        members, val_loss, allowed = take_steps(members), jnp.full(count, jnp.nan), True
        if spec.validates:
            val_loss = jax.vmap(validate, (axis, 0))(members.params, recipe)
            allowed = lengths.val_chunks > 0
        close = partial(one.close_epoch, spec, allowed=jnp.asarray(allowed))
        members, losses = mapped(close)(members, inner_recipe, val_loss)
        return index + 1, members, history.at[index].set(jnp.stack(losses[: history.shape[1]]))

    def continues(carry: _EpochCarry) -> Array:
        index, members, _ = carry
        has_work = one.is_active(members.progress, recipe).any() if spec.patient else True
        return (index < lengths.epochs) & has_work

    history = jnp.zeros((EPOCHS_PER_CALL, 1 + spec.validates, count))
    _, members, history = jax.lax.while_loop(continues, epoch, (0, members, history))
    return _as_state(members, axis), [history[:length] for length in _HISTORY_LENGTHS]


def _as_members(spec: ProgramSpec, state: TileState, axis: int) -> one.Member:
    """Unpack the flat arrays, and put the member axis of the weights and moments at `axis`."""
    as_params = jax.vmap(partial(spec.architecture.params, with_constants=False), out_axes=axis)
    return one.Member(
        as_params(state.weights),
        as_params(state.best) if spec.patient else None,
        jax.vmap(partial(unflatten_moments, spec.architecture), out_axes=axis)(state.moments),
        named(state.progress, PROGRESS),
    )


def _as_state(members: one.Member, axis: int) -> TileState:
    words = [members.progress[name].view(jnp.uint32) for name in PROGRESS.names or ()]
    flat = jax.vmap(flatten, axis, axis_size=len(words[0]))  # An optimizer may have no state.
    best = None if members.best is None else flat(members.best)
    return TileState(flat(members.params), best, flat(members.moments), jnp.stack(words, axis=1))


def _settled(params: Params) -> Params:
    """Keep a GPU's update in place. Fusing it with the epoch's end adds copies, each a launch."""
    return jax.lax.platform_dependent(params, cpu=lambda p: p, default=jax.lax.optimization_barrier)


def judge(
    spec: ProgramSpec, rows: int, state: TileState, fixed: Array, data: DeviceData, which: Array
) -> tuple[Array, Array]:
    """Return the sums of `Judged` and the outputs, (members, outputs, rows), for a chunk of rows.

    `which` holds the part of the split, the most rows to take from it, and the chunk's first row.
    """
    part, most, first = which

    def one_member(weights: Array, recipe: one.Fields) -> tuple[Array, Array]:
        count, index = recipe["counts"][part], first + jnp.arange(rows, dtype=jnp.uint32)
        taken = jnp.minimum(count, most)
        slots = spaced_position(index, count, jnp.maximum(taken, 1))
        params = spec.architecture.params(weights, with_constants=False)
        chunk = recipe["starts"][part], slots, index < taken
        outputs, batch = one.judged_outputs(spec, data, params, recipe, chunk)
        return score_sums(spec.architecture.loss, outputs, batch.y, batch.weight), outputs.T

    has_best = jnp.isfinite(named(state.progress, PROGRESS)["best_loss"])[:, None]
    kept = jnp.where(has_best, state.best, state.weights) if spec.patient else state.weights
    return jax.vmap(one_member)(kept, recipe_fields(spec, fixed))


def step_on(
    spec: ProgramSpec, state: TileState, fixed: Array, means: Array | None, given: Given
) -> tuple[TileState, Array]:
    """Take a learner's step, as `Feed` defines it. Return the new state and the losses."""
    spec = spec._replace(batch=given.x.shape[-2], lanewise=False, weighted=True)

    def one_member(member: one.Member, recipe: one.Fields, own: Given) -> tuple[one.Member, Array]:
        before = member.progress
        cleared = {
            name: jnp.zeros_like(before[name]) for name in ("batch", "loss_sum", "weight_sum")
        }
        member = member._replace(progress=before | cleared | {"epoch": before["updates"]})
        recipe = recipe | {
            "pause_epoch": before["updates"] + 1,
            "mean_weight": own.mean_weight[0, 0],
        }
        x = one.scaled_inputs(spec, means, recipe, own.x, jnp.array([NO_INNER_FOLD]))
        y = read(own.y, recipe["y_reader"], spec.y_direct)
        member = one.step(spec, member, recipe, one.Batch(x, y, own.weight[:, 0]))
        after = member.progress
        status = jnp.where(one.has_diverged(member, recipe), DIVERGED, after["status"])
        loss = jnp.where(status == RUNNING, after["loss_sum"] / after["weight_sum"], jnp.nan)
        return member._replace(progress=after | {"status": status}), loss

    mapped = jax.vmap(one_member, (0, 0, given.axes()))
    members, losses = mapped(_as_members(spec, state, 0), recipe_fields(spec, fixed), given)
    return _as_state(members, 0), losses


def outputs_for(
    spec: ProgramSpec, weights: Array, fixed: Array, means: Array | None, given: Given
) -> Array:
    """Return a learner's outputs, as (members, outputs, rows)."""

    def one_member(weights: Array, recipe: one.Fields, own: Given) -> Array:
        x = one.scaled_inputs(spec, means, recipe, own.x, jnp.array([NO_INNER_FOLD]))
        params = spec.architecture.params(weights, with_constants=False)
        return forward(spec, params, x, recipe, None).T

    return jax.vmap(one_member, (0, 0, given.axes()))(weights, recipe_fields(spec, fixed), given)


def first_moments(spec: ProgramSpec, weights: Array, fixed: Array) -> Array:
    def moments(weights: Array, lr: Array) -> Array:
        return flatten(initial_moments(spec.architecture, weights, lr))

    return jax.vmap(moments)(weights, recipe_fields(spec, fixed)["lr"])


def first_state(spec: ProgramSpec, progress: Array, fixed: Array) -> TileState:
    recipe = recipe_fields(spec, fixed)
    if isinstance(spec.architecture, CustomArchitecture):
        arrays = jax.vmap(spec.architecture.traced.first_weights)(recipe["seed"])
        weights = jax.vmap(flatten)(arrays)
    else:
        weights = first_weights(spec, recipe["rng_key"], recipe["widths"], recipe["limits"], jnp)
    best = jnp.zeros_like(weights) if spec.patient else None
    return TileState(weights, best, first_moments(spec, weights, fixed), progress)
