"""Saving and loading a study, or the networks of an Ensemble or Net."""

from typing import Any

import numpy as np

from vmapnets._data.dataset import Table
from vmapnets._data.splits import SAMPLE, TEST, Splits
from vmapnets._files import archive, rosters
from vmapnets._files.archive import Path, require
from vmapnets._files.rosters import Arrays
from vmapnets._members.record import HeldOut, Record, Roster, Terms
from vmapnets._members.state import PARTS, PROGRESS, SCORES, STATUSES, VECTORS, State
from vmapnets._members.vectors import Vectors, offsets
from vmapnets._settings.table import distinct

_TERMS = ("cv", "folds", "paired", "standardize", "split_seed", "metric", "keep")


def save_networks(
    path: Path, kind: str, roster: Roster, weights: Vectors, shares: np.ndarray
) -> None:
    arrays = {"shares": shares}
    rosters.dump_vectors("weights", weights, arrays)
    archive.write(path, {"kind": kind} | rosters.dump_roster(roster, arrays), arrays)


def restore_networks(header: dict[str, Any], arrays: Arrays) -> tuple[Roster, Vectors, np.ndarray]:
    roster = rosters.restore_roster(header, arrays)
    weights = rosters.restore_vectors("weights", len(roster), arrays)
    rosters.check_lengths("weights", weights, roster.sizes())
    require(arrays["shares"].shape == (len(roster),), "the shares")
    require(len(roster) == 1 or (header["kind"] == "ensemble" and len(roster)), "the members")
    return roster, weights, arrays["shares"].astype(np.float64)


def save_study(path: Path, record: Record, checkpoint: dict[str, Any] | None = None) -> None:
    state, held_out = record.state, record.held_out
    arrays = {
        "scores": state.scores,
        "epochs": record.epochs,
        "splits.rows": record.splits.rows,
        "splits.count": record.splits.count,
        "held_out.y": held_out.y,
        "held_out.weight": held_out.weight,
    }
    if record.separate:
        arrays |= {"validation.x": record.separate.x, "validation.y": record.separate.y}
    header = {
        "kind": "study",
        "terms": {name: getattr(record.terms, name) for name in _TERMS},
        "held_out": [held_out.part, held_out.most],
        "validation": record.separate is not None,
        "checksums": record.checksums,
        "checkpoint": checkpoint,
    }
    for name in ("engine", "device"):
        header[name], arrays[name] = distinct(getattr(state, name).tolist())
    rosters.dump_columns("progress", state.progress, arrays)
    for name in VECTORS:
        rosters.dump_vectors(name, getattr(state, name), arrays)
    archive.write(path, header | rosters.dump_roster(record.roster, arrays), arrays)


def restore_study(header: dict[str, Any], arrays: Arrays) -> Record:
    roster = rosters.restore_roster(header, arrays)
    schema, count = roster.schema, len(roster)
    engine, device = (
        np.array(list(map(str, header[name])), object)[arrays[name]]
        for name in ("engine", "device")
    )
    state = State(
        rosters.restore_columns("progress", PROGRESS, arrays),
        arrays["scores"].astype(np.float64),
        engine,
        device,
        *(rosters.restore_vectors(name, count, arrays) for name in VECTORS),
    )
    check_state(roster, state)
    rows, sizes = arrays["splits.rows"].astype(np.int32), arrays["splits.count"].astype(np.int64)
    fits = sizes.shape == (len(roster.scaling.x_mean), 4) and rosters.within(sizes, rows.size + 1)
    require(fits and rows.shape == (sizes.sum(),), "the splits")
    splits = Splits(rows, offsets(sizes.reshape(-1)).reshape(-1, 4), sizes)
    separate = None
    if header["validation"]:
        x, y = (np.ascontiguousarray(arrays[f"validation.{name}"]) for name in "xy")
        shapes = (len(x), len(schema.inputs.levels)), (len(x), schema.targets.width)
        fits = (x.shape, y.shape) == shapes and all(m.dtype in ("f4", "f8") for m in (x, y))
        require(fits, "the validation rows")
        separate = Table(x, y, None)
    part, most = map(int, header["held_out"])
    require(SAMPLE <= part <= TEST and most >= 0, "the held-out rows")
    held_out = HeldOut(part, most, arrays["held_out.y"], arrays["held_out.weight"])
    epochs = arrays["epochs"].astype(np.int64)
    require(epochs.shape == (count, 2) and rosters.within(epochs, 2**32), "the epochs")
    terms = Terms(**{name: header["terms"][name] for name in _TERMS})
    require(terms.keep in ("all", "weights", "scores"), "what was kept")
    of_x, of_rest = header["checksums"]
    return Record(roster, state, terms, splits, separate, held_out, (of_x, of_rest), epochs)


def check_state(roster: Roster, state: State) -> None:
    """The fused engine trusts these lengths with its unchecked loads and stores."""
    count, sizes, progress = len(roster), roster.sizes(), state.progress
    require(progress.shape == state.engine.shape == state.device.shape == (count,), "the progress")
    require(state.scores.shape == (count, len(PARTS), len(SCORES)), "the scores")
    require(rosters.within(state.status, len(STATUSES)), "the status")
    is_custom = roster.settings.column("optimizer", callable)[roster.members["settings"]]
    rosters.check_lengths("weights", state.weights, sizes)
    rosters.check_lengths("best", state.best, sizes)
    built_in = np.flatnonzero(~is_custom)
    rosters.check_lengths("moments", state.moments.take(built_in), 2 * sizes[built_in])
    require((state.train_losses.lengths == progress["epoch"]).all(), "the history")
    require((state.val_losses.lengths <= progress["epoch"]).all(), "the history")


def load_checkpoint(path: Path) -> tuple[Record | None, dict[str, Any]]:
    with archive.reading(path) as (header, arrays):
        mark = header.get("checkpoint")
        return (restore_study(header, arrays), dict(mark)) if mark else (None, {})
