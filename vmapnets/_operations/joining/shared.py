"""Compares and unites the schemas and the members of the parts that are joined."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vmapnets._data.dataset import Schema
from vmapnets._data.encode import unions
from vmapnets._data.encode.scaling import Scaling
from vmapnets._data.read import labels
from vmapnets._data.read.targets import Targets
from vmapnets._model.roster import Roster
from vmapnets._settings.losses import Quantiles
from vmapnets._settings.mlp_table import Settings
from vmapnets._util.arrays import (
    LEVELS,
    Values,
)
from vmapnets._util.checks import some
from vmapnets._util.grouping import combinations


def same(what: str, values: Sequence[object]) -> None:
    for value in values:
        if value != values[0]:
            raise ValueError(f"their {what} differs, {values[0]!r} against {value!r}")


def are_same_labels(one: Values[LEVELS] | None, other: Values[LEVELS] | None) -> bool:
    if one is None or other is None:
        return one is other
    return np.array_equal(labels.positions(one, other), np.arange(len(one)))


def require_same_targets(targets: Sequence[Targets]) -> None:
    first = targets[0]
    same("task", [each.task for each in targets])
    same("shape of a row of y", [() if each.flat else (each.width,) for each in targets])
    same("naming of y's columns", [each.width > 1 and each.labels.tolist() for each in targets])
    for each in targets:
        for one, other in zip(first.levels, each.levels, strict=True):
            if not are_same_labels(one, other):
                raise ValueError(f"their classes differ, {some(one, 10)} against {some(other, 10)}")


def united_schema(schemas: Sequence[Schema]) -> Schema:
    """Return a schema that has the inputs of them all, and the keys of the first."""
    require_same_targets([schema.targets for schema in schemas])
    same("per_target", [schema.per_target for schema in schemas])
    if len({schema.keys is None for schema in schemas}) > 1:
        raise ValueError("only some were trained with per")
    return replace(schemas[0], inputs=unions.united([schema.inputs for schema in schemas]))


def joined_roster(rosters: Sequence[Roster], schema: Schema, scaling: Scaling) -> Roster:
    """List the members of one roster after another. Their keys and splits stay as they are."""
    tables, parts, mlps, rows = [], [], 0, 0
    for roster in rosters:
        members = roster.members.copy()
        numbers, members["mlp"] = np.unique(members["mlp"], return_inverse=True)
        used, members["settings"] = np.unique(members["settings"], return_inverse=True)
        members["mlp"] += mlps
        members["settings"] += rows
        mlps, rows = mlps + len(numbers), rows + len(used)
        tables.append(members)
        parts.append(roster.settings.take(used))
    settings, members = Settings.joined(parts), np.concatenate(tables)
    losses = settings.values["loss"]
    if len(losses) > 1 and any(isinstance(loss, Quantiles) for loss in losses):
        raise ValueError(f"Quantiles go with no other loss or levels, and they have {some(losses)}")
    config = settings.configurations()[members["settings"]]
    if members["past"].any():  # Such a configuration stays whole, even if its settings vary.
        part = np.arange(len(tables)).repeat(list(map(len, tables)))
        first, own = combinations(part, members["config"])
        config = np.where(members["past"] > 0, config[first][own], config)
        config = combinations(config, members["past"])[1]
    members["config"] = config
    (roster := Roster(schema, settings, scaling, members)).check_losses()
    return roster
