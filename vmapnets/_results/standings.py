"""The configurations of a study in order of merit, within each problem."""

from dataclasses import dataclass

import numpy as np

from vmapnets._members.ranking import badness, group_means, places
from vmapnets._members.record import Record
from vmapnets._members.state import (
    DIVERGED,
    EARLY_STOPPED,
    FINISHED,
    NO_DATA,
    PARTS,
    SCORES,
)
from vmapnets._settings import checks
from vmapnets._settings.mlp import FIELDS
from vmapnets._settings.table import combinations


def measures(record: Record) -> dict[str, np.ndarray]:
    """The numeric columns of `table()` that say how each member did."""
    progress, scores, metric = record.state.progress, record.state.scores, record.terms.metric
    failed = np.isin(record.state.status, (DIVERGED, NO_DATA))
    columns = {
        "epochs_run": progress["epoch"].astype(np.int64),
        "best_epoch": progress["kept_epoch"].astype(np.int64),
        **{
            n: np.where(failed, np.nan, progress[n].astype(float))
            for n in ("train_loss", "val_loss")
        },
    }
    names = {"log_loss": "log_loss", "accuracy": "accuracy"}
    if record.roster.schema.targets.task == "regression":
        names = {"rmse": "rmse", "r2": "r2"}
        names |= {"nll": "nll"} if "gaussian" in record.roster.settings.values["loss"] else {}
    names |= {metric: "metric"} if metric else {}
    shown = {"train": not np.isnan(scores[:, 0, 0]).all(), "val": True, "test": record.terms.cv}
    for part in (part for part in PARTS if shown[part]):
        for name, score in names.items():
            columns[f"{part}_{name}"] = scores[:, PARTS.index(part), SCORES.index(score)].copy()
    return columns


def higher_is_better(record: Record, column: str) -> bool:
    return column.partition("_")[2] in ("r2", "accuracy", record.terms.metric)


@dataclass(frozen=True)
class Standings:
    """An entry is one configuration on one problem."""

    entry: np.ndarray  # (members,)
    first: np.ndarray  # (entries,) a member of each
    place: np.ndarray  # (entries,) from 0, within the problem
    failures: np.ndarray  # (entries,) members that did not reach their end

    @classmethod
    def of(cls, record: Record, by: str | None, warn: bool = True) -> "Standings":
        problem, status = record.roster.problem, record.state.status
        first, entry = combinations(problem, record.roster.members["config"])
        values = _by_default(record, warn) if by is None else _by_column(record, by)
        failures = np.bincount(entry, ~np.isin(status, (FINISHED, EARLY_STOPPED))).astype(np.int64)
        diverged = np.bincount(entry, status == DIVERGED) > 0
        means = group_means(entry, values)
        return cls(
            entry,
            first,
            places(problem[first], np.isnan(means), diverged, failures, means),
            failures,
        )

    def among(self, top: int | None) -> np.ndarray:
        """A mask of the members of each problem's best `top` configurations."""
        return self.place[self.entry] < (np.inf if top is None else top)


def healthy(record: Record, chosen: np.ndarray, has_weights: bool = True) -> np.ndarray:
    """Those of `chosen` that reached their end; in a problem without any, those cut short."""
    status, problem = record.state.status, combinations(record.roster.problem)[1]
    usable = chosen & ~np.isin(status, (DIVERGED, NO_DATA))
    usable &= record.state.kept().lengths > 0 if has_weights else True
    complete = usable & np.isin(status, (FINISHED, EARLY_STOPPED))
    members = np.flatnonzero(complete | (usable & (np.bincount(problem, complete) == 0)[problem]))
    if len(members):
        return members
    if (status == DIVERGED).any():
        raise ValueError("Every member diverged. Try a lower lr, or set clip_norm.")
    raise ValueError("No member of this study has been trained.")


def _by_default(record: Record, warn: bool) -> np.ndarray:
    problem = combinations(record.roster.problem)[1]
    values, settled = np.full(len(problem), np.nan), np.zeros(len(problem), bool)
    for part in reversed(PARTS):
        scores = badness(record, part)
        takes = ~settled & (np.bincount(problem, ~np.isnan(scores)) > 0)[problem]
        values[takes], settled = scores[takes], settled | takes
        if part == "train" and takes.any() and warn:
            keys, advice = record.roster.schema.keys, "Pass validation or cv to train."
            if keys is not None and (settled & ~takes).any():
                few = keys[np.unique(record.roster.members["key"][takes])]
                advice = f"This concerns only the keys with too few rows: {checks.some(few)}."
            checks.warn(
                "Without validation or test rows, configurations are ranked on their training "
                f"rows, which favours those that overfit. {advice}"
            )
    return values


def _by_column(record: Record, by: str) -> np.ndarray:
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
        and not record.splits.count[:, 2].any()
    ):
        raise ValueError(f"by={by!r} needs validation rows, and this study has none.")
    return values * (-1.0 if higher_is_better(record, by) else 1.0)
