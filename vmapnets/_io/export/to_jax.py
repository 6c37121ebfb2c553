"""Implements `to_jax`, which turns a model into a pure JAX function of encoded rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vmapnets._io.export import require_whole
from vmapnets._model.architecture import CustomArchitecture
from vmapnets._model.custom.running import custom_predictions
from vmapnets._model.encoder import Matrix
from vmapnets._model.fitted import FittedModel
from vmapnets._model.head import require_predict
from vmapnets._model.prediction import (
    Backend,
    mean_prediction,
    outputs_of,
    side_by_side,
    stacks_across_splits,
)
from vmapnets._model.roster import Roster
from vmapnets._state.recipes import LEAST_FLOAT32_SPREAD
from vmapnets._util import checks
from vmapnets._util.arrays import MEMBERS, PARAMETERS, Floats, Ints, Mask

_COARSE = 1e-4  # A step of float32 beyond this share of a standard deviation is worth a warning.
_USE_FLOAT64 = "Use float64, with jax.enable_x64()."


class _Jax(Backend):
    """The backend that runs a prediction in JAX. It works in float64 if JAX is set to."""

    def __init__(self) -> None:
        self.wide = self.narrow = jnp.result_type(float)
        self.matmul = partial(jnp.matmul, precision="highest")  # A GPU would default to TF32.
        self.log_softmax, self.logsumexp = jax.nn.log_softmax, jax.nn.logsumexp
        self.custom_predictions = custom_predictions

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    def custom_network(
        self, architecture: CustomArchitecture, weights: Floats[MEMBERS, PARAMETERS], x: Array
    ) -> Array:
        arrays = [jnp.asarray(view, self.narrow) for view in architecture.views(weights)]
        return architecture.traced.of_members(arrays, x)


def as_function(model: FittedModel, members: bool) -> Callable[[Any], Array]:
    """Return the function of the mean, or of each of the `members`.

    Networks of one shape are one stack, whatever their scalings, so they add nothing to a compile.
    """
    if not members:
        require_whole(model, "to_jax()")
    roster, schema = model.roster, model.roster.schema
    for architecture in roster.architectures:
        _ = architecture.widest  # This raises early if a Network was saved by name only.
    for loss in roster.losses:
        require_predict(loss)
    shape = roster.result_shape(of_a_member=members)
    coarse, is_beyond = _beyond_float32(roster)

    @jax.jit
    def of_parts(high: Array, low: Array) -> Array:
        with (
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            np.errstate(over="ignore"),  # A scale beyond float32 has its own warning.
        ):
            matrix = Matrix(high.reshape(-1, high.shape[-1]), low.reshape(-1, low.shape[-1]))
            found = (_each if members else _mean)(model, matrix, _Jax())
        return found.reshape(found.shape[:-2] + high.shape[:-1] + shape)

    def predict(x: Any) -> Array:
        x, dtype = _checked(x, schema.inputs.width), jnp.result_type(float)
        if is_beyond and dtype != np.float64:
            checks.warn(f"float32 cannot hold y or a column of X well enough. {_USE_FLOAT64}")
        if isinstance(x, np.ndarray):
            return of_parts(high := x.astype(dtype), (x - high).astype(dtype))
        if coarse and x.dtype != np.float64:
            checks.warn(
                f"{x.dtype} is too coarse for the columns {checks.some(coarse)}, which vary little "
                f"for their size. {_USE_FLOAT64}"
            )
        return of_parts(x.astype(dtype), jnp.zeros(x.shape, dtype))

    return predict


def _mean(model: FittedModel, matrix: Matrix, xp: _Jax) -> Array:
    """Return (rows, values). With `per_target`, the targets are predicted side by side."""
    roster, found, targets = model.roster, [], []
    for members in side_by_side(roster, model.counted(), across_splits=True):
        stacks = list(stacks_across_splits(roster, model.weights, members))
        found.append(mean_prediction(model, stacks, matrix, xp, with_std=False).values)
        targets.append(roster.members["target"][members[0]])
    by_row = _in_order(found, targets).swapaxes(0, 1)
    return by_row.reshape(len(by_row), roster.result_width)


def _each(model: FittedModel, matrix: Matrix, xp: _Jax) -> Array:
    """Return (members, rows, values)."""
    members = np.arange(len(model.roster))
    stacks = list(stacks_across_splits(model.roster, model.weights, members))
    found = [stack.head.predict(own, xp).values for stack, own in outputs_of(stacks, matrix, xp)]
    return _in_order(found, [stack.members for stack in stacks])


def _in_order(pieces: list[Array], places: list[Ints]) -> Array:
    joined = jnp.concatenate(pieces)
    order = np.argsort(np.concatenate(places))
    return joined if (np.diff(order) > 0).all() else joined[order]


def _checked(x: Any, width: int) -> Floats | Array:
    if hasattr(x, "columns") or hasattr(x, "iloc"):  # A frame's columns may be in any order.
        raise TypeError("This function takes encoded rows. Pass model.encode(X).")
    is_traced = any(isinstance(leaf, Array) for leaf in jax.tree.leaves(x))
    x = jnp.asarray(x) if is_traced else np.asarray(x, np.float64)
    if x.shape[-1:] != (width,):
        raise ValueError(
            f"This function takes rows of {width} columns, as encode(X) gives; got {x.shape}."
        )
    return x


def _beyond_float32(roster: Roster) -> tuple[list[object], bool]:
    """Return the columns that a float32 argument blurs, and whether float32 fails for any rows."""
    used, scaling, inputs = roster.inputs_used(), roster.scaling, roster.schema.inputs
    is_coarse = _is_coarse(scaling.x_mean, scaling.x_spread)[:, used].any(axis=0)
    coarse: list[object] = list(map(inputs.column_name, np.unique(inputs.source[used[is_coarse]])))
    has_coarse_y = (_is_coarse(scaling.y_mean, scaling.y_spread) & (scaling.y_scale > 0)).any()
    scales = np.concatenate([scaling.x_scale[:, used], scaling.y_spread], axis=1)
    return coarse, bool(has_coarse_y or (scales < LEAST_FLOAT32_SPREAD).any())


def _is_coarse(mean: Floats, spread: Floats) -> Mask:
    return np.finfo(np.float32).eps * np.abs(mean) / spread > _COARSE
