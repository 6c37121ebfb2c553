"""Joins the Records of several Studies, as if their MLPs had been in one call."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from vmapnets._data.dataset import Table
from vmapnets._data.encode import unions
from vmapnets._data.read.inputs import Inputs
from vmapnets._data.splits import TEST, TRAIN, VALIDATION, spaced
from vmapnets._model.custom.identity import may_match, saved_scorer
from vmapnets._model.roster import Roster
from vmapnets._model.vectors import Vectors
from vmapnets._operations.joining.scalings import joined_scaling
from vmapnets._operations.joining.shared import are_same_labels, joined_roster, same, united_schema
from vmapnets._rules.stopping import DIVERGED, NO_DATA, PRUNED
from vmapnets._settings.functions import SavedFunction
from vmapnets._settings.options import Keep, RunOptions, StudyOptions
from vmapnets._state import seen_rows
from vmapnets._state.record import HeldOut, Record, most_rows
from vmapnets._state.state import State
from vmapnets._util import checks
from vmapnets._util.arrays import (
    COLUMNS,
    MEMBERS,
    Ints,
    N,
)
from vmapnets._util.grouping import combinations, groups, offsets


def join_studies(records: Sequence[Record]) -> Record:
    first = records[0]
    schema = united_schema([record.roster.schema for record in records])
    options = _options(records)
    for record in records[1:]:
        _require_same_rows(first, record)
    of_x, of_columns = _checksums(records, schema.inputs)
    scaling, rosters = joined_scaling(records, schema.inputs)
    roster = joined_roster(rosters, schema, scaling)
    splits = first.splits.repeated(len(scaling.x_mean) // len(first.splits.originals))
    of_rows = max((record.splits.groups for record in _with_means(records) or records), key=len)
    first_rows = max((record.splits.first_rows for record in records), key=len)
    most = _most_held_out(records, roster, options)
    state = State.joined([replace(r.state, held_out=_thinned(r, most)) for r in records])
    if options.keep != "all" and any(record.options.keep != options.keep for record in records):
        state.shed(options.keep)
    scorers = [record.scorer for record in records]
    epochs = np.concatenate([record.epochs for record in records])
    _require_same_epochs(roster, state, epochs[:, 1])
    if repeated := sum(_count_distinct(r.roster) for r in records) - _count_distinct(roster):
        checks.warn(
            f"Some members ({repeated:,}) repeat an MLP and its seed from another Study, "
            "and count twice in means and ensembles. Give a second round other seeds."
        )
    joined = replace(
        first,
        roster=roster,
        splits=replace(splits, groups=of_rows, first_rows=first_rows),
        state=state,
        options=options,
        validation_data=_validation_data(records, schema.inputs),
        held_out=_held_out(max(records, key=lambda record: record.held_out.most), most),
        checksums=(of_x, first.checksums[1]),
        column_checksums=of_columns,
        epochs=epochs,
        seen=seen_rows.united([record.seen for record in records]),
        run=_run_options([record.run for record in records]),
        scorer=next((s for s in scorers if not isinstance(s, SavedFunction)), first.scorer),
    )
    return _reassembled(joined, records)


def _with_means(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if record.roster.scaling.level_means.size]


def _share_inner_folds(records: Sequence[Record]) -> bool:
    """The groups decide which target means a training row reads, and a study has one list."""
    lists = [combinations(record.splits.groups)[1] for record in _with_means(records)]
    return all(np.array_equal(own, lists[0]) for own in lists)


def _reassembled(joined: Record, records: Sequence[Record]) -> Record:
    """Give the pieces of a Study that was cut by key, target or fold its MLPs and its order."""
    members, sizes = joined.roster.members, [len(record.roster) for record in records]
    is_paired = np.repeat([record.options.paired for record in records], sizes)
    same_mlp = np.where(
        is_paired, -1, combinations(members["config"], joined.roster.codes("seed"))[1]
    )
    mlp = np.concatenate([record.roster.members["mlp"] for record in records])
    place = mlp, members["key"], members["target"], members["fold"]
    whole = _wholes(sizes, mlp, same_mlp, combinations(*place)[1])
    if whole.max() + 1 == len(records):
        return joined
    is_cut, whole = (np.bincount(whole)[whole] > 1).repeat(sizes), whole.repeat(sizes)
    result = joined.take(order := np.lexsort((*(column * is_cut for column in place[::-1]), whole)))
    paired, members = bool(is_paired.all() and not whole.any()), result.roster.members
    members["mlp"] = combinations(whole[order], mlp[order])[1]
    members["config"] = 0 if paired else combinations(members["config"])[1]
    return replace(result, options=result.options._replace(paired=paired))


def _wholes(
    sizes: list[int], mlp: Ints[MEMBERS], same_mlp: Ints[MEMBERS], place: Ints[MEMBERS]
) -> Ints[N]:
    """Give a number to each part. Parts that share MLPs, but no member's `place`, share one."""
    wholes: list[tuple[dict[int, int], set[int]]] = []
    found = []
    for own in map(slice, offsets(np.array(sizes)), np.cumsum(sizes)):
        mlps = dict(zip(mlp[own].tolist(), same_mlp[own].tolist(), strict=True))
        places = set(place[own].tolist())
        for number, (known, taken) in enumerate([*wholes, (mlps, set[int]())]):
            shared = [known[n] == mlps[n] for n in mlps.keys() & known.keys()]
            if number == len(wholes):
                wholes.append((mlps, places))
            elif shared and all(shared) and places.isdisjoint(taken):
                known |= mlps
                taken |= places
                break
        found.append(number)
    return np.array(found)


