"""Which configurations are better."""

from typing import NamedTuple

import numpy as np

from vmapnets._model.roster import Roster
from vmapnets._rules.stopping import PRUNED
from vmapnets._scoring.scores import SCORE_COLUMNS
from vmapnets._state.record import Record
from vmapnets._state.state import PARTS
from vmapnets._util.arrays import MEMBERS, Floats, Ints, Mask, N
from vmapnets._util.grouping import combinations


class RankingScores(NamedTuple):
    """For each member, lower being better. NaN is left out of its configuration's mean."""

    first: Floats[MEMBERS]
    second: Floats[MEMBERS]  # the default score, which settles ties
    unit: Floats[MEMBERS]  # `first` times this is as in the table, where that has it
    part: Ints[MEMBERS]  # the number in PARTS of the rows that these are from
    warning: str  # if the metric had to be passed over somewhere


def ranking_scores(
    record: Record, arena: Ints[MEMBERS], parts: tuple[str, ...] = PARTS
) -> RankingScores:
    """Within an `arena`, numbered from 0, all members go by one score on one of `parts`.

    It is the metric if that can score them all, else a loss that they share and that ranks,
    else RMSE or log loss. The last of `parts` that has scores is taken.
    """
    scores, members = record.state.scores, np.arange(len(arena))
    contest = combinations(arena, record.roster.members["fold"])[1]
    errors = scores[:, :, SCORE_COLUMNS.index("error")]
    # Pruned members keep their scores when the others train on, perhaps without validation rows.
    has_score = ~np.isnan(errors)
    is_current = has_score & (record.state.status != PRUNED)[:, None]
    has_score = np.where(_anywhere(arena, is_current.any(axis=1))[:, None], is_current, has_score)
    part = _last_part(parts, _anywhere(arena, has_score))
    default = errors[members, part]
    is_scored = ~np.isnan(default)
    if record.roster.ranking_loss():
        losses = scores[:, :, SCORE_COLUMNS.index("loss")]
        is_lacking = _anywhere(arena, np.isnan(losses) & is_scored[:, None])
        own_part = _last_part(parts, _anywhere(arena, ~np.isnan(losses)) & ~is_lacking)
        default = np.where(is_scored, losses[members, own_part], np.nan)
    default, unit = _telling(contest, default), _unit(record.roster)
    if not record.options.metric:
        return RankingScores(default, default, unit, part, "")
    by_metric = _telling(contest, -scores[members, part, SCORE_COLUMNS.index("metric")])
    is_defined = ~np.isnan(by_metric)
    lacks = (
        is_scored & ~is_defined & (_anywhere(contest, is_defined) | ~_anywhere(arena, is_defined))
    )
    first, unit = np.where(
        _anywhere(arena, lacks), [default, unit], [by_metric, np.ones_like(unit)]
    )
    return RankingScores(
        first, default, unit, part, _passed_over(record, lacks) if lacks.any() else ""
    )


def ranking_score(roster: Roster) -> str:
    """Return the default ranking's column of the table, without its "val_" or "test_"."""
    if loss := roster.ranking_loss():
        return loss.score.name if loss.score else "loss"
    return "rmse" if roster.schema.targets.task == "regression" else "log_loss"


def _unit(roster: Roster) -> Floats[MEMBERS]:
    """Of the default score: one target's RMSE is ranked over its spread."""
    schema, members = roster.schema, roster.members
    if schema.targets.task != "regression" or roster.ranking_loss() or schema.member_targets > 1:
        return np.ones(len(members))
    return roster.scaling.y_spread[members["split"], members["target"]]


def _anywhere(group: Ints[MEMBERS], mask: Mask) -> Mask:
    """For each member, whether `mask` is set for any of its group. It may have further axes."""
    found = np.zeros((group.max(initial=0) + 1, *mask.shape[1:]), bool)
    np.logical_or.at(found, group, mask)
    return found[group]


def _last_part(parts: tuple[str, ...], has_scores: Mask[MEMBERS, N]) -> Ints[MEMBERS]:
    part = np.full(len(has_scores), PARTS.index(parts[-1]))
    for number in map(PARTS.index, parts):
        part[has_scores[:, number]] = number
    return part


def _telling(contest: Ints[MEMBERS], values: Floats[MEMBERS]) -> Floats[MEMBERS]:
    """A fold on which nobody has a finite score tells nothing."""
    return np.where(_anywhere(contest, np.isfinite(values)), values, np.nan)


def _passed_over(record: Record, lacks: Mask[MEMBERS]) -> str:
    roster, reason = record.roster, next(filter(None, record.state.fault[lacks]), "")
    default = "RMSE" if roster.schema.targets.task == "regression" else "log loss"
    return (
        f"metric={record.options.metric!r} cannot score {lacks.sum():,} of {len(lacks):,} members, "
        f"so configurations{roster.named_problems(lacks)} are ranked by "
        f"{'their loss' if roster.ranking_loss() else default} instead."
        + f" The scorer says: {reason}"
        * bool(reason)
    )
