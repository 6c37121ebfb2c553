"""Gives a study's members new weights or new settings, and makes copies MLPs of their own."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from vmapnets._model.vectors import Vectors
from vmapnets._rules import hashing
from vmapnets._rules.stopping import FINISHED
from vmapnets._scoring.scores import SCORE_COLUMNS
from vmapnets._settings.mlp import CHECKS, check_layers
from vmapnets._settings.mlp_table import Settings
from vmapnets._state.record import Record
from vmapnets._state.state import State
from vmapnets._util import checks
from vmapnets._util.arrays import MEMBERS, Ints, Mask
from vmapnets._util.grouping import combinations, distinct, places

# For each field of MLP, this has the distinct new values and each member's position among them.
Changes = dict[str, tuple[list[Any], Ints[MEMBERS]]]


def checked_changes(given: Mapping[str, Any], members: int) -> Changes:
    """Check the new settings of `train_more`. Each is "same", a value, or one for each member."""
    changes: Changes = {}
    for name, value in given.items():
        if isinstance(value, str) and value == "same":
            continue
        items = checks.items(name, value)
        is_single = len(items) == 1 and not (np.ndim(value) or isinstance(value, Iterator))
        if not is_single and len(items) != members:
            raise ValueError(
                f"{name} must be one value, or one for each of the {members:,} members; "
                f"got {len(items):,}."
            )
        values, codes = distinct([CHECKS[name](name, item) for item in items])
        changes[name] = values, np.broadcast_to(codes, members)
    return changes


def with_settings(record: Record, changes: Changes, continues: Mask[MEMBERS]) -> Record:
    """Give new settings to each configuration that has a member which `continues`.

    This changes `record.state` in place.
    """
    record = _renumbered(record, changes)
    if not changes:
        return record
    roster, progress, table = record.roster, record.state.progress, record.roster.members.copy()
    gets_them = np.isin(table["config"], table["config"][continues])
    values, codes, is_new = dict(roster.settings.values), {}, {}
    for name, (new, which) in changes.items():
        values[name], merged = distinct([*values[name], *new])
        codes[name] = np.where(gets_them, merged[-len(new) :][which], roster.codes(name))
        is_new[name] = continues & (codes[name] != roster.codes(name))
    first, table["settings"] = combinations(table["settings"], *codes.values())
    by_member = {name: codes.get(name, roster.codes(name)) for name in values}
    settings = Settings(values, by_member).take(first)
    for row in settings.combinations(["network", "dropout"])[0]:
        check_layers(settings.mlp(row))
    # New settings get a new chance, and another batch size starts an interrupted epoch again.
    progress["stale"][np.any(list(is_new.values()), axis=0)] = 0
    for name in ("batch", "loss_sum", "weight_sum") if "batch_size" in is_new else ():
        progress[name][is_new["batch_size"]] = 0
    return replace(record, roster=replace(roster, settings=settings, members=table))


def with_weights(record: Record, weights: Vectors) -> Record:
    """Return members that start again from these weights. Those without any stay failed."""
    state, has_weights = State.fresh(len(weights), len(SCORE_COLUMNS)), weights.lengths > 0
    state.status[:] = np.where(has_weights, FINISHED, record.state.status)
    renewed = replace(
        with_a_past(record) if record.state.progress["updates"].any() else record,
        state=replace(state, weights=weights),
        options=record.options._replace(keep="all"),
        epochs=np.zeros_like(record.epochs),
    )
    return _renumbered(renewed, {})


def with_a_past(record: Record) -> Record:
    """Mark that the members' settings no longer say how they were trained."""
    table = record.roster.members.copy()
    table["past"] = np.maximum(table["past"], 1)
    return replace(record, roster=replace(record.roster, members=table))


def _renumbered(record: Record, changes: Changes) -> Record:
    """Number the MLPs and the configurations anew, if there are copies or new settings.

    A configuration parts where its MLPs are different copies or get different values. It never
    merges with another, whose past differs. An MLP keeps all its keys, targets and folds together.
    """
    roster, table = record.roster, record.roster.members.copy()
    original = combinations(table["mlp"], roster.problem, table["fold"])[1]
    copy = places(original, np.arange(len(table)))  # This is 0 for a member's first appearance.
    if not (changes or copy.any()):
        return record
    leaders, mlp = combinations(table["mlp"], copy)
    request = combinations(copy, *(which for _, which in changes.values()))[1]
    # An MLP whose members get different values is told by a hash of which member gets which.
    is_mixed = np.bincount(mlp, request != request[leaders][mlp]) > 0
    by_place = combinations(roster.problem, table["fold"], request)[1].astype(np.uint32)
    mixture = combinations(np.bincount(mlp, hashing.mix(by_place)).astype(np.int64))[1]
    request = np.where(is_mixed[mlp], -1 - mixture[mlp], request)
    table["mlp"] = mlp
    table["config"] = combinations(table["config"], request)[1]
    table["past"] = 1 + table["config"]
    options = record.options._replace(paired=record.options.paired and not copy.any())
    return replace(record, roster=replace(roster, members=table), options=options)
