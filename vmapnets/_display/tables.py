"""Builds the pandas tables of a study, and reads the masks that users make from them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from vmapnets._data.read.labels import objects
from vmapnets._model.custom.identity import CUSTOM_FIELDS
from vmapnets._model.roster import Roster
from vmapnets._rules.stopping import STATUSES
from vmapnets._scoring.pooling import pooled_means, pooled_measures
from vmapnets._scoring.ranking import Leaderboard, default_column, measures
from vmapnets._settings.functions import SavedNetwork, function_name
from vmapnets._settings.losses import has_own_outputs
from vmapnets._settings.mlp import FIELDS, LAYER_FIELDS
from vmapnets._settings.network import Network
from vmapnets._state.record import Record
from vmapnets._state.state import SCORED_PARTS
from vmapnets._util.arrays import ENTRIES, MEMBERS, Data, Ints, Mask, Values
from vmapnets._util.grouping import distinct, group_means, group_stds

if TYPE_CHECKING:
    import pandas as pd

_SHOWN_ON_EACH_SIDE = 3  # pandas shows about so many columns on a screen of 80 characters.


def frame(columns: Mapping[str, Data]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(columns)


def _frame_of_settings(columns: Mapping[str, Data], roster: Roster) -> "pd.DataFrame":
    from vmapnets._display.parquet import is_mixed, writable_frame

    schema = roster.schema
    lists = *roster.settings.values.values(), schema.targets.names, schema.keys
    has_mixed = any(is_mixed(values) for values in lists if values is not None)
    return writable_frame(columns) if has_mixed else frame(columns)


def member_table(record: Record) -> "pd.DataFrame":
    roster, state, results = record.roster, record.state, measures(record)
    columns = {name: roster.members[name].astype(np.int64) for name in ("mlp", "config")}
    columns |= field_columns(roster) | problem_columns(roster)
    if record.options.cv:
        columns["fold"] = roster.members["fold"].astype(np.int64)
    if record.options.independent:
        columns["member_seed"] = roster.members["seed"].copy()
    columns["status"] = np.array(STATUSES, object)[state.status]
    columns |= {name: results.pop(name) for name in ("epochs_run", "best_epoch")}
    for name, texts in (("engine", state.engine), ("device", state.device)):
        columns[name] = np.where(texts == "", np.array(None), texts)
    ordered = _in_reading_order(columns | results, roster, ["status", default_column(record)])
    return _frame_of_settings(ordered, roster)


def summary_table(
    record: Record, leaderboard: Leaderboard, **more: Values[ENTRIES]
) -> "pd.DataFrame":
    entry, leaders = leaderboard.entry, record.roster.take(leaderboard.first)
    columns: dict[str, Values[ENTRIES]] = {"config": leaders.members["config"].astype(np.int64)}
    is_pooled, means = leaderboard.is_pooled, partial(group_means, entry)
    if is_pooled:
        means = partial(pooled_means, record.roster, entry)
    columns |= ({} if is_pooled else problem_columns(leaders)) | field_columns(leaders)
    del columns["seed"]
    columns |= {"members": np.bincount(entry), "failures": leaderboard.failures}
    for name, values in (pooled_measures if is_pooled else measures)(record).items():
        columns[name] = means(values.astype(float))
        if name not in ("epochs_run", "best_epoch"):
            columns[f"{name}_std"] = group_stds(entry, values)
    order = np.lexsort((leaderboard.place, leaders.problem * (not is_pooled)))
    last = [*more, leaderboard.by or default_column(record)]
    columns = _in_reading_order(columns | more, leaders, last)
    table = _frame_of_settings({name: own[order] for name, own in columns.items()}, leaders)
    table.attrs["rows"] = "configurations"  # pandas copies this to masks, for `member_mask`.
    return table


def _in_reading_order(
    columns: dict[str, Values], roster: Roster, last: list[str]
) -> dict[str, Values]:
    """Put what varies first, the score that ranks `last`, and constant settings in the middle.

    On a narrow screen, pandas shows as many columns from the left as from the right. A slice of a
    study has all of its settings, and so keeps its order.
    """
    varied = (name for name in FIELDS if len(roster.settings.values[name]) > 1)
    first = [n for n in ("key", "target", *varied, "fold") if n in columns and n not in last]
    last = [name for name in last if name in columns]
    constant = [name for name in columns if name in FIELDS and name not in (*first, *last)]
    others = [name for name in columns if name not in (*first, *last, *constant)]
    # Those of many varied fields that do not fit on the left go just before the score.
    fit = max(_SHOWN_ON_EACH_SIDE, len(first) // 2 + 1)
    scores = [name for name in others if name.partition("_")[0] in SCORED_PARTS]
    left = [*first[:fit], *(name for name in others if name not in scores)]
    right = [*scores, *last[:-1], *first[fit:], *last[-1:]]
    return {name: columns[name] for name in (*left, *constant, *right)}


def member_mask(mask: Any, members: int) -> Mask[MEMBERS]:
    """Return the mask in the order of the members, even if it was made from a sorted table."""
    values = np.asarray(mask)
    is_of_summary = getattr(mask, "attrs", {}).get("rows") == "configurations"
    if len(values) != members or is_of_summary:
        got = "one made from summary()" if is_of_summary else f"{len(values):,}"
        raise IndexError(
            f"A mask must have a value for each of the {members:,} members, as one made from "
            f"table() has; got {got}. For rows of summary(), use "
            "study.table()['config'].isin(rows['config']). For an array with a value for each MLP, "
            "use values[study.table()['mlp']]."
        )
    if hasattr(mask, "sort_index") and set(mask.index) == set(range(members)):
        return np.asarray(mask.sort_index())
    return values


def field_columns(roster: Roster) -> dict[str, Values[MEMBERS]]:
    """Return a column for each field of MLP. Those that a member's Network replaces are empty."""
    columns, is_custom = {}, roster.field("network", bool)
    for name in FIELDS:
        values = roster.settings.values[name]
        values = _with_names(values) if name in CUSTOM_FIELDS else values
        is_numeric = all(isinstance(value, int | float) for value in values)
        levels = np.array(values) if is_numeric else objects(values)
        columns[name] = levels[roster.codes(name)]
        if name in LAYER_FIELDS and is_custom.any():
            columns[name][is_custom] = np.nan if is_numeric else None
    return columns


