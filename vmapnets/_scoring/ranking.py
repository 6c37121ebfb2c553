"""Ranks the configurations of a study within each problem, which is one key and target."""

from collections.abc import Mapping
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
from vmapnets._state.state import SCORED_PARTS
from vmapnets._util import checks
from vmapnets._util.arrays import ENTRIES, MEMBERS, Floats, Ints, Mask, N, Values
from vmapnets._util.grouping import combinations, group_means, places

_SOUND = FINISHED, EARLY_STOPPED, RUNNING  # Only a callback sees members that are running.
_WILD = 20  # An RMSE of so many robust scales, in every member, comes from outliers.


class RankingScores(NamedTuple):
    """Each member's scores, of which lower is better. A configuration's mean leaves out NaN."""

    first: Floats[MEMBERS]
    second: Floats[MEMBERS]  # the default score, which settles ties
    unit: Floats[MEMBERS]  # the factor that brings `first` to the table's units
    part: Ints[MEMBERS]  # the rows that were scored, as an index into SCORED_PARTS
    is_metric: Mask[MEMBERS]  # whether `first` is the metric
    warning: str  # This is empty unless the metric could not be used, or outliers decide.


def ranking_scores(
    record: Record, arena: Ints[MEMBERS], parts: tuple[str, ...] = SCORED_PARTS
) -> RankingScores:
    """Choose one score for all the members of each `arena`: a group of rivals, numbered from 0.

    It is the metric if that can score them all, else a loss that they share and that ranks, else
    the RMSE or the log loss. It is taken on the last of `parts` that has scores.
    """
    scores, members = record.state.scores, np.arange(len(arena))
    fold = combinations(record.roster.problem, record.roster.members["fold"])[1]
    errors = scores[:, :, SCORE_COLUMNS.index("error")]
    # Pruned members keep their scores when the others continue, perhaps without validation rows.
    has_score = ~np.isnan(errors)
    is_current = has_score & (record.state.status != PRUNED)[:, None]
    has_score = np.where(_any_in(arena, is_current.any(axis=1))[:, None], is_current, has_score)
    part = _last_part(parts, _any_in(arena, has_score))
    default = errors[members, part]
    is_scored = ~np.isnan(default)
    if record.roster.ranking_loss():
        losses = scores[:, :, SCORE_COLUMNS.index("loss")]
        is_lacking = _any_in(arena, np.isnan(losses) & is_scored[:, None])
        loss_part = _last_part(parts, _any_in(arena, ~np.isnan(losses)) & ~is_lacking)
        default = np.where(is_scored, losses[members, loss_part], np.nan)
    default, unit = _without_unscored_folds(fold, default), _unit(record.roster)
    if not record.options.metric:
        rmse = scores[members, part, SCORE_COLUMNS.index("rmse")]
        warning = _outlier_warning(record, fold, rmse)
        return RankingScores(default, default, unit, part, np.zeros(len(part), bool), warning)
    by_metric = _without_unscored_folds(fold, -scores[members, part, SCORE_COLUMNS.index("metric")])
    is_defined = ~np.isnan(by_metric)
    is_needed = _any_in(fold, is_defined) | ~_any_in(arena, is_defined)
    lacks = is_scored & is_needed & ~is_defined
    is_metric = ~_any_in(arena, lacks)
    first, unit = np.where(is_metric, [by_metric, np.ones_like(unit)], [default, unit])
    warning = _metric_warning(record, lacks) if lacks.any() else ""
    return RankingScores(first, default, unit, part, is_metric, warning)


def ranking_score(roster: Roster) -> str:
    """Return the default ranking's column of the table, without its "val_" or "test_"."""
    if loss := roster.ranking_loss():
        return loss.score.name if loss.score else "loss"
    return "rmse" if roster.schema.targets.task == "regression" else "log_loss"


def _unit(roster: Roster) -> Floats[MEMBERS]:
    """Return the default score's unit. One target's RMSE is ranked in standard deviations."""
    schema, members = roster.schema, roster.members
    if schema.targets.task != "regression" or roster.ranking_loss() or schema.member_targets > 1:
        return np.ones(len(members))
    return roster.scaling.y_spread[members["split"], members["target"]]


