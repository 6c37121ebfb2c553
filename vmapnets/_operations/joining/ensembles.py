"""Joins fitted models into one Ensemble: Nets into their mean, or keyed Ensembles by their keys."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vmapnets._data.encode import unions
from vmapnets._data.encode.scaling import NO_INPUT, Scaling
from vmapnets._data.read import labels
from vmapnets._data.read.inputs import is_flag
from vmapnets._model.architecture import CustomArchitecture
from vmapnets._model.custom.identity import reconciled
from vmapnets._model.fitted import Calibration, FittedModel
from vmapnets._model.roster import Roster
from vmapnets._model.vectors import Vectors
from vmapnets._operations.joining.scalings import stacked
from vmapnets._operations.joining.shared import joined_roster, same, united_schema
from vmapnets._util import checks
from vmapnets._util.arrays import (
    LEVELS,
    MEMBERS,
    Data,
    Floats,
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
        weights.append(_widened(part.weights.take(members), old, new, np.arange(len(new))))
        shares.append(part.shares[members])
        new.members["key"] = places[old.members["key"]]
        new.members["split"] += splits
        splits += len(scaling.x_mean)
        rosters.append(new)
    roster = joined_roster(rosters, schema, stacked([roster.scaling for roster in rosters]))
    calibration = _calibration(parts, key_places, owner, schema.targets.width)
    model = FittedModel(roster, Vectors.joined(weights).copy(), np.concatenate(shares), calibration)
    return model, [keys[owner == number] for number in range(len(parts))]


def join_nets(nets: Sequence[FittedModel], weights: Data | None) -> FittedModel:
    """Return the weighted mean of these Nets. Each keeps its own inputs and its own scaling."""
    if not nets:
        raise ValueError("An Ensemble needs at least one Net; got none.")
    if failed := [place for place, net in enumerate(nets) if not net.weights.lengths[0]]:
        raise ValueError(
            f"The Nets at the positions {checks.some(failed)} have no weights: they diverged, or "
            "had no rows to train on. Leave them out."
        )
    shares = _checked_shares(weights, len(nets))
    try:
        roster, vectors = _one_roster(reconciled([net.roster for net in nets]), nets)
    except ValueError as difference:
        raise ValueError(
            f"These Nets cannot make an Ensemble: {str(difference).rstrip('.')}."
        ) from None
    return FittedModel(roster, vectors, shares)


def _checked_shares(weights: Data | None, count: int) -> Floats[MEMBERS]:
    given = [1] * count if weights is None else checks.items("weights", weights)
    shares = np.array([checks.number("Each of weights", weight) for weight in given])
    if len(shares) != count or not shares.any():
        raise ValueError(
            f"weights must have a number for each of the {count:,} Nets, and not only zeros; "
            f"got {len(shares):,}: {checks.some(shares)}."
        )
    return (shares := shares / shares.max()) / shares.sum()


def _one_roster(rosters: list[Roster], nets: Sequence[FittedModel]) -> tuple[Roster, Vectors]:
    """List the Nets over the union of their inputs. Those that have one scaling share a split."""
    names = {tuple(r.schema.targets.names or ()) for r in rosters if r.schema.per_target} - {()}
    same("target", [own[0] for own in names])
    schema = united_schema([replace(roster.schema, per_target=False) for roster in rosters])
    splits: dict[bytes, tuple[int, Scaling]] = {}
    moved = []
    for old in rosters:
        scaling = unions.rescaled(old.scaling, old.schema.inputs, schema.inputs, schema.targets)
        own = np.isin(
            np.arange(len(schema.inputs.level)), unions.places(old.schema.inputs, schema.inputs)
        )
        scaling.x_fill[:, is_flag(schema.inputs.level) & ~own] = NO_INPUT
        content = b"".join(array.tobytes() for array in vars(scaling).values())
        members = old.members.copy()
        members["split"] = splits.setdefault(content, (len(splits), scaling))[0]
        moved.append(replace(old, members=members))
    roster = joined_roster(moved, schema, stacked([scaling for _, scaling in splits.values()]))
    each = zip(nets, rosters, np.arange(len(nets))[:, None], strict=True)
    vectors = Vectors.joined(_widened(net.weights, old, roster, at) for net, old, at in each)
    return roster, vectors.copy()


def _widened(weights: Vectors, old: Roster, new: Roster, at: Ints[MEMBERS]) -> Vectors:
    """Rearrange the weights for the inputs that the members have `at` these places of `new`.

    An input that only other parts had, such as one of their levels, gets weights of zero.
    """
    selection = new.selection[at]
    places = unions.places(old.schema.inputs, new.schema.inputs)
    result = Vectors.empty(len(old))
    for members in groups(old.selection, selection, old.architecture):
        first = members[0]
        before, after = old.selections[old.selection[first]], new.selections[selection[first]]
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
                "have other levels or missing values, or another order. Train them with init= one "
                "of the others"
            )
        if is_read.any():
            inputs = old.schema.inputs
            name = inputs.column_name(inputs.source[lost[is_read.any(axis=0)][0]])
            raise ValueError(
                f"they would encode the column {name!r} differently, by its place or by its number "
                "of levels. Train them with init= a network of the others"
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
