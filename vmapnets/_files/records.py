"""A study, or the networks of an Ensemble or Net, as the contents of a file or a pickle."""

from dataclasses import replace
from typing import get_args

import numpy as np

from vmapnets._arrays import ROWS, TARGETS, Floats
from vmapnets._data.dataset import Schema, Table
from vmapnets._data.seen import Seen
from vmapnets._data.splits import MOST_SPACED, SAMPLE, SAMPLE_ROWS, TEST, TRAIN, Splits
from vmapnets._files import archive, functions, rosters, values
from vmapnets._files.archive import Arrays, Contents, Header, Path
from vmapnets._files.rosters import exactly
from vmapnets._members.calibration import Calibration
from vmapnets._members.consistency import check_lengths, check_state, require, within
from vmapnets._members.recipes import MOST_EPOCHS
from vmapnets._members.record import Donor, HeldOut, Networks, Record, Roster
from vmapnets._members.saved import saved_scorer
from vmapnets._members.state import TEXTS, VECTORS, State
from vmapnets._members.vectors import offsets
from vmapnets._rules.stopping import PROGRESS
from vmapnets._settings import checks
from vmapnets._settings.options import Keep, RunOptions, StudyOptions
from vmapnets._settings.table import distinct

_DONOR = "init."
_SEEN: dict[str, type] = {"is_complete": bool, "is_redrawn": bool, "chance": float}


def dump_networks(kind: str, networks: Networks) -> Contents:
    """A loss or an optimizer goes by name, so that even a pickle needs neither it nor JAX."""
    roster, weights, shares, calibration = networks
    arrays: Arrays = {"shares": shares}
    if calibration:
        arrays |= {"calibration": calibration.values, "calibration.counts": calibration.counts}
    rosters.dump_vectors("weights", weights, arrays)
    header = rosters.dump_roster(roster.without_functions(), arrays)
    return archive.stamped({"kind": kind, "calibrated": bool(calibration)} | header, arrays)


def save_networks(path: Path, kind: str, networks: Networks) -> None:
    named = networks._replace(roster=functions.named(networks.roster))
    archive.write(path, dump_networks(kind, named))


def restore_networks(header: Header, arrays: Arrays) -> Networks:
    roster = rosters.restore_roster(header, arrays)
    weights = rosters.restore_vectors("weights", len(roster), arrays)
    check_lengths("weights", weights.lengths, roster.sizes())
    shares = arrays["shares"].astype(np.float64)
    require(shares.shape == (len(roster),) and ((shares > 0) & (shares <= 1)).all(), "the shares")
    require(len(roster) == 1 or (header["kind"] == "ensemble" and len(roster)), "the members")
    calibration = _calibration(roster.schema, arrays) if header["calibrated"] else None
    return Networks(roster, weights, shares, calibration)


def _calibration(schema: Schema, arrays: Arrays) -> Calibration:
    numbers = arrays["calibration"].astype(np.float64)
    counts = exactly(np.int64, "calibration.counts", arrays)
    shape = schema.key_count, schema.targets.width
    fits = counts.shape == shape and within(counts, numbers.size + 1)
    if schema.targets.task != "regression":
        fits = fits and within(counts, 2) and (np.isfinite(numbers) & (numbers > 0)).all()
    require(fits and numbers.shape == (counts.sum(),) and (numbers >= 0).all(), "the calibration")
    return Calibration(numbers, counts)


def save_study(path: Path, record: Record, checkpoint: Header | None = None) -> None:
    scorer = record.scorer and saved_scorer(record.scorer)
    donor = record.donor and record.donor._replace(roster=functions.named(record.donor.roster))
    named = replace(record, roster=functions.named(record.roster), scorer=scorer, donor=donor)
    archive.write(path, dump_study(named, checkpoint))


def dump_study(record: Record, checkpoint: Header | None = None) -> Contents:
    (state, best_is_last), held_out = record.state.without_twins(), record.held_out
    arrays: Arrays = {
        "best.is_last": best_is_last,
        "scores": state.scores,
        "epochs": record.epochs,
        "splits.rows": record.splits.rows,
        "splits.count": record.splits.count,
        "held_out.y": held_out.y,
        "held_out.weight": held_out.weight,
        "seen": record.seen.marks,
        "column_checksums": record.column_checksums,
    }
    if record.separate:
        arrays |= {"validation.x": record.separate.x, "validation.y": record.separate.y}
    header = {
        "kind": "study",
        "terms": record.options._asdict(),
        "held_out": [held_out.part, held_out.most],
        "validation": record.separate is not None,
        "checksums": record.checksums,
        "seen": {name: getattr(record.seen, name) for name in _SEEN},
        "checkpoint": checkpoint,
        "scorer": values.dump_list([record.scorer] if record.scorer else None),
        "init": record.donor and _dump_donor(record.donor, arrays),
    }
    for name in TEXTS:
        header[name], arrays[name] = distinct(getattr(state, name).tolist())
    rosters.dump_columns("progress", state.progress, arrays)
    for name in VECTORS:
        rosters.dump_vectors(name, getattr(state, name), arrays)
    return archive.stamped(header | rosters.dump_roster(record.roster, arrays), arrays)