def _any_in(group: Ints[MEMBERS], mask: Mask) -> Mask:
    """Return for each member whether `mask`, which may have more axes, is set in its group."""
    found = np.zeros((group.max(initial=0) + 1, *mask.shape[1:]), bool)
    np.logical_or.at(found, group, mask)
    return found[group]


def _last_part(parts: tuple[str, ...], has_scores: Mask[MEMBERS, N]) -> Ints[MEMBERS]:
    part = np.full(len(has_scores), SCORED_PARTS.index(parts[-1]))
    for number in map(SCORED_PARTS.index, parts):
        part[has_scores[:, number]] = number
    return part


def _without_unscored_folds(fold: Ints[MEMBERS], values: Floats[MEMBERS]) -> Floats[MEMBERS]:
    """Set to NaN the folds on which no member has a finite score, since they tell none apart."""
    return np.where(_any_in(fold, np.isfinite(values)), values, np.nan)


def _outlier_warning(record: Record, fold: Ints[MEMBERS], rmse: Floats[MEMBERS]) -> str:
    """A robust loss ignores wild targets, but the RMSE that ranks its members does not."""
    roster, members = record.roster, record.roster.members
    is_ranked = not roster.ranking_loss() and members["config"].any() and record.options.standardize
    if not (is_ranked and any(loss.is_robust for loss in roster.losses)):
        return ""
    scale = roster.scaling.y_scale[members["split"]]
    scale = (
        scale[np.arange(len(scale)), members["target"]]
        if roster.schema.per_target
        else scale.mean(axis=1)
    )
    is_robust = roster.by_architecture(lambda each: each.loss.is_robust).astype(bool) & (scale > 0)
    is_wild = (
        is_robust & (rmse > _WILD * scale) & ~_any_in(fold, is_robust & (rmse <= _WILD * scale))
    )
    if not is_wild.any():
        return ""
    return (
        f"The held-out rows{roster.named_problems(is_wild)} seem to have wild targets. They decide "
        "the RMSE, so a ranking by it may be chance. Train with "
        "metric='neg_median_absolute_error', or set those targets to NaN."
    )


def _metric_warning(record: Record, lacks: Mask[MEMBERS]) -> str:
    roster, reason = record.roster, next(filter(None, record.state.fault[lacks]), "")
    default = "RMSE" if roster.schema.targets.task == "regression" else "log loss"
    message = (
        f"metric={record.options.metric!r} cannot score {lacks.sum():,} of {len(lacks):,} members, "
        f"so configurations{roster.named_problems(lacks)} are ranked by "
        f"{'their loss' if roster.ranking_loss() else default} instead."
    )
    return f"{message} The scorer says: {reason}" if reason else message


def measures(record: Record) -> dict[str, Values[MEMBERS]]:
    """Return the numeric columns of `table()` that say how each member did."""
    roster, progress, metric = record.roster, record.state.progress, record.options.metric

    def stored(part: str, name: str) -> Floats[MEMBERS]:
        return record.state.scores[:, SCORED_PARTS.index(part), SCORE_COLUMNS.index(name)].copy()

    columns: dict[str, Values[MEMBERS]] = {
        "epochs_run": progress["epoch"].astype(np.int64),
        "best_epoch": progress["kept_epoch"].astype(np.int64),
    }
    failed = np.isin(record.state.status, (DIVERGED, NO_DATA))
    for name in ("train_loss", "val_loss"):
        columns[name] = np.where(failed, np.nan, progress[name].astype(float))
    losses = [architecture.loss for architecture in roster.architectures]
    is_custom = np.array([loss.function is not None for loss in losses])
    if record.options.cv and is_custom.any():
        columns["test_loss"] = np.where(
            is_custom[roster.architecture], stored("test", "loss"), np.nan
        )
    names = {name: name for name in score_names(roster.schema.targets.task, losses)}
    names |= {metric: "metric"} if metric else {}
    has_training_scores = not np.isnan(stored("train", "error")).all()
    shown = {"train": has_training_scores, "val": True, "test": record.options.cv}
    for part in (part for part in SCORED_PARTS if shown[part]):
        columns |= {f"{part}_{name}": stored(part, source) for name, source in names.items()}
    return columns


