"""How far each configuration is behind the best of its problem, and how sure that is."""

import numpy as np

from vmapnets._arrays import ENTRIES, MEMBERS, Floats, Ints, Mask, N
from vmapnets._data.splits import TEST, TRAIN, VALIDATION
from vmapnets._members.ranking import group_means
from vmapnets._members.record import Record
from vmapnets._results import jackknife
from vmapnets._results.standings import Standings
from vmapnets._settings.table import combinations


@np.errstate(all="ignore")
def gaps(record: Record, standings: Standings) -> tuple[Floats[ENTRIES], Floats[ENTRIES]]:
    """The gap, and its standard error. Its variance has a share for rows, and one for seeds."""
    entry, score, members = standings.entry, standings.score, record.roster.members
    if not len(entry):
        return np.zeros(0), np.zeros(0)
    problem = combinations(record.roster.problem[standings.first])[1]
    leaders = np.flatnonzero(standings.place == 0)
    best = leaders[np.argsort(problem[leaders])][problem]
    means = group_means(entry, score)

    fold, seed = members["fold"], record.roster.settings.codes["seed"][members["settings"]]
    first, differences = _paired(entry, best, score, fold)
    folds, of_folds = _spread(entry[first], differences, len(best))
    of_folds *= 1 / folds + _overlap(record, entry)

    first, differences = _paired(entry, best, score, combinations(fold, seed)[1])
    cells, cell = combinations(entry[first], seed[first])
    seeds, of_seeds = _spread(entry[first[cells]], group_means(cell, differences), len(best))
    of_seeds /= seeds

    of_rows = of_folds if record.options.cv else _of_rows(record, standings, best, seeds > 1)
    variance = np.nan_to_num(of_rows) + np.where(seeds > 1, of_seeds, 0)
    return means - means[best], np.where((folds > 1) | (seeds > 1), np.sqrt(variance), np.nan)


def _of_rows(
    record: Record, standings: Standings, best: Ints[ENTRIES], has_seeds: Mask[ENTRIES]
) -> Floats[ENTRIES]:
    """The jackknife's variance, for a study without folds."""
    wanted = has_seeds & (np.bincount(best, has_seeds)[best] > 1)
    if not wanted.any():
        return np.zeros(len(best))
    scores = jackknife.scores_without_parts(record, standings, wanted[standings.entry])
    means = np.column_stack([group_means(standings.entry, column) for column in scores.T])
    entry = np.arange(len(best)).repeat(jackknife.PARTS)
    parts, variance = _spread(entry, (means - means[best]).reshape(-1), len(best))
    return variance * (parts - 1) ** 2 / parts


def _paired(
    entry: Ints[MEMBERS], best: Ints[ENTRIES], score: Floats[MEMBERS], unit: Ints[MEMBERS]
) -> tuple[Ints[N], Floats[N]]:
    """For each entry and unit: a member, and the mean score less the best entry's in that unit."""
    units = int(unit.max()) + 1
    cells, first, cell = np.unique(entry * units + unit, return_index=True, return_inverse=True)
    means, wanted = group_means(cell, score), best[entry[first]] * units + unit[first]
    partner = np.minimum(np.searchsorted(cells, wanted), len(cells) - 1)
    return first, np.where(cells[partner] == wanted, means - means[partner], np.nan)


def _spread(
    entry: Ints[N], values: Floats[N], entries: int
) -> tuple[Floats[ENTRIES], Floats[ENTRIES]]:
    """How many values each entry has, and their variance."""
    count = np.bincount(entry, ~np.isnan(values), entries).astype(float)
    apart = values - group_means(entry, values)[entry]
    return count, group_means(entry, apart**2) * count / (count - 1)


def _overlap(record: Record, entry: Ints[MEMBERS]) -> Floats[ENTRIES]:
    """Folds that share training rows differ less than new data would make them.

    Nadeau and Bengio (2003) make up for it with the test rows over the other rows.
    """
    count = record.splits.count[record.roster.members["split"]]
    others = count[:, TRAIN] + count[:, VALIDATION] * (record.separate is None)
    return np.bincount(entry, count[:, TEST]) / np.bincount(entry, others)
