"""Which configurations are better."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vmapnets._data.splits import VALIDATION
from vmapnets._model.roster import Roster
from vmapnets._rules.stopping import (
    DIVERGED,
    EARLY_STOPPED,
    FINISHED,
    INTERRUPTED,
    NO_DATA,
    PRUNED,
    RUNNING,
)
from vmapnets._scoring.scores import SCORE_COLUMNS, SCORES, score_names
from vmapnets._settings.mlp import FIELDS
from vmapnets._state.record import Record
from vmapnets._state.state import PARTS
from vmapnets._util import checks
from vmapnets._util.arrays import ENTRIES, MEMBERS, Floats, Ints, Mask, N, Values
from vmapnets._util.grouping import combinations, group_means, places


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


# MERGED: The configurations of a study in order of merit, within each problem.

_SOUND = FINISHED, EARLY_STOPPED, RUNNING  # only a callback sees members that are running


def measures(record: Record) -> dict[str, Values[MEMBERS]]:
    """The numeric columns of `table()` that say how each member did."""
    progress, scores, metric = record.state.progress, record.state.scores, record.options.metric
    failed = np.isin(record.state.status, (DIVERGED, NO_DATA))
    columns = {
        "epochs_run": progress["epoch"].astype(np.int64),
        "best_epoch": progress["kept_epoch"].astype(np.int64),
        **{
            n: np.where(failed, np.nan, progress[n].astype(float))
            for n in ("train_loss", "val_loss")
        },
    }
    roster, losses = record.roster, [each.loss for each in record.roster.architectures]
    names = {name: name for name in score_names(roster.schema.targets.task, losses)}
    names |= {metric: "metric"} if metric else {}
    is_custom = np.array([loss.function is not None for loss in losses])
    if record.options.cv and is_custom.any():
        tested = scores[:, PARTS.index("test"), SCORE_COLUMNS.index("loss")]
        columns["test_loss"] = np.where(is_custom[roster.architecture], tested, np.nan)
    on_training_rows = ~np.isnan(scores[:, PARTS.index("train"), SCORE_COLUMNS.index("error")])
    shown = {"train": on_training_rows.any(), "val": True, "test": record.options.cv}
    for part in (part for part in PARTS if shown[part]):
        for name, stored in names.items():
            columns[f"{part}_{name}"] = scores[
                :, PARTS.index(part), SCORE_COLUMNS.index(stored)
            ].copy()
    return columns


def default_column(record: Record) -> str:
    """The score that ranks, on test rows, else validation rows, else training rows."""
    name, scores = record.options.metric or ranking_score(record.roster), measures(record)
    columns = (f"{part}_{name}" for part in reversed(PARTS))
    return next((c for c in columns if c in scores and np.isfinite(scores[c]).any()), "train_loss")


def higher_is_better(record: Record, column: str) -> bool:
    name = column.partition("_")[2]
    return name == record.options.metric or (name in SCORES and SCORES[name].higher_is_better)


def has_failed(record: Record) -> Mask[MEMBERS]:
    return ~np.isin(record.state.status, _SOUND)


@dataclass(frozen=True)
class Leaderboard:
    """An entry is one configuration on one problem."""

    entry: Ints[MEMBERS]
    first: Ints[ENTRIES]  # a member of each
    place: Ints[ENTRIES]  # from 0, within the problem
    failures: Ints[ENTRIES]  # members that did not reach their end
    score: Floats[MEMBERS]  # lower is better; that of one target is in the user's units
    by: str | None
    is_unranked: Mask[MEMBERS]  # it has rivals, and none of them has a score

    @classmethod
    def of(cls, record: Record, by: str | None, warn: bool = True) -> "Leaderboard":
        problem, status = combinations(record.roster.problem)[1], record.state.status
        first, entry = combinations(problem, record.roster.members["config"])
        values, ties, unit = _scores(record, problem, by, warn)
        failures = np.bincount(entry, has_failed(record)).astype(np.int64)
        diverged = np.bincount(entry, status == DIVERGED) > 0
        means, arena = group_means(entry, values), problem[first]
        place = places(arena, np.isnan(means), diverged, failures, means, group_means(entry, ties))
        has_trained = np.bincount(entry, _could_win(record)) > 0
        rivals, scored = (np.bincount(arena, mask) for mask in (has_trained, np.isfinite(means)))
        is_unranked = ((rivals > 1) & (scored == 0))[problem]
        return cls(entry, first, place, failures, values * unit, by, is_unranked)

    def among(self, top: int) -> Mask[MEMBERS]:
        """The members of each problem's best `top` configurations."""
        return self.place[self.entry] < top