def default_column(record: Record, with_metric: bool = True) -> str:
    """Return the table's column that ranks: on test rows, else validation, else training rows."""
    name = (with_metric and record.options.metric) or ranking_score(record.roster)
    scores = measures(record)
    columns = (f"{part}_{name}" for part in reversed(SCORED_PARTS))
    return next((c for c in columns if c in scores and np.isfinite(scores[c]).any()), "train_loss")


def higher_is_better(record: Record, column: str) -> bool:
    name = column.partition("_")[2]
    return name == record.options.metric or (name in SCORES and SCORES[name].higher_is_better)


def has_failed(record: Record) -> Mask[MEMBERS]:
    return ~np.isin(record.state.status, _SOUND)


@dataclass(frozen=True)
class Leaderboard:
    """The order of the entries in each problem. An entry is one configuration on one problem."""

    entry: Ints[MEMBERS]
    first: Ints[ENTRIES]  # the first member of each entry
    place: Ints[ENTRIES]  # the rank within the problem, from 0
    failures: Ints[ENTRIES]  # the number of members that did not reach their end
    score: Floats[MEMBERS]  # Lower is better. The score of one target is in the user's units.
    by: str | None
    is_unranked: Mask[MEMBERS]  # The member's problem has several entries, and none has a score.
    is_pooled: bool = False  # All problems then count as one: see `pooling.py`.

    @classmethod
    def of(cls, record: Record, by: str | None, warn: bool = True) -> "Leaderboard":
        problem, status = combinations(record.roster.problem)[1], record.state.status
        first, entry = combinations(problem, record.roster.members["config"])
        values, ties, unit = _scores(record, problem, by, warn)
        failures = np.bincount(entry, has_failed(record)).astype(np.int64)
        diverged = np.bincount(entry, status == DIVERGED) > 0
        means, arena = group_means(entry, values), problem[first]
        place = places(arena, np.isnan(means), diverged, failures, means, group_means(entry, ties))
        if warn and failures.any():
            _warn_of_sunk_winners(record, entry, place, arena, values, diverged)
        has_trained = np.bincount(entry, could_win(record)) > 0
        rivals, scored = (np.bincount(arena, mask) for mask in (has_trained, np.isfinite(means)))
        is_unranked = ((rivals > 1) & (scored == 0))[problem]
        return cls(entry, first, place, failures, values * unit, by, is_unranked)

    def among(self, top: int) -> Mask[MEMBERS]:
        """Return a mask of the members of each problem's best `top` configurations."""
        return self.place[self.entry] < top


def leading(record: Record, by: str | None, top: int) -> Mask[MEMBERS]:
    """Return `Leaderboard.among(top)`, but raise or warn if there is nothing to rank by."""
    leaderboard = Leaderboard.of(record, by)
    report_unranked(record, leaderboard.is_unranked, by)
    return leaderboard.among(top)


def report_unranked(
    record: Record, members: Mask[MEMBERS], by: str | None, strict: bool = True
) -> None:
    """Warn that these members cannot be ranked. If `strict` and no others can be, raise."""
    if not members.any():
        return
    errors = record.state.scores[members, :, SCORE_COLUMNS.index("error")]
    progress, is_unscored = record.state.progress[members], np.isnan(errors).all()
    if by is not None:
        cause = f"no member has a finite {by}"
    elif np.isinf(errors).any():
        cause = "every score is infinite. Look for an absurd value among the held-out rows"
    elif (record.state.status[members] == INTERRUPTED).any():
        cause = "the members were interrupted before they were scored. Use ensemble() or train_more"
    elif (record.state.engine[members] == "").all():
        cause = "the weights of with_params have no scores. Use evaluate, ensemble() or train_more"
    elif (np.isnan(progress["train_loss"]) & (progress["updates"] > 0)).all() and is_unscored:
        cause = "a learner's steps leave no scores. Use evaluate, ensemble() or train_more"
    else:
        cause = "no held-out row has both a target and a weight above zero"
    where = record.roster.named_problems(members)
    message = f"There is nothing to rank the configurations by{where}: {cause}."
    if strict and members[could_win(record)].all():
        raise ValueError(message)
    checks.warn(f"{message} Their order means nothing.")


