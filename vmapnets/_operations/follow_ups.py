"""Warns where training from earlier weights, by `init` or `train_more`, goes wrong unseen."""

from dataclasses import replace

import numpy as np

from vmapnets._data.dataset import Dataset, totals
from vmapnets._data.encode.scaling import target_statistics, target_unit
from vmapnets._data.splits import TEST, TRAIN, VALIDATION, spaced
from vmapnets._model.roster import Roster
from vmapnets._model.vectors import Vectors
from vmapnets._rules.stopping import EARLY_STOPPED, FINISHED, INTERRUPTED
from vmapnets._scoring.evaluation import ranking_errors
from vmapnets._scoring.ranking import Leaderboard
from vmapnets._settings.losses import has_own_outputs
from vmapnets._state.record import Record
from vmapnets._util import checks
from vmapnets._util.arrays import SPLITS, Floats, Mask
from vmapnets._util.grouping import combinations, group_means

_LARGER, _SMALLER = 20, 10  # A y that is so many times larger or smaller is hardly learned.
_ROWS_FOR_A_SPREAD = 20
# The error may grow by this share unremarked. Without early stopping, the last epoch's is noisy.
_WORSE, _WORSE_WITHOUT_PATIENCE = 0.01, 0.1
# So many problems, members and outputs of a member are compared with their start, at most.
_MOST_PROBLEMS, _MOST_MEMBERS, _MOST_OUTPUTS = 100, 200, 20_000


def warn_of_another_scale(roster: Roster, data: Dataset) -> None:
    """Compare the new y with the scaling that is kept. Outliers alone make no other scale."""
    if roster.schema.targets.task != "regression":
        return
    scaling, splits = data.scaling, data.splits
    is_scaled = (scaling.y_mean != 0) | (scaling.y_scale != 1)  # Otherwise only a spread is known.
    old, split = np.where(is_scaled, scaling.y_scale, scaling.y_spread), roster.members["split"]

    def is_off(mean: Floats, scale: Floats) -> Mask[SPLITS]:
        size = np.hypot(scale, (mean - scaling.y_mean) * is_scaled)
        has_spread = (scale > 0) & (splits.count[:, TRAIN, None] >= _ROWS_FOR_A_SPREAD)
        differs = (size > _LARGER * old) | (has_spread & (_SMALLER * scale < old))
        return np.any(differs & (old > 0), axis=1)

    # Sums that are quick to take find the suspects, which are then measured without outliers.
    sums, unit = totals(data, TRAIN), target_unit(scaling.y_scale)
    with np.errstate(all="ignore"):
        mean = sums.first / sums.weight
        std = np.sqrt(np.maximum(sums.second / sums.weight - mean**2, 1e-24))
        is_suspect = is_off(mean * unit + scaling.y_mean, std * unit)
    if is_suspect[split].any():
        suspects = replace(splits, count=splits.count * is_suspect[:, None])
        is_suspect &= is_off(*target_statistics(data.table.y, suspects, is_suspect)[:2])
    if not (is_affected := is_suspect[split] & ~roster.field("loss", has_own_outputs)).any():
        return
    checks.warn(
        f"y{roster.named_problems(is_affected)} is of another scale than the y that the "
        "networks were made for, so they may hardly learn it. Bring it to that scale, as by "
        "dividing each series by its mean, or train new networks."
    )


def warn_if_worse(record: Record, data: Dataset, start: Roster, weights: Vectors) -> None:
    """Warn if the best configurations do worse on held-out rows than before this call.

    `start` and `weights` are the same members as they predicted then.
    """
    roster, status = record.roster, record.state.status
    validates = data.splits.count[:, VALIDATION].any()
    part, name = (VALIDATION, "validation") if validates else (TEST, "test")
    is_due = np.isin(status, (FINISHED, EARLY_STOPPED)) & (weights.lengths > 0)
    is_due &= data.splits.count[roster.members["split"], part] > 0
    is_due &= (record.epochs[:, 0] < record.epochs[:, 1]) & (record.state.kept().lengths > 0)
    if not is_due.any() or (status == INTERRUPTED).any():
        return
    members = np.flatnonzero(is_due & Leaderboard.of(record, None, warn=False).among(1))
    first, problem = combinations(roster.problem[members])
    members = members[np.isin(problem, spaced(len(first), _MOST_PROBLEMS))]
    if not len(members := members[spaced(len(members), _MOST_MEMBERS)]):
        return
    rows = {member: data.splits.of(roster.members["split"][member], part) for member in members}
    most = max(200, _MOST_OUTPUTS // roster.architecture_of(members[0]).outputs)
    rows = {member: own[spaced(len(own), most)] for member, own in rows.items()}
    problem, table = combinations(roster.problem[members])[1], data.table_of(part)
    before, after = (
        group_means(problem, ranking_errors(*model, table, rows)[members])
        for model in ((start, weights), (roster, record.state.kept()))
    )
    with np.errstate(all="ignore"):  # A custom loss may be negative.
        changes = (after - before) / np.maximum(np.abs(before), np.abs(after))
    if not len(changes := changes[np.isfinite(changes)]):
        return
    stops_early = roster.field("patience", bool)[members].all()
    chance = 2 * changes.std() / np.sqrt(len(changes))
    if changes.mean() > (_WORSE if stops_early else _WORSE_WITHOUT_PATIENCE) + chance:
        checks.warn(
            f"The best networks ended worse on the {name} rows than they began, with an error "
            f"that is {1 / max(1 - changes.mean(), 1e-4) - 1:.0%} higher. Keep the earlier ones, "
            "or try a lower lr or more rows. If they had been trained on these rows before, their "
            "earlier error was optimistic."
        )
