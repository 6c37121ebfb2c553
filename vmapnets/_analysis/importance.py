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
from vmapnets._settings.mlp import CONDITIONS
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
    effects = _total_effects(record.roster.take(members[some]), fields, scores[some], rng)
    if not effects.any():
        raise ValueError("These configurations differ only in fields that they do not use.")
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
    cap = max(3 * (poor - best), abs(median)) or np.ptp(finite) or 1.0
    capped = np.minimum(scores - best, cap) / cap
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
    roster: Roster, fields: list[str], scores: Floats[ROWS], rng: np.random.Generator
) -> Floats[N]:
    from sklearn.ensemble import RandomForestRegressor

    features, everyone = _features(roster, fields), np.arange(len(roster))
    # One tree can hold every score of a whole grid. Sampled points need a forest to interpolate.
    is_grid = len(scores) >= math.prod(len(np.unique(own[:, 0])) for own in features)
    conditions = [
        (fields.index(name), other, roster.field(other, test))
        for name, other, test in CONDITIONS
        if name in fields
    ]

    def mixed(rows: Ints[N], others: Ints[N], redrawn: str | None) -> Floats[N, COLUMNS]:
        """Take one field from `others` and the rest from `rows`. An unused field becomes -1."""
        parts = [
            own[others if n == redrawn else rows] for n, own in zip(fields, features, strict=True)
        ]
        for index, other, passes in conditions:
            parts[index][~passes[others if other == redrawn else rows]] = -1
        return np.hstack(parts)

    rows, others = rng.integers(len(scores), size=(2, _DRAWS))
    # An unused field takes the value of a member that uses it, in case a redraw needs one.
    for name, own in zip(fields, features, strict=True):
        if (uses := roster.uses(name)).any():
            own[~uses] = own[rng.choice(everyone[uses], (~uses).sum())]
    forest = RandomForestRegressor(
        1 if is_grid else _TREES,
        min_samples_leaf=1 if is_grid else min(1 + len(scores) // 100, _LARGEST_LEAF),
        bootstrap=not is_grid,
        random_state=0,
    ).fit(mixed(everyone, everyone, None), scores)
    before = forest.predict(mixed(rows, others, None))
    return np.array(
        [np.mean((forest.predict(mixed(rows, others, n)) - before) ** 2) for n in fields]
    )
