"""Joins the models of several keyed Ensembles into one that has all their keys."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vmapnets._data.encode import unions
from vmapnets._data.read import labels
from vmapnets._model.architecture import CustomArchitecture
from vmapnets._model.fitted import Calibration, FittedModel
from vmapnets._model.roster import Roster
from vmapnets._model.vectors import Vectors
from vmapnets._operations.joining.scalings import stacked
from vmapnets._operations.joining.shared import joined_roster, united_schema
from vmapnets._util.arrays import (
    LEVELS,
    Ints,
    Values,
)
from vmapnets._util.grouping import groups


def join_ensembles(parts: Sequence[FittedModel]) -> tuple[FittedModel, list[Values[LEVELS]]]:
    """Return one model, and the keys that it has from each part. The last to have a key wins."""
    schemas = [part.roster.schema for part in parts]
    if any(schema.keys is None for schema in schemas):
        raise ValueError("one was not trained with per, and so has no keys to route by")
    keys = labels.united("per", [schema.keys for schema in schemas if schema.keys is not None])
    schema = replace(united_schema(schemas), keys=keys)
    key_places = [labels.positions(keys, s.keys) for s in schemas if s.keys is not None]
    owner = np.full(len(keys), -1)
    for number, (part, places) in enumerate(zip(parts, key_places, strict=True)):
        owner[places[part.roster.members["key"]]] = number

    rosters, weights, shares, splits = [], [], [], 0
    for number, (part, places) in enumerate(zip(parts, key_places, strict=True)):
        members = np.flatnonzero(owner[places[part.roster.members["key"]]] == number)
        if not len(members):
            continue
        old = part.roster.detach(members)
        scaling = unions.rescaled(old.scaling, old.schema.inputs, schema.inputs, schema.targets)
        new = Roster(schema, old.settings, scaling, old.members.copy())
        weights.append(_widened(part.weights.take(members), old, new))
        shares.append(part.shares[members])
        new.members["key"] = places[old.members["key"]]
        new.members["split"] += splits
        splits += len(scaling.x_mean)
        rosters.append(new)
    roster = joined_roster(rosters, schema, stacked([roster.scaling for roster in rosters]))
    calibration = _calibration(parts, key_places, owner, schema.targets.width)
    model = FittedModel(roster, Vectors.joined(weights).copy(), np.concatenate(shares), calibration)
    return model, [keys[owner == number] for number in range(len(parts))]


def _widened(weights: Vectors, old: Roster, new: Roster) -> Vectors:
    """Add weights of zero for the inputs that only other parts have, such as their levels."""
    places = unions.places(old.schema.inputs, new.schema.inputs)
    result = Vectors.empty(len(old))
    for members in groups(old.selection, new.selection, old.architecture):
        first = members[0]
        before, after = old.selections[old.selection[first]], new.selections[new.selection[first]]
        row_of = np.full(len(new.schema.inputs.source) + 1, -1)  # The last is for ABSENT.
        row_of[after] = np.arange(len(after))
        rows = row_of[places[before]]
        lost = before[rows < 0]
        is_read = np.isfinite(old.scaling.x_scale[old.members["split"][members, None], lost])
        shape, matrix = old.architecture_of(first), weights.take(members).matrix()
        if np.array_equal(rows, np.arange(len(after))):
            result.put(members, Vectors.of_rows(matrix))
            continue
        if isinstance(shape, CustomArchitecture):
            raise ValueError(
                f"the network {shape.network.name!r} would need other inputs, since their columns "
                "have other levels, gaps or places. Train new keys with init= one of the others"
            )
        if is_read.any():
            inputs = old.schema.inputs
            name = inputs.column_name(inputs.source[lost[is_read.any(axis=0)][0]])
            raise ValueError(
                f"they would encode the column {name!r} differently, by its place or by its number "
                "of levels. Train new keys with init= a network of the others"
            )
        W = np.zeros((len(members), len(after), shape.widths[1]), np.float32)
        W[:, rows[rows >= 0]] = shape.blocks[0].view(matrix)[:, rows >= 0]
        widened = np.hstack([W.reshape(len(members), -1), matrix[:, shape.blocks[0].end :]])
        result.put(members, Vectors.of_rows(widened))
    return result


def _calibration(
    parts: Sequence[FittedModel], key_places: list[Ints[LEVELS]], owner: Ints[LEVELS], targets: int
) -> Calibration | None:
    by_key: dict[int, Calibration] = {}
    for number, (part, places) in enumerate(zip(parts, key_places, strict=True)):
        if part.calibration:
            for key in np.flatnonzero(owner[places] == number):
                by_key[int(places[key])] = part.calibration.of_key(int(key))
    if not by_key:
        return None
    blank = Calibration.blank(targets)
    return Calibration.joined([by_key.get(key, blank) for key in range(len(owner))])