def could_win(record: Record) -> Mask[MEMBERS]:
    status = record.state.status
    return ((record.state.progress["updates"] > 0) | (status == FINISHED)) & (status != DIVERGED)


def healthy(record: Record, chosen: Mask[MEMBERS], has_weights: bool = True) -> Ints[MEMBERS]:
    """Return the chosen members that finished or, in a problem that has none, were cut short."""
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
    """Return the score that ranks, the one that settles ties, and the unit of the first."""
    parts: tuple[str, ...] = SCORED_PARTS
    if by is not None:
        values, (part, _, name) = by_column(record, by, measures(record)), by.partition("_")
        if part not in SCORED_PARTS:
            return values, np.zeros(len(values)), 1.0
        if name != record.options.metric:
            return values, ranking_scores(record, problem).second, 1.0
        parts = (part,)
    found = ranking_scores(record, problem, parts)
    if warn and found.warning:
        checks.warn(found.warning)
    if warn and by is None:
        warn_of_training_rows(record, found)
    return found.first, found.second, found.unit


def _warn_of_sunk_winners(
    record: Record,
    entry: Ints[MEMBERS],
    place: Ints[ENTRIES],
    arena: Ints[ENTRIES],
    values: Floats[MEMBERS],
    diverged: Mask[ENTRIES],
) -> None:
    """Warn of a configuration that finished every fold and won, but had other seeds cut short."""
    has_ended, fold = ~has_failed(record), record.roster.members["fold"]
    first, cell = combinations(entry, fold)
    lacks_a_fold = np.bincount(entry[first], np.bincount(cell, has_ended) == 0) > 0
    means, best = group_means(entry, np.where(has_ended, values, np.nan)), np.zeros(len(place))
    best[arena[place == 0]] = means[place == 0]
    if len(sunk := np.flatnonzero(((means < best[arena]) & ~lacks_a_fold & ~diverged)[entry])):
        checks.warn(
            f"{record.roster.mlp(sunk[0])!r} does best in the seeds that finished, but ranks lower "
            "because others were pruned or interrupted, perhaps in an earlier round. To leave "
            "those out, take study[study.table()['status'].isin(['finished', 'early_stopped'])]."
        )


def warn_of_training_rows(record: Record, found: RankingScores) -> None:
    on_training_rows = found.part == SCORED_PARTS.index("train")
    if on_training_rows.any():
        keys, advice = record.roster.schema.keys, "Pass validation or cv to train."
        if keys is not None and (~on_training_rows & ~np.isnan(found.first)).any():
            few = keys[np.unique(record.roster.members["key"][on_training_rows])]
            advice = f"This concerns only the keys with too few rows: {checks.some(few)}."
        checks.warn(
            "Without validation or test rows, configurations are ranked on their training "
            f"rows, which favours those that overfit. {advice}"
        )


def by_column(record: Record, by: str, columns: Mapping[str, Values[MEMBERS]]) -> Floats[MEMBERS]:
    """Return one of the `columns` or a setting, with the sign that makes lower better."""
    settings = record.roster.settings
    numeric = [n for n in FIELDS if all(isinstance(v, int | float) for v in settings.values[n])]
    checks.choice("by", by, [*columns, *numeric, "mlp", "config"])
    if by in ("mlp", "config"):
        return record.roster.members[by].astype(float)
    values = columns[by] if by in columns else record.roster.field(by)
    lacks_rows = by.startswith("val_") and not record.splits.count[:, VALIDATION].any()
    if lacks_rows and len(values) and np.isnan(values).all():
        raise ValueError(f"by={by!r} needs validation rows, and this study has none.")
    return values * (-1.0 if higher_is_better(record, by) else 1.0)