def _with_names(values: list[Any]) -> list[object]:
    """Replace functions by their names. A second Network or Loss of a name is "name (2)"."""
    shown, counts = [], Counter[str]()
    for value in values:
        if isinstance(value, Network | SavedNetwork) or has_own_outputs(value):
            counts[name := str(value.name)] += 1
            value = name if counts[name] == 1 else f"{name} ({counts[name]})"
        elif callable(value):
            value = function_name(value)
        shown.append(value)
    return shown


def problem_columns(roster: Roster) -> dict[str, Values[MEMBERS]]:
    """Return the columns "key" and "target", each only if members are trained per key or target."""
    schema, columns = roster.schema, {}
    if schema.keys is not None:
        columns["key"] = schema.keys[roster.members["key"]]
    if schema.per_target:
        columns["target"] = schema.targets.labels[roster.members["target"]]
    return columns


def natural_levels(column: Iterable[object]) -> tuple[list[object], Ints[MEMBERS]]:
    """Return the distinct values in a natural order, and each row's position among them."""
    listed = column.tolist() if isinstance(column, np.ndarray) else list(column)
    values, codes = distinct([None if value != value else value for value in listed])

    def rank(position: int) -> tuple[Any, ...]:
        value = values[position]
        if isinstance(value, tuple) and all(map(is_number, value)):
            return 0, len(value), value
        return (1, value) if is_number(value) else (2, str(value))

    order = sorted(range(len(values)), key=rank)
    return [values[position] for position in order], np.argsort(order)[codes]


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and value == value