def _count_distinct(roster: Roster) -> int:
    """Count the members that differ in their configuration, seed, problem or fold."""
    config, fold = roster.members["config"], roster.members["fold"]
    return len(combinations(config, roster.codes("seed"), roster.problem, fold)[0])


def _options(records: Sequence[Record]) -> StudyOptions:
    options = [record.options for record in records]
    same("cv", [f"{each.folds} folds" if each.cv else None for each in options])
    same("independent", [each.independent for each in options])
    same("standardize", [each.standardize for each in options])
    same("metric", [saved_scorer(r.scorer).name if r.scorer else r.options.metric for r in records])
    scorers = [saved_scorer(record.scorer) for record in records if record.scorer]
    if not all(may_match(s.digest, scorers[0].digest) for s in scorers):  # Lambdas share a name.
        raise ValueError(f"their metric {options[0].metric!r} differs in its code")
    if len({record.pretrained and record.pretrained.checksum() for record in records}) > 1:
        raise ValueError("they did not start from the same init")
    keep = max((each.keep for each in options), key=get_args(Keep).index)
    if keep == "all" and not _share_inner_folds(records):
        keep = "weights"
        checks.warn(
            "The target means of these Studies were fitted with different groups, or by an earlier "
            "release, which ignored groups there. So the joined Study cannot continue training, "
            "and keeps only what keep='weights' does."
        )
    return options[0]._replace(keep=keep, paired=options[0].paired and len(options) == 1)


def _require_same_epochs(roster: Roster, state: State, last_epoch: Ints[MEMBERS]) -> None:
    """A configuration's mean must not mix members from before and after `train_more`."""
    members = np.flatnonzero(~np.isin(state.status, (DIVERGED, NO_DATA, PRUNED)))
    first, entry = combinations(roster.problem[members], roster.members["config"][members])
    own, expected = last_epoch[members], last_epoch[members[first]][entry]
    for at in np.flatnonzero(own != expected)[:1]:
        mlp = roster.mlp(members[at])
        raise ValueError(
            f"after train_more, {mlp!r} has {expected[at]} epochs in one and {own[at]} in another. "
            "Train the other on as far, or leave that configuration out of one"
        )


def _require_same_rows(first: Record, other: Record) -> None:
    """Compare all the data and the splits, except for X, which `_checksums` compares."""
    parts = (record.checksums[1].split() for record in (first, other))
    for name, one, another in zip(("y", "sample_weight", "per"), *parts, strict=True):
        if one != another:
            raise ValueError(f"their {name} differs")
    if not are_same_labels(first.roster.schema.keys, other.roster.schema.keys):
        raise ValueError("their per differs")
    if (first.validation_data is None) != (other.validation_data is None):
        raise ValueError("only some were given validation=(X_val, y_val)")
    for name, part in (("test", TEST), ("validation", VALIDATION), ("training", TRAIN)):
        counts = first.splits.originals.count[:, part], other.splits.originals.count[:, part]
        rows = first.splits.all_of(part), other.splits.all_of(part)
        if not (np.array_equal(*counts) and np.array_equal(*rows)):
            raise ValueError(f"their {name} rows differ, by cv, validation, groups or split_seed")