def leading(record: Record, by: str | None, top: int) -> Mask[MEMBERS]:
    """`Leaderboard.among`, for a choice that must not be made blindly."""
    leaderboard = Leaderboard.of(record, by)
    report_unranked(record, leaderboard.is_unranked, by)
    return leaderboard.among(top)


def report_unranked(
    record: Record, members: Mask[MEMBERS], by: str | None, strict: bool = True
) -> None:
    """If `strict`, an error where that is every problem. The others' ranking is worth a warning."""
    if not members.any():
        return
    errors = record.state.scores[members, :, SCORE_COLUMNS.index("error")]
    if by is not None:
        cause = f"no member has a finite {by}"
    elif np.isinf(errors).any():
        cause = "every score is infinite. Look for an absurd value among the held-out rows"
    elif (record.state.status[members] == INTERRUPTED).any():
        cause = "the members were interrupted before they were scored. Use ensemble(), or train on"
    else:
        cause = "no held-out row has both a target and a weight above zero"
    where = record.roster.named_problems(members)
    message = f"There is nothing to rank the configurations by{where}: {cause}."
    if strict and members[_could_win(record)].all():
        raise ValueError(message)
    checks.warn(f"{message} Their order means nothing.")


def _could_win(record: Record) -> Mask[MEMBERS]:
    status = record.state.status
    return ((record.state.progress["updates"] > 0) | (status == FINISHED)) & (status != DIVERGED)


def healthy(record: Record, chosen: Mask[MEMBERS], has_weights: bool = True) -> Ints[MEMBERS]:
    """Those of `chosen` that reached their end; in a problem without any, those cut short."""
    status, problem = record.state.status, combinations(record.roster.problem)[1]
    usable = chosen & ~np.isin(status, (DIVERGED, NO_DATA))
    usable &= record.state.kept().lengths > 0 if has_weights else True
    complete = usable & ~has_failed(record)
    members = np.flatnonzero(complete | (usable & (np.bincount(problem, complete) == 0)[problem]))
    if len(members):
        return members
    if (status == DIVERGED).any():
        raise ValueError("Every member diverged. Try a lower lr, or set clip_norm.")
    raise ValueError("No member of this study has been trained.")


def _scores(
    record: Record, problem: Ints[MEMBERS], by: str | None, warn: bool
) -> tuple[Floats[MEMBERS], Floats[MEMBERS], Floats[MEMBERS] | float]:
    """What each member is ranked by, what settles ties, and the first's unit. Lower is better."""
    parts: tuple[str, ...] = PARTS
    if by is not None:
        values, (part, _, name) = _by_column(record, by), by.partition("_")
        if part not in PARTS:
            return values, np.zeros(len(values)), 1.0
        if name != record.options.metric:
            return values, ranking_scores(record, problem).second, 1.0
        parts = (part,)
    found = ranking_scores(record, problem, parts)
    if warn and found.warning:
        checks.warn(found.warning)
    if warn and by is None:
        _warn_of_training_rows(record, found)
    return found.first, found.second, found.unit


def _warn_of_training_rows(record: Record, found: RankingScores) -> None:
    on_training_rows = found.part == PARTS.index("train")
    if on_training_rows.any():
        keys, advice = record.roster.schema.keys, "Pass validation or cv to train."
        if keys is not None and (~on_training_rows & ~np.isnan(found.first)).any():
            few = keys[np.unique(record.roster.members["key"][on_training_rows])]
            advice = f"This concerns only the keys with too few rows: {checks.some(few)}."
        checks.warn(
            "Without validation or test rows, configurations are ranked on their training "
            f"rows, which favours those that overfit. {advice}"
        )


def _by_column(record: Record, by: str) -> Floats[MEMBERS]:
    columns, settings = measures(record), record.roster.settings
    numeric = [n for n in FIELDS if all(isinstance(v, int | float) for v in settings.values[n])]
    checks.choice("by", by, [*columns, *numeric, "mlp", "config"])
    if by in ("mlp", "config"):
        return record.roster.members[by].astype(float)
    values = (
        columns[by] if by in columns else settings.column(by)[record.roster.members["settings"]]
    )
    if (
        len(values)
        and np.isnan(values).all()
        and by.startswith("val_")
        and not record.splits.count[:, VALIDATION].any()
    ):
        raise ValueError(f"by={by!r} needs validation rows, and this study has none.")
    return values * (-1.0 if higher_is_better(record, by) else 1.0)
