"""Predictions on rows that a member did not train on, and a greedy ensemble chosen by them."""

from typing import Any

import numpy as np

from vmapnets import _hashing
from vmapnets._data.matrices import checksum
from vmapnets._data.splits import SAMPLE, SAMPLE_ROWS, TEST, TRAIN, spaced
from vmapnets._members import outputs as meaning
from vmapnets._members.record import Record
from vmapnets._members.state import lengths, offsets
from vmapnets._results import forward
from vmapnets._settings.table import combinations, groups

_GREEDY_PICKS = 50


def predict_held_out(record: Record, X: Any) -> np.ndarray:
    roster, splits, weights = record.roster, record.splits, record.state.kept()
    matrix, split = roster.schema.inputs.matrix(X), roster.members["split"]
    if checksum(matrix) != record.checksums[0]:
        raise ValueError(
            "predict_held_out takes the X that was trained on, with the same rows in the same "
            "order. For other rows, use predict."
        )
    bootstrap = roster.settings.column("bootstrap")[roster.members["settings"]]
    configs, config = np.unique(roster.members["config"], return_inverse=True)
    sums, counts = np.zeros((2, len(configs), len(matrix), forward.result_width(roster.schema)))
    for part, members in ((TEST, np.arange(len(roster))), (TRAIN, np.flatnonzero(bootstrap))):
        rows_of = lambda member, part=part: splits.of(split[member], part)  # noqa: E731
        unseen: dict[int, np.ndarray] = {}
        for piece in forward.pieces(roster, weights, matrix, members, rows_of):
            for member, values in zip(piece.members, piece.values, strict=True):
                rows = piece.rows
                if part == TRAIN:
                    if member not in unseen:
                        unseen[member] = np.setdiff1d(
                            rows_of(member), rows_of(member)[~_out_of_bag(record, member)]
                        )
                    is_unseen = np.isin(rows, unseen[member])
                    rows, values = rows[is_unseen], values[is_unseen]
                sums[config[member], rows, piece.columns] += values
                counts[config[member], rows, piece.columns] += 1
    means = sums / np.where(counts > 0, counts, np.nan)
    is_regression = roster.schema.targets.task == "regression"
    return forward.as_predictions(roster.schema, means) if is_regression else means


def _out_of_bag(record: Record, member: int) -> np.ndarray:
    """A mask over the member's list of training rows."""
    row = record.roster.members[member]
    count = record.splits.count[row["split"], TRAIN]
    key = _hashing.seed_keys(np.array([record.roster.settings.value("seed", row["settings"])]))
    drawn = _hashing.resampled(key, np.arange(count, dtype=np.uint32), np.uint32(count))
    return np.bincount(drawn, minlength=count) == 0


def greedy(record: Record, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Caruana's selection with replacement, in each problem. Returns members and their shares."""
    roster, held = record.roster, record.held_out
    table, shares = roster.members, np.zeros(len(roster))
    usable = lengths(record.state.held_out) > 0
    if held.part == SAMPLE:
        usable &= roster.settings.column("bootstrap")[table["settings"]]
    if not usable[members].any():
        raise ValueError(
            "A greedy ensemble is chosen on held-out rows, and this study has none. "
            "Train with cv, validation or bootstrap=True."
        )
    # Out-of-bag rows differ by seed, so there a whole configuration is one candidate.
    candidate = table["config" if held.part == SAMPLE else "mlp"]
    for group in groups(roster.problem[members]):
        own = members[group]
        if not usable[own].any():  # a key too small for held-out rows
            shares[own] = 1
            continue
        own = own[usable[own]]
        which = combinations(candidate[own])[1]
        picks = _select(*_candidates(record, own, which), roster.schema.targets.task)
        shares[own] = (picks / np.bincount(which))[which]
    return np.flatnonzero(shares), shares[shares > 0]


def _candidates(record: Record, members: np.ndarray, which: np.ndarray) -> tuple[np.ndarray, ...]:
    """(candidates, rows, columns) of predictions, and the truth and the weights of those rows."""
    roster, held, schema = record.roster, record.held_out, record.roster.schema
    sizes = np.minimum(record.splits.count[:, held.part], held.most)
    splits = np.unique(roster.members["split"][members])
    rows = np.concatenate([offsets(sizes)[s] + np.arange(sizes[s]) for s in splits])
    start = dict(zip(splits.tolist(), offsets(sizes[splits]), strict=True))
    target = int(roster.members["target"][members[0]])
    columns = slice(target, target + 1) if schema.per_target else slice(None)
    truth, weight = held.y[rows, columns], held.weight[rows, None].astype(float)
    weight, truth = weight * ~np.isnan(truth), np.nan_to_num(truth)
    if schema.targets.task == "classification":
        truth = 1.0 * (truth == np.arange(len(schema.targets.levels[0])))
    sums, counts = (
        np.zeros((which.max() + 1, *truth.shape)),
        np.zeros((which.max() + 1, len(truth), 1)),
    )
    for member, candidate in zip(members, which, strict=True):
        row, blueprints = roster.members[member], roster.blueprints
        split, loss = (
            int(row["split"]),
            blueprints.architectures[blueprints.architecture[row["settings"]]].loss,
        )
        mean, scale = (a[split, columns] for a in (roster.scaling.y_mean, roster.scaling.y_scale))
        values = meaning.predictions(
            record.state.held_out[member].reshape(-1, sizes[split]).T, loss, mean, scale
        )
        counted = np.ones(sizes[split], bool)
        if held.part == SAMPLE:
            unseen = _out_of_bag(record, member)
            unseen = unseen[spaced(len(unseen), SAMPLE_ROWS)]
            counted = unseen[spaced(len(unseen), held.most)]
        at = start[split] + np.flatnonzero(counted)
        sums[candidate, at] += values[counted]
        counts[candidate, at] += 1
    if schema.targets.task == "regression":
        weight /= roster.scaling.y_spread[splits[0], columns] ** 2
    # Where a candidate has no prediction, it counts as the mean of those that have one.
    covered = counts.sum(axis=0)
    values = np.where(
        counts > 0, sums / np.maximum(counts, 1), sums.sum(axis=0) / np.maximum(covered, 1)
    )
    return values, truth, weight * (covered > 0)


def _select(values: np.ndarray, truth: np.ndarray, weight: np.ndarray, task: str) -> np.ndarray:
    """How often each candidate is picked, up to the pick after which the error was least."""
    if task == "regression":
        values = ((values - truth) * np.sqrt(weight)).reshape(len(values), -1)
    elif task == "classification":
        values, weight = (values * truth).sum(axis=2), weight[:, 0]
    else:
        values, weight = (
            np.where(truth > 0, values, 1 - values).reshape(len(values), -1),
            weight.reshape(-1),
        )
    picks, total, best = (
        np.zeros(len(values)),
        np.zeros(values.shape[1]),
        (np.inf, np.ones(len(values))),
    )
    for count in range(1, _GREEDY_PICKS + 1):
        with np.errstate(all="ignore"):
            mixed = (total + values) / count
            errors = (
                (mixed**2).sum(axis=1) if task == "regression" else -np.log(mixed + 1e-15) @ weight
            )
        pick = np.nan_to_num(errors, nan=np.inf).argmin()
        picks[pick], total = picks[pick] + 1, total + values[pick]
        if errors[pick] < best[0]:
            best = errors[pick], picks.copy()
    return best[1]