def restore_study(header: Header, arrays: Arrays) -> Record:
    roster = rosters.restore_roster(header, arrays)
    state, splits = _state(roster, header, arrays), _splits(roster, arrays)
    separate = _separate(roster, arrays) if header["validation"] else None
    held_out = _held_out(roster, state, splits, header, arrays)
    epochs = exactly(np.int64, "epochs", arrays)
    require(epochs.shape == (len(roster), 2) and within(epochs, MOST_EPOCHS + 1), "the epochs")
    require((epochs[:, 1] >= state.progress["epoch"]).all(), "the epochs")
    of_x, of_rest = header["checksums"]
    marks = exactly(np.uint64, "seen", arrays).reshape(-1)
    seen = Seen(marks, **{name: kind(header["seen"][name]) for name, kind in _SEEN.items()})
    require(0 <= seen.chance <= 1, "the record of rows")
    parts = splits, separate, held_out, (of_x, of_rest), epochs, seen
    of_columns = exactly(np.uint64, "column_checksums", arrays)
    require(of_columns.shape in ((0,), (roster.schema.inputs.width,)), "the checksums")
    (scorer,) = values.restore_list(header["scorer"]) or [None]
    require(scorer is None or callable(scorer), "the metric")
    donor = _restore_donor(header["init"], arrays) if header["init"] else None
    options = _options(header["terms"])
    return Record(roster, state, options, *parts, RunOptions(), of_columns, scorer, donor)


def _dump_donor(donor: Donor, arrays: Arrays) -> Header:
    """As a Net's file within the study's."""
    header, own = dump_networks("net", Networks(*donor, np.ones(1), None))
    arrays |= {_DONOR + name: array for name, array in own.items()}
    return header


def _restore_donor(header: Header, arrays: Arrays) -> Donor:
    own = {name.removeprefix(_DONOR): a for name, a in arrays.items() if name.startswith(_DONOR)}
    roster, weights, _, _ = restore_networks(header, own)
    require(len(roster) == len(roster.settings) == 1 and weights.lengths.all(), "init")
    return Donor(roster, weights)


def load_checkpoint(path: Path) -> tuple[Record | None, Header]:
    """The record, if it is a checkpoint's, and its `call`, `rung`, `watched` and `version`."""
    with archive.reading(path) as (header, arrays):
        if not (mark := header.get("checkpoint")):
            return None, {}
        passed = {name: checks.integer(name, mark[name], 0) for name in ("rung", "watched")}
        mark = {"call": mark["call"], "version": header["version"]} | passed
        return restore_study(header, arrays), mark


def _state(roster: Roster, header: Header, arrays: Arrays) -> State:
    texts = []
    for name in TEXTS:
        require(within(codes := exactly(np.int32, name, arrays), len(header[name])), name)
        texts.append(np.array(list(map(str, header[name])), object)[codes])
    progress = rosters.restore_columns("progress", PROGRESS, arrays)
    vectors = (rosters.restore_vectors(name, len(roster), arrays) for name in VECTORS)
    state = State(progress, arrays["scores"].astype(np.float64), *texts, *vectors)
    best_is_last = exactly(np.bool_, "best.is_last", arrays)
    require(best_is_last.shape == (len(roster),), "best.is_last")
    state = state.with_twins(best_is_last)
    check_state(roster, state)
    return state


def _splits(roster: Roster, arrays: Arrays) -> Splits:
    rows, sizes = (
        exactly(np.int32, "splits.rows", arrays),
        exactly(np.int64, "splits.count", arrays),
    )
    fits = sizes.shape == (len(roster.scaling.x_mean), 4) and within(sizes, rows.size + 1)
    require(fits and rows.shape == (sizes.sum(),), "the splits")
    require((sizes[:, SAMPLE] == np.minimum(sizes[:, TRAIN], SAMPLE_ROWS)).all(), "the splits")
    return Splits(rows, offsets(sizes.reshape(-1)).reshape(-1, 4), sizes)


def _separate(roster: Roster, arrays: Arrays) -> Table:
    x, y = (np.ascontiguousarray(arrays[f"validation.{name}"]) for name in "xy")
    shapes = (len(x), roster.schema.inputs.width), (len(x), roster.schema.targets.width)
    fits = (x.shape, y.shape) == shapes and all(m.dtype in ("f4", "f8") for m in (x, y))
    require(fits and len(x) and _are_targets(roster, y), "the validation rows")
    for column, levels in zip(x.T, roster.schema.inputs.levels, strict=True):
        if levels is not None:  # whose numbers are places among the target means
            require(not ((column < 0) | (column > len(levels))).any(), "the validation rows")
    return Table(x, y, None)


def _held_out(
    roster: Roster, state: State, splits: Splits, header: Header, arrays: Arrays
) -> HeldOut:
    part, most = map(int, header["held_out"])
    require(SAMPLE <= part <= TEST and 0 <= most <= MOST_SPACED, "the held-out rows")
    y, weight = arrays["held_out.y"], arrays["held_out.weight"]
    counts = np.minimum(splits.count[:, part], most)
    shape = counts.sum(), roster.schema.targets.width
    require(y.shape == shape and weight.shape == shape[:1], "the held-out rows")
    require(_are_targets(roster, y) and ((weight >= 0) & (weight <= 1)).all(), "the held-out rows")
    outputs = roster.by_architecture(lambda architecture: architecture.outputs)
    check_lengths("held_out", state.held_out.lengths, outputs * counts[roster.members["split"]])
    return HeldOut(part, most, y, weight)


def _are_targets(roster: Roster, y: Floats[ROWS, TARGETS]) -> bool:
    known, levels = y[~np.isnan(y)], roster.schema.targets.levels
    return bool((np.isin(known, np.arange(len(levels[0]))) if levels else np.isfinite(known)).all())


def _options(saved: Header) -> StudyOptions:
    options = StudyOptions(**{name: saved[name] for name in StudyOptions._fields})
    require(options.keep in get_args(Keep), "what was kept")
    require(isinstance(options.metric, str | None), "the metric")
    checks.integer("split_seed", options.split_seed, 0, 2**32 - 1)
    for name in ("cv", "paired", "standardize"):
        checks.flag(name, getattr(options, name))
    return options
