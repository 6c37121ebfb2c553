"""Merges the scalings of Studies that are joined."""

from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np

from vmapnets._data.encode import target_means, unions
from vmapnets._data.encode.scaling import Scaling, take_scaling
from vmapnets._data.read.inputs import MEAN, Inputs
from vmapnets._model.roster import Roster
from vmapnets._state.record import Record
from vmapnets._util.arrays import (
    INPUTS,
    Floats,
    Ints,
    Mask,
    N,
)

# Two machines may round the scaling of the same rows apart by this many standard deviations.
_ROUNDING = 1e-7


def joined_scaling(records: Sequence[Record], inputs: Inputs) -> tuple[Scaling, list[Roster]]:
    """Return the joined scaling, and the rosters with their splits renumbered for it.

    Scalings that agree become one, which takes each input from the first study that has it. Those
    that differ, as in y under a robust loss, stay apart as copies of the splits.
    """
    copies: list[tuple[Scaling, Mask[INPUTS]]] = []
    rosters, originals = [], len(records[0].splits.originals)
    for record in records:
        schema, members = record.roster.schema, record.roster.members.copy()
        whole = unions.rescaled(record.roster.scaling, schema.inputs, inputs, schema.targets)
        has = np.isin(np.arange(len(inputs.source)), unions.places(schema.inputs, inputs))
        own = [take_scaling(whole, s) for s in np.arange(len(whole.x_mean)).reshape(-1, originals)]
        is_plain = has & (np.arange(len(has)) < inputs.plain)
        if copies and not any(_same_x(c, s, known & is_plain) for c, known in copies for s in own):
            raise ValueError("their scaling differs, since they began on other rows")
        copy, original = np.divmod(members["split"], originals)
        for number in np.unique(copy):
            members["split"][copy == number] = _merge(copies, own[number], has, inputs) * originals
        members["split"] += original
        rosters.append(replace(record.roster, members=members))
    if not copies:
        raise ValueError("they have no members")
    return stacked([scaling for scaling, _ in copies]), rosters


def _merge(
    copies: list[tuple[Scaling, Mask[INPUTS]]], own: Scaling, has: Mask[INPUTS], inputs: Inputs
) -> int:
    """Merge a scaling of the inputs `has` into a copy that agrees, or add it. Return its place."""
    for number, (merged, known) in enumerate(copies):
        shared, new = (_entries(inputs, has & mask) for mask in (known, ~known))
        if _same_x(merged, own, has & known) and _same_y(merged, own, shared):
            for name in unions.X_NAMES:
                getattr(merged, name)[:, has & ~known] = getattr(own, name)[:, has & ~known]
            if len(new):
                merged.level_means[:, :, new] = own.level_means[:, :, new]
                merged.level_units[:] = own.level_units
            known |= has
            return number
    copies.append((own, has.copy()))
    return len(copies) - 1


def _entries(inputs: Inputs, chosen: Mask[INPUTS]) -> Ints[N]:
    """Return the entries of the table of target means that the chosen inputs read."""
    of_columns, columns = (
        target_means.entries(inputs),
        inputs.source[chosen & (inputs.level == MEAN)],
    )
    return np.concatenate([np.zeros(0, int), *map(of_columns.__getitem__, np.unique(columns))])


def stacked(scalings: Sequence[Scaling]) -> Scaling:
    names = (field.name for field in fields(Scaling))
    return Scaling(*(np.concatenate([getattr(own, name) for own in scalings]) for name in names))


def _same_x(one: Scaling, other: Scaling, inputs: Mask[INPUTS]) -> bool:
    pairs = ((getattr(one, n)[:, inputs], getattr(other, n)[:, inputs]) for n in unions.X_NAMES[:3])
    return all(_are_close(*pair, one.x_scale[:, inputs]) for pair in pairs)


def _same_y(one: Scaling, other: Scaling, entries: Ints[N]) -> bool:
    scales = one.level_units[..., 1], other.level_units[..., 1]  # They are 0 without any means.
    return (
        _are_close(one.y_scale, other.y_scale, one.y_scale)
        and _are_close(one.y_mean, other.y_mean, one.y_scale)
        and (not all(map(np.any, scales)) or _are_close(*scales, scales[0]))
        and np.allclose(one.level_means[:, :, entries], other.level_means[:, :, entries], atol=1e-5)
    )


def _are_close(one: Floats, other: Floats, scale: Floats) -> bool:
    return np.allclose(one, other, rtol=1e-12, atol=_ROUNDING * np.nan_to_num(scale, posinf=1.0))
