"""Estimates how much of the score each varied field of the MLPs explains.

A forest learns the score from the fields. A field's share is how much the forest's prediction moves
when that field alone is drawn anew: Sobol's total effect, which counts interactions too.
"""

import math

import numpy as np

from vmapnets._display import tables, views
from vmapnets._model.roster import Roster
from vmapnets._rules.stopping import DIVERGED
from vmapnets._scoring.ranking import Leaderboard, report_unranked
from vmapnets._state.record import Record
from vmapnets._util.arrays import COLUMNS, ENTRIES, MEMBERS, ROWS, Floats, Ints, N
from vmapnets._util.grouping import combinations, group_means, groups

_MOST_CONFIGURATIONS, _DRAWS = 2000, 4000
_TREES, _LARGEST_LEAF = 50, 5  # Leaves of several configurations average their noise away.


def importance(record: Record, by: str | None) -> dict[str, float]:
    """Return each varied field's share, largest first."""
    fields = views.varied_fields(record.roster) if len(record.roster) else []
    if not fields or record.options.paired:
        raise ValueError(
            "importance compares configurations on the same rows, and this study has only one. "
            "Vary a field other than the seed."
        )
    leaderboard = Leaderboard.of(record, by)
    report_unranked(record, leaderboard.is_unranked, by)
    members, scores = _by_configuration(record, leaderboard)
    if not len(scores) or np.ptp(scores) == 0:
        raise ValueError("All configurations have the same score, so no field explains any of it.")
    rng = np.random.default_rng(0)
    some = np.sort(rng.permutation(len(scores))[:_MOST_CONFIGURATIONS])
    features = _features(record.roster.take(members[some]), fields)
    effects = _total_effects(features, scores[some], rng)
    return {fields[i]: effects[i] / effects.sum() for i in np.argsort(-effects, kind="stable")}


def _by_configuration(record: Record, leaderboard: Leaderboard) -> tuple[Ints[N], Floats[N]]:
    """Return one member of each scored configuration, and its mean score over all problems."""
    score = np.where(record.state.status == DIVERGED, np.inf, leaderboard.score)
    means = group_means(leaderboard.entry, score)
    for entries in groups(record.roster.problem[leaderboard.first]):
        means[entries] = _standardised(means[entries])
    first, config = combinations(record.roster.members["config"][leaderboard.first])
    scores = group_means(config, means)
    return leaderboard.first[first][~np.isnan(scores)], scores[~np.isnan(scores)]


def _standardised(scores: Floats[ENTRIES]) -> Floats[ENTRIES]:
    """Standardise the scores. The worst are capped, or a few that blow up would dominate."""
    finite = scores[np.isfinite(scores)]
    if not len(finite):
        return np.full(len(scores), np.nan)
    best, median, poor = np.quantile(finite, [0, 0.5, 0.75], method="lower")
    capped = np.minimum(scores, best + (max(3 * (poor - best), abs(median)) or 1.0))
    capped -= best
    return (capped - np.nanmean(capped)) / (np.nanstd(capped) or 1.0)


def _features(roster: Roster, fields: list[str]) -> list[Floats[MEMBERS, COLUMNS]]:
    """Encode each field by the ranks of its values, so that their scales do not matter."""
    columns, features = tables.field_columns(roster), []
    for name in fields:
        aspects = [columns[name]]
        if name == "hidden":  # Its natural order goes by depth, so the width is added.
            aspects.append(np.array([max(widths or (), default=0) for widths in columns[name]]))
        own = [tables.natural_levels(column)[1] for column in aspects]
        features.append(np.column_stack(own).astype(np.float32))
    return features


def _total_effects(
    features: list[Floats[ROWS, COLUMNS]], scores: Floats[ROWS], rng: np.random.Generator
) -> Floats[N]:
    from sklearn.ensemble import RandomForestRegressor

    # One tree can hold every score of a whole grid. Sampled points need a forest to interpolate.
    is_grid = len(scores) >= math.prod(len(np.unique(own[:, 0])) for own in features)
    forest = RandomForestRegressor(
        1 if is_grid else _TREES,
        min_samples_leaf=1 if is_grid else min(1 + len(scores) // 100, _LARGEST_LEAF),
        bootstrap=not is_grid,
        random_state=0,
    ).fit(np.hstack(features), scores)
    rows, others = rng.integers(len(scores), size=(2, _DRAWS))

    def predicted(redrawn: int | None) -> Floats[N]:
        parts = [own[others if i == redrawn else rows] for i, own in enumerate(features)]
        return forest.predict(np.hstack(parts))

    before = predicted(None)
    return np.array([np.mean((predicted(i) - before) ** 2) for i in range(len(features))])
