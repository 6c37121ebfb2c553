"""Turns the weights of several members into one pytree with a leading axis of members, and back."""

import numpy as np

from vmapnets._model.architecture import Architecture
from vmapnets._model.roster import Roster
from vmapnets._model.vectors import Vectors
from vmapnets._util import checks
from vmapnets._util.arrays import MEMBERS, Floats, Mask, Pytree

_OTHER_INPUTS = (
    "Their inputs differ, by their settings or by the levels, missing values or bins of their "
    "rows. Select those with the same input_names. Keys share their levels with independent=False."
)


def stacked_params(roster: Roster, weights: Vectors, way_out: str) -> Pytree:
    """Return a copy of the weights. Those of a member that has none are NaN."""
    architecture, has_weights = _only_shape(roster, way_out), weights.lengths > 0
    checks.require_memory("The weights", 8.0 * len(roster) * architecture.size, way_out)
    blank = Vectors.of([np.full(architecture.size, np.nan, np.float32)])
    return architecture.params(weights.where(has_weights, blank).matrix())


def stacked_weights(
    roster: Roster, params: Pytree, had_none: Mask[MEMBERS], way_out: str
) -> Vectors:
    """Read what `stacked_params` gives. A member that `had_none` still has none if all are NaN."""
    matrix = as_matrix(_only_shape(roster, way_out), params, len(roster))
    is_finite = np.isfinite(matrix).all(axis=1)
    failed = np.flatnonzero(~is_finite)
    if len(bad := failed[~(had_none[failed] & np.isnan(matrix[failed]).all(axis=1))]):
        raise ValueError(
            "params must hold real numbers that are finite in float32, and those of the members "
            f"{checks.some(bad)} do not. A member that diverged has NaN for its weights."
        )
    weights = Vectors.of_rows(matrix)
    weights.drop(~is_finite)
    return weights


def as_matrix(architecture: Architecture, params: Pytree, *members: int) -> Floats:
    """Copy a user's `params`, with these leading axes, into float32 vectors of parameters."""
    arrays = architecture.checked_arrays(params, members)
    if not all(np.can_cast(array.dtype, np.longdouble) for array in arrays):
        raise ValueError("params must hold real numbers that are finite in float32.")
    matrix = np.empty((*members, architecture.size), np.float32)
    with np.errstate(over="ignore"):
        for block, array in zip(architecture.blocks, arrays, strict=True):
            matrix[..., block.start : block.end] = array.reshape(*members, -1)
    return matrix


def _only_shape(roster: Roster, way_out: str) -> Architecture:
    """Return an architecture whose pytree all the members have."""
    used = (roster.architectures[i] for i in np.unique(roster.architecture))
    shapes = {(each.blocks, each.functions.get("network")): each for each in used}
    if not shapes:
        raise ValueError("params needs at least one member, and this study has none.")
    if len(shapes) > 1:
        texts = checks.some(each.text for each in shapes.values())
        if (
            len({each.widths[1:] for each in shapes.values()}) == 1
            and len({each.inputs for each in shapes.values()}) > 1
        ):
            way_out = _OTHER_INPUTS
        raise ValueError(
            f"params stacks networks of one shape, and these have the shapes {texts}. {way_out}"
        )
    return next(iter(shapes.values()))
