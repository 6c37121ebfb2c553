"""Measures how far each configuration is behind the best of its problem, with a standard error.

The error comes from the seeds and from the rows. Folds show the rows' share. Without folds all
seeds are scored on the same rows, so a jackknife takes their scores again from the kept outputs,
each time without one part of those rows. An entry is one configuration on one problem.
"""

import numpy as np

from vmapnets._data.splits import TEST, TRAIN, VALIDATION, spaced
from vmapnets._model.host import NUMPY
from vmapnets._scoring.evaluation import all_scores
from vmapnets._scoring.metrics import Metric, metric_of
from vmapnets._scoring.pooling import pooled_means
from vmapnets._scoring.ranking import Leaderboard, default_column, measures
from vmapnets._scoring.scores import Truth
from vmapnets._settings.functions import SavedFunction
from vmapnets._state.record import Record
from vmapnets._util.arrays import ENTRIES, MEMBERS, Floats, Ints, Mask, N
from vmapnets._util.grouping import combinations, group_means, group_stds, groups, places

_PARTS = 10
_MOST_SEEDS = 8  # The jackknife rescores so many seeds of an entry. Each score may take 1 ms.
# A scorer is called for so many leading entries of a problem, and as many spread over the others.
_SCORED_ENTRIES = 20


@np.errstate(all="ignore")
def gaps(record: Record, leaderboard: Leaderboard) -> tuple[Floats[ENTRIES], Floats[ENTRIES]]:
    """Return each entry's gap, and the standard error of that gap."""
    entry, score, members = leaderboard.entry, leaderboard.score, record.roster.members
    if not len(entry):
        return np.zeros(0), np.zeros(0)
    if leaderboard.is_pooled:
        return _pooled_gaps(record, leaderboard)
    problem = combinations(record.roster.problem[leaderboard.first])[1]
    leaders = np.flatnonzero(leaderboard.place == 0)
    best = leaders[np.argsort(problem[leaders])][problem]
    means = group_means(entry, score)

    fold, seed = members["fold"], record.roster.codes("seed")
    first, differences = _paired(entry, best, score, fold)
    folds, of_folds = _count_and_std(entry[first], differences, len(best))
    of_folds *= np.sqrt(1 / folds + _overlap(record, entry))

    first, differences = _paired(entry, best, score, combinations(fold, seed)[1])
    cells, cell = combinations(entry[first], seed[first])
    by_seed = group_means(cell, differences)
    seeds, of_seeds = _count_and_std(entry[first[cells]], by_seed, len(best))
    of_seeds /= np.sqrt(seeds)

    of_rows = of_folds if record.options.cv else _jackknife(record, leaderboard, best, seeds > 1)
    error = np.hypot(np.nan_to_num(of_rows, posinf=np.inf), np.where(seeds > 1, of_seeds, 0))
    return means - means[best], np.where((folds > 1) | (seeds > 1), error, np.nan)


def _pooled_gaps(
    record: Record, leaderboard: Leaderboard
) -> tuple[Floats[ENTRIES], Floats[ENTRIES]]:
    """The problems are the sample. Their differences hold the noise of seeds and rows too."""
    entry, score, roster = leaderboard.entry, leaderboard.score, record.roster
    means, best = (
        pooled_means(roster, entry, score),
        np.full_like(leaderboard.place, leaderboard.place.argmin()),
    )
    first, differences = _paired(entry, best, score, roster.problem)
    problems, std = _count_and_std(entry[first], differences, len(best))
    return means - means[best], std / np.sqrt(problems)


def _jackknife(
    record: Record, leaderboard: Leaderboard, best: Ints[ENTRIES], has_seeds: Mask[ENTRIES]
) -> Floats[ENTRIES]:
    """Return the standard error of each gap that comes from the choice of validation rows."""
    wanted = has_seeds & (np.bincount(best, has_seeds)[best] > 1)
    if not wanted.any():
        return np.zeros(len(best))
    column = leaderboard.by or default_column(record)
    if record.held_out.part != VALIDATION or not column.startswith("val_"):
        return np.zeros(len(best))
    functions = (loss.predict for loss in record.roster.losses)
    if column == "val_loss" or any(isinstance(each, SavedFunction) for each in functions):
        return np.zeros(len(best))
    metric, schema = None, record.roster.schema
    if column.removeprefix("val_") == record.options.metric:
        if isinstance(record.scorer, SavedFunction):
            return np.zeros(len(best))
        metric = metric_of(
            record.scorer or record.options.metric, schema.targets, schema.member_targets
        )
    thinned = (
        _crowded_problems(leaderboard.place, best, wanted)
        if metric and metric.calls_a_scorer
        else []
    )
    for entries, scored in thinned:
        wanted[entries], wanted[scored] = False, True
    scores = _scores_without_parts(record, leaderboard, wanted[leaderboard.entry], column, metric)
    means = np.column_stack([group_means(leaderboard.entry, column) for column in scores.T])
    entry = np.arange(len(best)).repeat(_PARTS)
    parts, std = _count_and_std(entry, (means - means[best]).reshape(-1), len(best))
    errors, place = std * (parts - 1) / np.sqrt(parts), leaderboard.place
    for entries, scored in thinned:  # The others get the error of their neighbours in rank.
        errors[entries] = np.interp(place[entries], place[scored], np.nan_to_num(errors[scored]))
    return errors


