"""Joins the Records of several Studies, or the models of several keyed Ensembles, for `concat`.

A ValueError from here is a clause that names a difference, which `concat` puts in a sentence.
"""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import get_args

import numpy as np

from vmapnets._data.dataset import Schema, Table
from vmapnets._data.encode import unions
from vmapnets._data.encode.scaling import Scaling, take_scaling
from vmapnets._data.read import labels
from vmapnets._data.read.inputs import Inputs
from vmapnets._data.read.targets import Targets
from vmapnets._data.splits import TEST, TRAIN, VALIDATION, spaced
from vmapnets._model.architecture import CustomArchitecture
from vmapnets._model.custom.identity import may_match, saved_scorer
from vmapnets._model.fitted import Calibration, FittedModel
from vmapnets._model.roster import Roster
from vmapnets._model.vectors import Vectors
from vmapnets._rules.stopping import DIVERGED, NO_DATA, PRUNED
from vmapnets._settings.functions import SavedFunction
from vmapnets._settings.losses import Quantiles
from vmapnets._settings.mlp_table import Settings
from vmapnets._settings.options import Keep, RunOptions, StudyOptions
from vmapnets._state import seen_rows
from vmapnets._state.record import HeldOut, Record, most_rows
from vmapnets._state.state import State
from vmapnets._util import checks
from vmapnets._util.arrays import (
    COLUMNS,
    INPUTS,
    LEVELS,
    MEMBERS,
    Floats,
    Ints,
    Mask,
    N,
    Values,
)
from vmapnets._util.checks import some
from vmapnets._util.grouping import combinations, groups, offsets

# Two machines may round the scaling of the same rows apart by this many standard deviations.
_ROUNDING = 1e-7


def join_studies(records: Sequence[Record]) -> Record:
    first = records[0]
    schema = united_schema([record.roster.schema for record in records])
    options = _options(records)
    for record in records[1:]:
        _require_same_rows(first, record)
    of_x, of_columns = _checksums(records, schema.inputs)
    scaling, rosters = _scaling(records, schema.inputs)
    roster = joined_roster(rosters, schema, scaling)
    splits = first.splits.repeated(len(scaling.x_mean) // len(first.splits.originals))
    of_rows = max((record.splits.groups for record in _with_means(records) or records), key=len)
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
        splits=replace(splits, groups=of_rows),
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
            "release, which ignored groups there. So the joined Study cannot train on, and keeps "
            "only what keep='weights' does."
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


def _scaling(records: Sequence[Record], inputs: Inputs) -> tuple[Scaling, list[Roster]]:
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
            members["split"][copy == number] = _merge(copies, own[number], has) * originals
        members["split"] += original
        rosters.append(replace(record.roster, members=members))
    if not copies:
        raise ValueError("they have no members")
    return _stacked([scaling for scaling, _ in copies]), rosters


def _merge(copies: list[tuple[Scaling, Mask[INPUTS]]], own: Scaling, has: Mask[INPUTS]) -> int:
    """Merge a scaling of the inputs `has` into a copy that agrees, or add it. Return its place."""
    for number, (merged, known) in enumerate(copies):
        if _same_x(merged, own, has & known) and _same_y(merged, own):
            for name in unions.X_NAMES:
                getattr(merged, name)[:, has & ~known] = getattr(own, name)[:, has & ~known]
            for name in ("level_means", "level_units"):  # They are zero where a study has none.
                array = getattr(merged, name)
                np.copyto(array, getattr(own, name), where=array == 0)
            known |= has
            return number
    copies.append((own, has.copy()))
    return len(copies) - 1


def _stacked(scalings: Sequence[Scaling]) -> Scaling:
    names = (field.name for field in fields(Scaling))
    return Scaling(*(np.concatenate([getattr(own, name) for own in scalings]) for name in names))


def _same_x(one: Scaling, other: Scaling, inputs: Mask[INPUTS]) -> bool:
    pairs = ((getattr(one, n)[:, inputs], getattr(other, n)[:, inputs]) for n in unions.X_NAMES[:3])
    return all(_are_close(*pair, one.x_scale[:, inputs]) for pair in pairs)


def _same_y(one: Scaling, other: Scaling) -> bool:
    both = (one.level_means != 0) & (other.level_means != 0)
    return (
        _are_close(one.y_scale, other.y_scale, one.y_scale)
        and _are_close(one.y_mean, other.y_mean, one.y_scale)
        and np.allclose(one.level_means[both], other.level_means[both], atol=1e-5)
    )


def _are_close(one: Floats, other: Floats, scale: Floats) -> bool:
    return np.allclose(one, other, rtol=1e-12, atol=_ROUNDING * np.nan_to_num(scale, posinf=1.0))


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
    roster = joined_roster(rosters, schema, _stacked([roster.scaling for roster in rosters]))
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
    members["config"] = settings.configurations()[members["settings"]]
    return Roster(schema, settings, scaling, members)
