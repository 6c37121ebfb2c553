"""Predictions on rows that a member did not train on, and a greedy ensemble chosen by them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vmapnets import _hashing
from vmapnets._data.matrices import checksum
from vmapnets._data.splits import SAMPLE, SAMPLE_ROWS, TEST, TRAIN, spaced
from vmapnets._members import outputs as meaning
from vmapnets._members.record import Record
from vmapnets._members.vectors import offsets
from vmapnets._results import forward
from vmapnets._settings import checks
from vmapnets._settings.table import combinations, groups

_GREEDY_PICKS = 50


def predict_held_out(record: Record, X: Any) -> np.ndarray:
    schema = record.roster.schema
    matrix = schema.inputs.matrix(X)
    if checksum(matrix) != record.checksums[0]:
        raise ValueError(
            "predict_held_out takes the X that was trained on, with the same rows in the same "
            "order. For other rows, use predict."
        )
    configs, config = np.unique(record.roster.members["config"], return_inverse=True)
    shape = len(configs), len(matrix), forward.result_width(schema)
    checks.require_memory(
        "The predictions",
        16.0 * np.prod(shape, dtype=float),
        "Take them from a slice of the study.",
    )
    sums, counts = np.zeros((2, *shape))
    for piece in _held_out_pieces(record, matrix):
        for slot, values in zip(config[piece.members], piece.values, strict=True):
            sums[slot, piece.rows, piece.columns] += values
            counts[slot, piece.rows, piece.columns] += 1
    counts[counts == 0] = np.nan
    sums /= counts
    return forward.as_predictions(schema, sums) if schema.targets.task == "regression" else sums


def _held_out_pieces(record: Record, matrix: np.ndarray) -> Iterator[forward.Piece]:
    roster, weights, members = record.roster, record.state.kept(), record.roster.members

    def test_rows(member: int) -> np.ndarray:
        return record.splits.of(members["split"][member], TEST)

    def out_of_bag_rows(member: int) -> np.ndarray:
        rows = record.splits.of(members["split"][member], TRAIN)
        return np.setdiff1d(rows, rows[~_out_of_bag(record, member)])  # a fold may repeat a row

    yield from forward.pieces(roster, weights, matrix, np.arange(len(roster)), test_rows)
    bagged = np.flatnonzero(roster.settings.column("bootstrap")[members["settings"]])
    for same_seed in groups(roster.settings.codes["seed"][members["settings"][bagged]]):
        yield from forward.pieces(roster, weights, matrix, bagged[same_seed], out_of_bag_rows)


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
    usable = record.state.held_out.lengths > 0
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


def _candidates(
    record: Record, members: np.ndarray, which: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(candidates, rows, columns) of predictions, and the truth and the weights of those rows."""
    roster, held, schema = record.roster, record.held_out, record.roster.schema
    sizes = np.minimum(record.splits.count[:, held.part], held.most)
    splits, split = np.unique(roster.members["split"][members], return_inverse=True)
    starts, sizes = offsets(sizes)[splits], sizes[splits]
    rows = np.concatenate(list(map(np.arange, starts, starts + sizes)))
    target = int(roster.members["target"][members[0]])
    columns = slice(target, target + 1) if schema.per_target else slice(None)
    truth = held.y[rows, columns]
    weight, truth = held.weight[rows, None].astype(float) * ~np.isnan(truth), np.nan_to_num(truth)
    if schema.targets.task == "classification":
        truth = 1.0 * (truth == np.arange(len(schema.targets.levels[0])))
    elif schema.targets.task == "regression":
        weight /= roster.scaling.y_spread[splits[0], columns] ** 2
    sums = np.zeros((which.max() + 1, *truth.shape))
    counts = np.zeros((len(sums), len(truth), 1))
    for member, candidate, first in zip(members, which, offsets(sizes)[split], strict=True):
        places, values = _kept_predictions(record, member, columns)
        sums[candidate, first + places] += values
        counts[candidate, first + places] += 1
    # Where a candidate has no prediction, it counts as the mean of those that have one.
    covered = counts.sum(axis=0)
    consensus = sums.sum(axis=0) / np.maximum(covered, 1)
    values = np.where(counts > 0, sums / np.maximum(counts, 1), consensus)
    return values, truth, weight * (covered > 0)


def _kept_predictions(record: Record, member: int, columns: slice) -> tuple[np.ndarray, np.ndarray]:
    """Which of its split's kept rows the member did not train on, and what it predicts there."""
    roster, held, row = record.roster, record.held_out, record.roster.members[member]
    architecture = roster.blueprints.architectures[roster.blueprints.architecture[row["settings"]]]
    outputs = record.state.held_out[member].reshape(architecture.widths[-1], -1).T
    places = np.arange(len(outputs))
    if held.part == SAMPLE:
        unseen = _out_of_bag(record, member)
        for most in (SAMPLE_ROWS, held.most):
            unseen = unseen[spaced(len(unseen), most)]
        places = places[unseen]
    mean, scale = (
        a[row["split"], columns] for a in (roster.scaling.y_mean, roster.scaling.y_scale)
    )
    return places, meaning.predictions(outputs[places], architecture.loss, mean, scale)


def _select(values: np.ndarray, truth: np.ndarray, weight: np.ndarray, task: str) -> np.ndarray:
    """How often each candidate is picked, up to the pick after which the error was least."""
    # Each candidate becomes a vector that mixes linearly: its residuals, or the probabilities
    # that it gives to the true labels.
    if task == "regression":
        values = values - truth
    elif task == "classification":
        values = (values * truth).sum(axis=2)
    else:
        values = np.where(truth > 0, values, 1 - values)
    values, weight = values.reshape(len(values), -1), weight.reshape(-1)
    picks, total = np.zeros(len(values)), np.zeros(len(weight))
    least, best = np.inf, np.ones(len(values))
    for count in range(1, _GREEDY_PICKS + 1):
        with np.errstate(all="ignore"):
            mixed = (total + values) / count
            errors = (mixed**2 if task == "regression" else -np.log(mixed + 1e-15)) @ weight
        pick = np.nan_to_num(errors, nan=np.inf).argmin()
        picks[pick] += 1
        total += values[pick]
        if errors[pick] < least:
            least, best = errors[pick], picks.copy()
    return best