def _crowded_problems(
    place: Ints[ENTRIES], best: Ints[ENTRIES], wanted: Mask[ENTRIES]
) -> list[tuple[Ints[ENTRIES], Ints[ENTRIES]]]:
    """Return the wanted entries of each problem that has too many, and those to score, by rank."""
    ranked = np.flatnonzero(wanted)[np.argsort(place[wanted])]
    found: list[tuple[Ints[ENTRIES], Ints[ENTRIES]]] = []
    for group in groups(best[ranked]):
        if len(entries := ranked[group]) > 2 * _SCORED_ENTRIES:
            rest = np.linspace(_SCORED_ENTRIES, len(entries) - 1, _SCORED_ENTRIES).astype(int)
            found.append((entries, entries[np.r_[:_SCORED_ENTRIES, rest]]))
    return found


def _paired(
    entry: Ints[MEMBERS], best: Ints[ENTRIES], score: Floats[MEMBERS], unit: Ints[MEMBERS]
) -> tuple[Ints[N], Floats[N]]:
    """Return a member of each entry and unit, and how far their mean is behind the best entry's."""
    units = int(unit.max()) + 1
    cells, first, cell = np.unique(entry * units + unit, return_index=True, return_inverse=True)
    means, wanted = group_means(cell, score), best[entry[first]] * units + unit[first]
    partner = np.minimum(np.searchsorted(cells, wanted), len(cells) - 1)
    return first, np.where(cells[partner] == wanted, means - means[partner], np.nan)


def _count_and_std(
    entry: Ints[N], values: Floats[N], entries: int
) -> tuple[Floats[ENTRIES], Floats[ENTRIES]]:
    return np.bincount(entry, ~np.isnan(values), entries).astype(float), group_stds(entry, values)


def _overlap(record: Record, entry: Ints[MEMBERS]) -> Floats[ENTRIES]:
    """Return Nadeau and Bengio's (2003) correction: the test rows over the other rows.

    Folds that share training rows differ less than new data would make them.
    """
    count = record.splits.count[record.roster.members["split"]]
    others = count[:, TRAIN] + count[:, VALIDATION] * (record.validation_data is None)
    return np.bincount(entry, count[:, TEST]) / np.bincount(entry, others)


def _scores_without_parts(
    record: Record,
    leaderboard: Leaderboard,
    wanted: Mask[MEMBERS],
    column: str,
    metric: Metric | None,
) -> Floats[MEMBERS, N]:
    """Return `leaderboard.score` without each part of the rows, or NaN where it is not taken.

    If only some rows were kept, the scores are scaled to vary as they would on all the rows.
    """
    roster, held, outputs = record.roster, record.held_out, record.state.held_out
    found, name = np.full((len(roster), _PARTS), np.nan), column.removeprefix("val_")
    members = np.flatnonzero(wanted & (outputs.lengths > 0))
    members = members[places(leaderboard.entry[members], members) < _MOST_SEEDS]
    counts = record.splits.count[:, VALIDATION]
    starts, kept = held.stretches(record.splits)
    for alike in roster.by_head(members):
        split, head = roster.members["split"][alike[0]], roster.head(alike[0])
        rows = starts[split] + np.arange(kept[split])
        raw = outputs.take(alike).matrix().reshape(len(alike), -1, len(rows))
        prediction, y = head.predict(raw.mT, NUMPY), held.y[rows, roster.columns_of(alike[0])]
        weight = ~np.isnan(y) * held.weight[rows, None].astype(np.float64)
        units: Ints[N] = np.arange(len(rows))
        if len(record.splits.groups) and not record.validation_data:  # A group stays whole.
            own = record.splits.of(split, VALIDATION)[spaced(counts[split], held.most)]
            units = combinations(record.splits.groups[own])[1]
        part = units[:, None] % _PARTS
        for left_out in range(part.max() + 1):
            rest = Truth(np.nan_to_num(y), weight * (part != left_out))
            scores = all_scores(prediction, rest, head.loss, metric)
            found[alike, left_out] = scores.get(name, np.nan)
    # The ranking has another sign than the table, or with several targets another unit.
    share = np.sqrt(kept / counts)[roster.members["split"]]
    return found * (share * leaderboard.score / measures(record)[column])[:, None]
