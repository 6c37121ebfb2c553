"""Pools the scores of all keys and targets into one for each MLP or configuration.

A problem is one key and target, and problems count alike. A score in y's units is divided by y's
standard deviation in the member's training rows, and each problem's mean has the same weight. No
pooled score depends on the other MLPs of its study, so studies on the same data can be compared.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from vmapnets._model.roster import Roster
from vmapnets._rules.stopping import DIVERGED, INTERRUPTED, NO_DATA
from vmapnets._scoring import ranking
from vmapnets._scoring.metrics import Metric
from vmapnets._scoring.ranking import Leaderboard
from vmapnets._scoring.scores import SCORE_COLUMNS, SCORES
from vmapnets._settings.functions import SavedFunction
from vmapnets._state.record import Record
from vmapnets._state.state import SCORED_PARTS
from vmapnets._util import checks
from vmapnets._util.arrays import MEMBERS, MLPS, Floats, Ints, N
from vmapnets._util.grouping import combinations, group_means, places


class _Scores(NamedTuple):
    column: str  # the table's column that they come from
    values: Floats[MEMBERS]  # Lower is better.
    ties: Floats[MEMBERS]


def has_several_problems(roster: Roster) -> bool:
    return bool((roster.problem != roster.problem[:1]).any())


def pooled_means(roster: Roster, group: Ints[MEMBERS], values: Floats[MEMBERS]) -> Floats[N]:
    """Return each group's mean over problems of its mean in the problem, leaving out NaN."""
    first, cell = combinations(group, roster.problem)
    return group_means(group[first], group_means(cell, values))


def pooled_measures(record: Record) -> dict[str, Floats[MEMBERS]]:
    """Return the numeric columns of `table()`, with the scores free of y's units."""
    found: dict[str, Floats] = {
        name: own / _unit_of(record, name) for name, own in ranking.measures(record).items()
    }
    roster = record.roster
    if roster.schema.member_targets > 1 and roster.schema.targets.task == "regression":
        # Each of a network's targets has its own unit. The scores that rank allow for that.
        stored = {"rmse": "error"} | (
            {ranking.ranking_score(roster): "loss"} if roster.ranking_loss() else {}
        )
        for (number, part), (name, source) in product(enumerate(SCORED_PARTS), stored.items()):
            if name != "loss" and (column := f"{part}_{name}") in found:
                found[column] = record.state.scores[:, number, SCORE_COLUMNS.index(source)]
    return found


def _unit_of(record: Record, column: str) -> Floats[MEMBERS] | float:
    """Return what each member's value in this column of the table is divided by for pooling."""
    roster, schema, name = record.roster, record.roster.schema, column.partition("_")[2]
    has_units = schema.targets.task == "regression" and roster.other_shape is None
    if not (has_units and has_several_problems(roster)):
        return 1.0
    power = SCORES[name].power if name in SCORES else 0
    if name == record.options.metric:
        if isinstance(record.scorer, SavedFunction):
            raise ValueError(
                f"Pooling needs the metric, to know its unit: {record.scorer.why_missing()}"
            )
        metric = Metric(name, schema.targets.task, record.scorer)
        power = metric.power(schema.targets, schema.member_targets)
    head = roster.head(np.arange(len(roster)))
    # A y that was constant has no unit, and since it is predicted as that constant, no winner.
    return np.where(head.scale.any(axis=(1, 2)), head.spread.mean(axis=(1, 2)), np.nan) ** power


def pooled_leaderboard(record: Record, by: str | None) -> Leaderboard:
    """Rank the configurations once for all problems. An entry is then a configuration."""
    roster, status = record.roster, record.state.status
    if record.options.paired:
        raise ValueError(
            "pool=True compares configurations on the same keys, and in this study each key has an "
            "MLP of its own. Train a list of MLPs."
        )
    first, entry = combinations(roster.members["config"])
    _, values, ties = _scores(record, by)
    means, tied = (pooled_means(roster, entry, each) for each in (values, ties))
    failures = np.bincount(entry, ranking.has_failed(record)).astype(np.int64)
    diverged = np.bincount(entry, status == DIVERGED) > 0
    cells, cell = combinations(entry, roster.problem)
    covered = np.bincount(entry[cells], ~np.isnan(group_means(cell, values)))
    place = places(np.zeros(len(first), int), diverged, -covered, failures, means, tied)
    rivals = np.count_nonzero(np.bincount(entry, ranking.could_win(record)))
    is_unranked = np.full(len(entry), rivals > 1 and not np.isfinite(means).any())
    return Leaderboard(entry, first, place, failures, values, by, is_unranked, is_pooled=True)


def mlp_scores(record: Record) -> tuple[str, Ints[MLPS], Floats[MLPS]]:
    """Return the name of the score that ranks, the number of each MLP, and its score."""
    roster, status = record.roster, record.state.status
    first, mlp = combinations(roster.members["mlp"])
    column, values, _ = _scores(record, None)
    covered = np.bincount(mlp[combinations(mlp, roster.problem)[0]])
    if (covered < len(np.unique(roster.problem))).any():
        checks.warn(
            "Some MLPs of this study have no members for some of its keys or targets. Their scores "
            "are means over the others, and do not compare with the rest."
        )
    has_failed = (status == DIVERGED) | ((status == INTERRUPTED) & np.isnan(values))
    means = np.where(np.bincount(mlp, has_failed) > 0, np.nan, pooled_means(roster, mlp, values))
    sign = -1 if ranking.higher_is_better(record, column) else 1
    return column, roster.members["mlp"][first].astype(np.int64), sign * means


def _scores(record: Record, by: str | None) -> _Scores:
    """Choose one score, on one kind of rows, for the members of all problems."""
    roster = record.roster
    found = ranking.ranking_scores(record, np.zeros(len(roster), int))
    if by is not None:
        return _Scores(by, ranking.by_column(record, by, pooled_measures(record)), found.second)
    if found.warning:
        checks.warn(found.warning)
    if not np.isnan(found.first).all():
        ranking.warn_of_training_rows(record, found)
        _warn_of_unscored_problems(record, found.first)
    column, values = (
        ranking.default_column(record, bool(found.is_metric.all())),
        found.first * found.unit,
    )
    is_scaled = roster.schema.member_targets > 1 and not found.is_metric.all()
    return _Scores(column, values if is_scaled else values / _unit_of(record, column), found.second)


def _warn_of_unscored_problems(record: Record, values: Floats[MEMBERS]) -> None:
    problem = combinations(record.roster.problem)[1]
    has_ended = ~np.isin(record.state.status, (NO_DATA, DIVERGED, INTERRUPTED))
    if (lacks := has_ended & np.isnan(group_means(problem, values))[problem]).any():
        checks.warn(
            f"There are no held-out scores{record.roster.named_problems(lacks)}, which are left "
            "out of the pooled score. They have no such rows, or the metric is not defined on them."
        )
