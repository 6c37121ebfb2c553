"""One network's update, through Optax."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from vmapnets._engines.stacked.network import Fields, Params, total
from vmapnets._engines.stacked.spec import ProgramSpec
from vmapnets._model.architecture import Architecture
from vmapnets._rules.schedules import SCHEDULES, stage
from vmapnets._util.arrays import Pytree


def update(
    spec: ProgramSpec,
    params: Params,
    moments: Pytree,
    grads: Params,
    recipe: Fields,
    progress: Fields,
) -> tuple[Params, Pytree]:
    optimizer = spec.architecture.optimizer
    rate = _rate(recipe, progress) if spec.scheduled else recipe["lr"]
    if spec.clipped:
        norm = jnp.sqrt(sum(total(leaf * leaf, rate) for leaf in jax.tree.leaves(grads)))
        grads = optax.tree.scale(jnp.where(norm > recipe["clip"], recipe["clip"] / norm, 1), grads)
    grads = _plus_decay(spec, grads, recipe["penalty"], params)
    if callable(optimizer):
        updates, moments = optimizer(rate).update(grads, moments, params)
        return optax.apply_updates(params, updates), moments
    first, second = moments
    if optimizer == "sgd":
        steps, (first,) = optax.trace(recipe["beta1"]).update(grads, optax.TraceState(first))
    else:
        adam = optax.scale_by_adam(recipe["beta1"], recipe["beta2"])
        state = optax.ScaleByAdamState(progress["updates"].astype(jnp.int32), first, second)
        steps, (_, first, second) = adam.update(grads, state)
    steps = _plus_decay(spec, steps, recipe["decay"], params)
    return optax.tree.add_scale(params, -rate, steps), (first, second)


def _rate(recipe: Fields, progress: Fields) -> Array:
    span = recipe["first_epoch"], recipe["last_epoch"], recipe["batches"]
    rise, left = stage(progress["epoch"], progress["batch"], *span, recipe["warmup"], jnp)
    shares = [schedule(left, jnp) for schedule in SCHEDULES.values()]
    return recipe["lr"] * rise * jax.lax.select_n(recipe["schedule"], *shares)


def _plus_decay(spec: ProgramSpec, values: Pytree, share: Array, params: Params) -> Params:
    leaves, tree = jax.tree.flatten(values)
    each = zip(spec.architecture.blocks, leaves, jax.tree.leaves(params), strict=True)
    return jax.tree.unflatten(tree, [v + share * p if block.decays else v for block, v, p in each])


def flatten(tree: Pytree) -> Array:
    """The leaves end to end as float32, those of another type by their bits."""
    parts = [jnp.zeros(0, jnp.float32)]
    for leaf in map(jnp.asarray, jax.tree.leaves(tree)):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        parts.append((leaf.view if leaf.itemsize == 4 else leaf.astype)(jnp.float32).reshape(-1))
    return jnp.concatenate(parts)


def initial_moments(architecture: Architecture, weights: Array, rate: Array) -> Pytree:
    params = architecture.params(weights, with_constants=False)
    if callable(architecture.optimizer):
        return architecture.optimizer(rate).init(params)
    return optax.tree.zeros_like((params, params))


def unflatten_moments(architecture: Architecture, flat: Array) -> Pytree:
    weights, rate = (jax.ShapeDtypeStruct(s, jnp.float32) for s in ((architecture.size,), ()))
    template = jax.eval_shape(lambda w, r: initial_moments(architecture, w, r), weights, rate)
    leaves, start = [], 0
    for like in jax.tree.leaves(template):
        is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
        like = jax.eval_shape(jax.random.key_data, like) if is_key else like
        part = flat[start : (start := start + like.size)].reshape(like.shape)
        leaf = (part.view if like.dtype.itemsize == 4 else part.astype)(like.dtype)
        leaves.append(jax.random.wrap_key_data(leaf) if is_key else leaf)
    return jax.tree.unflatten(jax.tree.structure(template), leaves)