def _checksums(records: Sequence[Record], inputs: Inputs) -> tuple[str, Ints[COLUMNS]]:
    """Return the joined checksums of X and its columns. A frame's cover only the columns read."""
    for record in records:
        own = record.roster.schema.inputs
        if own.names != inputs.names:
            raise ValueError("the columns of their X are in another order")
        for j in unions.columns_read(own):
            if not are_same_labels(own.levels[j], inputs.levels[j]):
                raise ValueError(f"their X differs in the column {inputs.column_name(j)!r}")
    wholes = {record.checksums[0] for record in records}
    if len(wholes) == 1 and "" not in wholes:
        return wholes.pop(), max((record.column_checksums for record in records), key=len)
    if not all(len(record.column_checksums) for record in records):
        raise ValueError("their X differs, in its values, its dtype or the columns that were read")
    of_columns = np.max([record.column_checksums for record in records], axis=0)
    whole = ""
    for record in records:
        read, sums = unions.columns_read(record.roster.schema.inputs), record.column_checksums
        if len(changed := read[sums[read] != of_columns[read]]):
            names = checks.some(map(inputs.column_name, changed))
            raise ValueError(f"their X differs in the column {names}")
        if np.array_equal(sums, of_columns):
            whole = whole or record.checksums[0]
    return whole, of_columns


def _validation_data(records: Sequence[Record], inputs: Inputs) -> Table | None:
    if (first := records[0].validation_data) is None:
        return None
    x, is_filled = first.x.copy(), np.zeros(inputs.width, bool)
    for record in records:
        assert record.validation_data
        own, read = record.validation_data, unions.columns_read(record.roster.schema.inputs)
        shared = read[is_filled[read]]
        pairs = (own.y, first.y), (own.x[:, shared], x[:, shared])
        if not all(np.array_equal(*pair, equal_nan=True) for pair in pairs):
            raise ValueError("their validation=(X_val, y_val) differs")
        x[:, read], is_filled[read] = own.x[:, read], True
    return Table(x, first.y, None)


def _most_held_out(records: Sequence[Record], roster: Roster, options: StudyOptions) -> int:
    """Keep as many held-out rows as one call would, unless the studies share fewer."""
    part = records[0].held_out.part
    longest = records[0].splits.count[:, part].max()
    wanted = most_rows(roster, options, part) if len(roster) else 0
    kept = [record.held_out.most for record in records if record.held_out.most]
    if not (wanted and kept):
        return 0
    # Evenly spaced rows are among any multiple of as many, but the first release kept other counts.
    common = math.gcd(*(most for most in kept if most < longest))
    if common % wanted == 0:
        return wanted
    if 2 * common < min(kept):
        checks.warn(
            f"These studies kept predictions for different held-out rows, and share {common}. "
            "A greedy ensemble of the joined study is chosen on those alone."
        )
    return common


def _kept_rows(count: int, before: int, now: int) -> Ints:
    """Return the positions of the rows that are kept `now` among those that were kept `before`."""
    return np.searchsorted(spaced(count, before), spaced(count, now))


def _thinned(record: Record, most: int) -> Vectors:
    """Return the members' held-out outputs on at most `most` rows."""
    outputs, held = record.state.held_out, record.held_out
    counts = record.splits.count[record.roster.members["split"], held.part]
    members = np.flatnonzero((outputs.lengths > 0) & (np.minimum(counts, held.most) > most))
    result = outputs.take(np.arange(len(outputs)))
    for group in groups(counts[members], outputs.lengths[members]):
        own, count = members[group], counts[members[group[0]]]
        by_row = outputs.take(own).matrix().reshape(len(own), -1, min(count, held.most))
        kept = by_row[:, :, _kept_rows(count, held.most, most)]
        result.put(own, Vectors.of_rows(kept.reshape(len(own), kept[0].size)))
    return result


def _held_out(record: Record, most: int) -> HeldOut:
    held = record.held_out
    counts = record.splits.originals.count[:, held.part]
    starts = offsets(np.minimum(counts, held.most))
    each = zip(starts, counts, strict=True)
    rows = np.concatenate([start + _kept_rows(count, held.most, most) for start, count in each])
    return HeldOut(held.part, most, held.y[rows], held.weight[rows])


def _run_options(runs: Sequence[RunOptions]) -> RunOptions:
    """Take the last call's options. One study's engine may not suit the members of another."""
    if all((run.engine, run.device) == (runs[-1].engine, runs[-1].device) for run in runs):
        return runs[-1]
    return runs[-1]._replace(engine="auto")
