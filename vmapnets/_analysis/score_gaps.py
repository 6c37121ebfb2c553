"""Measures how far each configuration is behind the best of its problem, with a standard error.

The error comes from the seeds and from the rows. Folds show the rows' share. Without folds all
seeds are scored on the same rows, so a jackknife takes their scores again from the kept outputs,
each time without one part of those rows. An entry is one configuration on one problem.
"""

import numpy as np

from vmapnets._data.splits import TEST, TRAIN, VALIDATION
from vmapnets._model.host import NUMPY
from vmapnets._scoring.evaluation import all_scores
from vmapnets._scoring.metrics import metric_of
from vmapnets._scoring.ranking import Leaderboard, default_column, measures
from vmapnets._scoring.scores import Truth
from vmapnets._settings.functions import SavedFunction
from vmapnets._state.record import Record
from vmapnets._util.arrays import ENTRIES, MEMBERS, Floats, Ints, Mask, N
from vmapnets._util.grouping import combinations, group_means, offsets, places

_PARTS = 10
_MOST_SEEDS = 8  # The jackknife rescores so many seeds of an entry. Each score may take 1 ms.


@np.errstate(all="ignore")
def gaps(record: Record, leaderboard: Leaderboard) -> tuple[Floats[ENTRIES], Floats[ENTRIES]]:
    """Return each entry's gap, and the standard error of that gap."""
    entry, score, members = leaderboard.entry, leaderboard.score, record.roster.members
    if not len(entry):
        return np.zeros(0), np.zeros(0)
    problem = combinations(record.roster.problem[leaderboard.first])[1]
    leaders = np.flatnonzero(leaderboard.place == 0)
    best = leaders[np.argsort(problem[leaders])][problem]
    means = group_means(entry, score)

    fold, seed = members["fold"], record.roster.codes("seed")
    first, differences = _paired(entry, best, score, fold)
    folds, of_folds = _count_and_variance(entry[first], differences, len(best))
    of_folds *= 1 / folds + _overlap(record, entry)

    first, differences = _paired(entry, best, score, combinations(fold, seed)[1])
    cells, cell = combinations(entry[first], seed[first])
    by_seed = group_means(cell, differences)
    seeds, of_seeds = _count_and_variance(entry[first[cells]], by_seed, len(best))
    of_seeds /= seeds

    of_rows = of_folds if record.options.cv else _jackknife(record, leaderboard, best, seeds > 1)
    variance = np.nan_to_num(of_rows) + np.where(seeds > 1, of_seeds, 0)
    return means - means[best], np.where((folds > 1) | (seeds > 1), np.sqrt(variance), np.nan)


def _jackknife(
    record: Record, leaderboard: Leaderboard, best: Ints[ENTRIES], has_seeds: Mask[ENTRIES]
) -> Floats[ENTRIES]:
    """Return the variance of each gap that comes from the choice of validation rows."""
    wanted = has_seeds & (np.bincount(best, has_seeds)[best] > 1)
    if not wanted.any():
        return np.zeros(len(best))
    scores = _scores_without_parts(record, leaderboard, wanted[leaderboard.entry])
    means = np.column_stack([group_means(leaderboard.entry, column) for column in scores.T])
    entry = np.arange(len(best)).repeat(_PARTS)
    parts, variance = _count_and_variance(entry, (means - means[best]).reshape(-1), len(best))
    return variance * (parts - 1) ** 2 / parts


def _paired(
    entry: Ints[MEMBERS], best: Ints[ENTRIES], score: Floats[MEMBERS], unit: Ints[MEMBERS]
) -> tuple[Ints[N], Floats[N]]:
    """Return a member of each entry and unit, and how far their mean is behind the best entry's."""
    units = int(unit.max()) + 1
    cells, first, cell = np.unique(entry * units + unit, return_index=True, return_inverse=True)
    means, wanted = group_means(cell, score), best[entry[first]] * units + unit[first]
    partner = np.minimum(np.searchsorted(cells, wanted), len(cells) - 1)
    return first, np.where(cells[partner] == wanted, means - means[partner], np.nan)


def _count_and_variance(
    entry: Ints[N], values: Floats[N], entries: int
) -> tuple[Floats[ENTRIES], Floats[ENTRIES]]:
    count = np.bincount(entry, ~np.isnan(values), entries).astype(float)
    apart = values - group_means(entry, values)[entry]
    return count, group_means(entry, apart**2) * count / (count - 1)


def _overlap(record: Record, entry: Ints[MEMBERS]) -> Floats[ENTRIES]:
    """Return Nadeau and Bengio's (2003) correction: the test rows over the other rows.

    Folds that share training rows differ less than new data would make them.
    """
    count = record.splits.count[record.roster.members["split"]]
    others = count[:, TRAIN] + count[:, VALIDATION] * (record.validation_data is None)
    return np.bincount(entry, count[:, TEST]) / np.bincount(entry, others)


def _scores_without_parts(
    record: Record, leaderboard: Leaderboard, wanted: Mask[MEMBERS]
) -> Floats[MEMBERS, N]:
    """Return `leaderboard.score` without each part of the rows, or NaN where it is not taken.

    If only some rows were kept, the scores are scaled to vary as they would on all the rows.
    """
    roster, held, outputs = record.roster, record.held_out, record.state.held_out
    found, column = np.full((len(roster), _PARTS), np.nan), leaderboard.by or default_column(record)
    if held.part != VALIDATION or not column.startswith("val_"):
        return found
    name = column.removeprefix("val_")
    is_metric = name == record.options.metric
    if is_metric and isinstance(record.scorer, SavedFunction):
        return found
    given = (record.scorer or name) if is_metric else None
    metric = metric_of(given, roster.schema.targets, roster.schema.member_targets)
    members = np.flatnonzero(wanted & (outputs.lengths > 0))
    members = members[places(leaderboard.entry[members], members) < _MOST_SEEDS]
    counts = record.splits.count[:, VALIDATION]
    kept = np.minimum(counts, held.most)
    starts = offsets(kept)
    for alike in roster.by_head(members):
        split, head = roster.members["split"][alike[0]], roster.head(alike[0])
        rows = starts[split] + np.arange(kept[split])
        raw = outputs.take(alike).matrix().reshape(len(alike), -1, len(rows))
        prediction, y = head.predict(raw.mT, NUMPY), held.y[rows, roster.columns_of(alike[0])]
        weight = ~np.isnan(y) * held.weight[rows, None].astype(np.float64)
        part = np.arange(len(rows))[:, None] % _PARTS
        for left_out in range(min(_PARTS, len(rows))):
            rest = Truth(np.nan_to_num(y), weight * (part != left_out))
            scores = all_scores(prediction, rest, head.loss, metric)
            found[alike, left_out] = scores.get(name, np.nan)
    # The ranking has another sign than the table, or with several targets another unit.
    share = np.sqrt(kept / counts)[roster.members["split"]]
    return found * (share * leaderboard.score / measures(record)[column])[:, None]
