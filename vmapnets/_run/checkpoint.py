"""Writes a run to a file every few seconds, and lets the same call go on from it."""

import hashlib
import os
import time
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._data.encode.encodings import input_names
from vmapnets._data.matrices import checksum
from vmapnets._data.split.splits import TRAIN, VALIDATION
from vmapnets._io import format
from vmapnets._model.custom.identity import saved_scorer
from vmapnets._run.pauses import PausesPassed
from vmapnets._run.run_state import RunState
from vmapnets._settings.functions import describe
from vmapnets._settings.mlp import FIELDS, LATER_FIELDS
from vmapnets._settings.network import Network
from vmapnets._settings.options import Halving
from vmapnets._state.consistency import check_run
from vmapnets._state.recipes import Recipes
from vmapnets._state.record import Record
from vmapnets._util import atomic, checks

INTERVAL_SECONDS = 3.0
_TIME_SHARE = 0.02  # of the run, at most, goes to writing
_NOTICE_SECONDS = 0.4  # for the workers to reach the end of a round and hand in


class Checkpoint:
    """`record` and `data` are what to train: as the file has them, if there is one."""

    def __init__(
        self, path: str | os.PathLike[str], record: Record, data: Dataset, prune: Halving | None
    ) -> None:
        self.path, self.record, self.data, self.passed = Path(path), record, data, PausesPassed()
        self.call = fingerprint(record, prune)
        self._due, self._asked = time.monotonic() + INTERVAL_SECONDS, False
        self._stamp, self._has_warned = _stamp(self.path), False
        if self._stamp:
            self._resume(prune)

    def begin(self) -> None:
        """A path that cannot be written is an error before training."""
        if not self._stamp:
            self._write(self.record)
        atomic.remove_drafts(self.path)

    def tick(self, run_state: RunState) -> None:
        now = time.monotonic()
        if not self._asked and now >= self._due - _NOTICE_SECONDS:
            run_state.snapshot, self._asked = run_state.snapshot + 1, True
        elif now >= self._due:
            self.save(run_state)
            pause = max(INTERVAL_SECONDS, (time.monotonic() - now) / _TIME_SHARE)
            self._due, self._asked = time.monotonic() + pause, False

    def save(self, run_state: RunState) -> None:
        with run_state.lock:
            state = run_state.state.copy()
        try:
            self._write(replace(self.record, state=state))
        except OSError as error:
            if not self._has_warned:
                checks.warn(
                    f"The checkpoint was not written ({error}). Training goes on, "
                    "and the file stands as it is."
                )
            self._has_warned = True

    def _write(self, record: Record) -> None:
        if _stamp(self.path) not in (None, self._stamp):
            raise FileExistsError(f"another run has written to {str(self.path)!r}")
        try:
            format.save_study(self.path, record, {"call": self.call} | asdict(self.passed))
        finally:  # Ctrl-C may come after the file is in place
            self._stamp = _stamp(self.path)

    def _resume(self, prune: Halving | None) -> None:
        """Members go on with the scaling and the rows that they began with."""
        saved, mark = format.load_checkpoint(self.path)
        if saved is None:
            raise self._foreign("by save()")
        fresh, members = self.record, saved.roster.members
        schema = replace(fresh.roster.schema, inputs=saved.roster.schema.inputs)
        roster = replace(fresh.roster, schema=schema, scaling=saved.roster.scaling)
        record = replace(
            fresh, roster=roster, state=saved.state, splits=saved.splits, held_out=saved.held_out
        )
        data = replace(self.data, inputs=schema.inputs, splits=saved.splits, scaling=roster.scaling)
        is_alike = schema.inputs.width == self.data.inputs.width and np.array_equal(
            members, roster.members
        )
        if is_alike and mark["call"] != self.call:
            is_alike = mark["version"] == 1 and mark["call"] == fingerprint(record, prune)
            is_alike = is_alike and _was_split_otherwise(saved, fresh, data)
        if not is_alike:
            raise self._foreign("with other data, MLPs or arguments")
        data.check_rows()
        check_run(roster, saved.state, Recipes.of(record, data))
        self.record, self.data, self.passed = (
            record,
            data,
            PausesPassed(mark["rung"], mark["watched"]),
        )

    def _foreign(self, cause: str) -> ValueError:
        return ValueError(
            f"{str(self.path)!r} is not a checkpoint of this call: it was made {cause}. "
            "It is untouched. Delete it, or choose another path."
        )


def _was_split_otherwise(saved: Record, fresh: Record, data: Dataset) -> bool:
    """The first release kept rows of no weight in its lists, and parted the copies of a row."""
    if saved.options.split_seed != fresh.options.split_seed:
        return False
    splits = data.splits
    shared = (np.isin(splits.of(s, VALIDATION), splits.of(s, TRAIN)) for s in range(len(splits)))
    return data.table.counted is not None or (not data.validation_data and any(map(np.any, shared)))


def _stamp(path: Path) -> tuple[int, int] | None:
    """It changes whenever the file is written."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_mtime_ns


# MERGED: A digest of a call, by which its checkpoint is known.


def fingerprint(record: Record, prune: Halving | None) -> str:
    """Of everything that decides the result. Where it runs does not."""
    roster, options, splits, validation_data = (
        record.roster,
        record.options,
        record.splits,
        record.validation_data,
    )
    schema, values = roster.schema, roster.settings.values
    # A later field counts only where it is used, so that an older checkpoint keeps its digest.
    fields = [n for n in FIELDS if n not in LATER_FIELDS or values[n] != [LATER_FIELDS[n]]]
    described: tuple[object, ...] = (
        {name: list(map(_described, values[name])) for name in fields},
        checksum(*map(roster.settings.codes.get, fields), splits.rows, splits.count),
        record.checksums,
        validation_data.checksums(None) if validation_data else None,
        (input_names(schema.inputs), schema.targets.task, schema.per_target),
        [
            None if labels is None else labels.tolist()
            for labels in (schema.keys, *schema.targets.levels)
        ],
        (options.paired, options.standardize, options.metric, options.keep),
        prune and (prune.min_epochs, float(prune.factor)),
    )
    if record.scorer or record.pretrained:
        scorer = record.scorer and saved_scorer(record.scorer)
        described += scorer, record.pretrained and record.pretrained.checksum()
    described += tuple(a.own.digests for a in roster.architectures if a.network)
    return hashlib.sha256(repr(described).encode(errors="backslashreplace")).hexdigest()


def _described(value: object) -> object:
    if isinstance(value, Network):
        return value.name
    return describe(value) if callable(value) else value
