"""Gives a study's members new weights or new settings, and makes copies MLPs of their own."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from vmapnets._model.vectors import Vectors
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


def with_settings(record: Record, changes: Changes, members: Mask[MEMBERS]) -> Record:
    """Give these members their new settings. This changes `record.state` in place.

    Configurations may part, but never merge, since their members have had different pasts.
    """
    if not changes:
        return with_own_mlps(record)
    roster, progress = record.roster, record.state.progress
    values, codes, is_new = dict(roster.settings.values), {}, {}
    for name, (new, which) in changes.items():
        values[name], merged = distinct([*values[name], *new])
        codes[name] = np.where(members, merged[len(merged) - len(new) + which], roster.codes(name))
        is_new[name] = codes[name] != roster.codes(name)
    table = roster.members.copy()
    first, table["settings"] = combinations(table["settings"], *codes.values())
    table["config"] = combinations(table["config"], *codes.values())[1]
    everyone = {name: codes.get(name, roster.codes(name)) for name in values}
    settings = Settings(values, everyone).take(first)
    for row in settings.combinations(["network", "dropout"])[0]:
        check_layers(settings.mlp(row))
    # New settings get a new chance, and another batch size starts an interrupted epoch again.
    progress["stale"][np.any(list(is_new.values()), axis=0)] = 0
    for name in ("batch", "loss_sum", "weight_sum") if "batch_size" in is_new else ():
        progress[name][is_new["batch_size"]] = 0
    roster = replace(roster, settings=settings, members=table)
    return with_own_mlps(replace(record, roster=roster), always=True)


def with_own_mlps(record: Record, always: bool = False) -> Record:
    """Number the MLPs anew, in their order here, if some members are copies of others."""
    roster, table = record.roster, record.roster.members.copy()
    first, original = combinations(table["mlp"], roster.problem, table["fold"])
    if len(first) == len(table) and not always:
        return record
    table["mlp"] = combinations(table["mlp"], places(original, np.arange(len(table))))[1]
    paired = record.options.paired and len(first) == len(table)
    if record.options.paired:  # Copies of a key's MLP now compete as any configurations do.
        table["config"] = 0 if paired else roster.settings.configurations()[table["settings"]]
    options = record.options._replace(paired=paired)
    return replace(record, roster=replace(roster, members=table), options=options)


def with_weights(record: Record, weights: Vectors) -> Record:
    """Return members that have these weights and no past. Those without weights stay failed."""
    state, has_weights = State.fresh(len(weights), len(SCORE_COLUMNS)), weights.lengths > 0
    state.status[:] = np.where(has_weights, FINISHED, record.state.status)
    state = replace(state, weights=weights)
    options, epochs = record.options._replace(keep="all"), np.zeros_like(record.epochs)
    return with_own_mlps(replace(record, state=state, options=options, epochs=epochs))
