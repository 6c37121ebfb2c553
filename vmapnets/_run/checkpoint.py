"""Writes a run to a file every few seconds, and lets the same call resume from it."""

import contextlib
import hashlib
import os
import time
from dataclasses import asdict, astuple, replace
from pathlib import Path

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._data.encode.encodings import input_names
from vmapnets._data.matrices import checksum
from vmapnets._io import archive, legacy
from vmapnets._io.format import restore_study, save_study, with_names_only
from vmapnets._model.custom.identity import digests_of, saved_scorer
from vmapnets._model.roster import Roster
from vmapnets._run.pauses import PausesPassed
from vmapnets._run.run_state import RunState
from vmapnets._settings.functions import function_name
from vmapnets._settings.mlp import DEFAULTS, FIELDS
from vmapnets._settings.options import Halving
from vmapnets._state.consistency import check_run
from vmapnets._state.recipes import Recipes
from vmapnets._state.record import Record
from vmapnets._util import checks, interrupts

INTERVAL_SECONDS = 3.0
_TIME_SHARE = 0.02  # At most this share of the run goes to writing.
_NOTICE_SECONDS = 0.4  # Workers get this long to finish a round and hand in their state.


class Checkpoint:
    """The checkpoint of one call. If the file exists, `record` and `data` resume from it."""

    def __init__(
        self, path: str | os.PathLike[str], record: Record, data: Dataset, prune: Halving | None
    ) -> None:
        self.path = Path(path).absolute()  # A callback may change the working directory.
        self.record, self.data, self.passed = record, data, PausesPassed()
        self.call = digest_of_call(record, prune)
        self._due, self._asked = time.monotonic() + INTERVAL_SECONDS, False
        self._stamp, self._has_warned = _stamp(self.path), False
        if self._stamp:
            self._resume(prune)

    def begin(self) -> None:
        """Write the first checkpoint, so that an unwritable path fails before training."""
        self._named = with_names_only(self.record)  # Functions are traced once, as they train.
        if not self._stamp:
            with contextlib.suppress(FileExistsError):  # The next write warns of the other run.
                self._write(self._named)

    def tick(self, run_state: RunState) -> None:
        """Ask the workers for their state shortly before a write is due, and write when it is."""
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
            interrupts.interruptible(lambda: self._write(replace(self._named, state=state)))
        except OSError as error:
            if not self._has_warned:
                checks.warn(
                    f"The checkpoint was not written ({error}). Training continues, "
                    "and the file stands as it is."
                )
            self._has_warned = True

    def _write(self, record: Record) -> None:
        if _stamp(self.path) not in (None, self._stamp):
            raise FileExistsError(f"another run has written to {str(self.path)!r}")
        try:
            save_study(self.path, record, {"call": self.call} | asdict(self.passed))
        finally:  # Ctrl-C may come after the file is in place.
            self._stamp = _stamp(self.path)

    def _resume(self, prune: Halving | None) -> None:
        """Check that the file is this call's. Members keep the scaling and rows they began with."""
        with archive.reading(self.path) as (header, arrays):
            if mark := header.get("checkpoint"):
                call, saved = mark["call"], restore_study(header, arrays)
                passed = PausesPassed(*(checks.integer(n, mark[n], 0) for n in ("rung", "watched")))
        if not mark:
            raise self._foreign("by save()")
        fresh, state = self.record, saved.state
        splits = replace(saved.splits, first_rows=fresh.splits.first_rows)
        schema = replace(fresh.roster.schema, inputs=saved.roster.schema.inputs)
        members, originals = fresh.roster.members.copy(), len(fresh.splits.originals)
        if len(members) == len(saved.roster):  # Each keeps its copy of the splits.
            copy = saved.roster.members["split"] // originals
            members["split"] = copy * originals + members["split"] % originals
        if not np.array_equal(members, saved.roster.members):
            raise self._foreign("with other data, MLPs or arguments")
        roster = Roster(schema, fresh.roster.settings, saved.roster.scaling, members)
        record = replace(fresh, roster=roster, state=state, splits=splits, held_out=saved.held_out)
        data = replace(self.data, inputs=schema.inputs, splits=splits, scaling=roster.scaling)
        is_alike = schema.inputs.width == self.data.inputs.width
        if is_alike and call != self.call:
            is_alike = legacy.is_checkpoint_of(header, fresh, record, data, prune)
        if not is_alike:
            raise self._foreign("with other data, MLPs or arguments")
        data.check_rows()
        check_run(roster, state, Recipes.of(record, data))
        self.record, self.data, self.passed = record, data, passed

    def _foreign(self, cause: str) -> ValueError:
        return ValueError(
            f"{str(self.path)!r} is not a checkpoint of this call: it was made {cause}. "
            "It is untouched. Delete it, or choose another path."
        )


def _stamp(path: Path) -> tuple[int, int] | None:
    """Return a value that changes whenever the file is written, or None if there is no file."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_mtime_ns


def digest_of_call(record: Record, prune: Halving | None) -> str:
    """Digest everything that decides a call's result, which leaves out where it runs."""
    roster, schema, splits = record.roster, record.roster.schema, record.splits.originals
    settings, extra = roster.settings, record.validation_data
    # A field counts only where it is set, so that a new field of MLP changes no digest.
    names = [name for name in FIELDS if settings.values[name] != [DEFAULTS[name]]]
    described = (
        {n: [function_name(v) if callable(v) else v for v in settings.values[n]] for n in names},
        checksum(*map(settings.codes.get, names), splits.rows, splits.count, splits.groups),
        # Another version of JAX does no harm if it gives the same traces.
        [digest.partition(":")[2] for digest in digests_of(roster.architectures)],
        (record.checksums, extra and extra.checksums(None)),
        (input_names(schema.inputs), schema.targets.task, schema.per_target),
        [None if own is None else own.tolist() for own in (schema.keys, *schema.targets.levels)],
        [getattr(record.options, name) for name in ("paired", "standardize", "metric", "keep")],
        prune and (prune.min_epochs, float(prune.factor)),
        record.scorer and astuple(saved_scorer(record.scorer)),
        record.pretrained and record.pretrained.checksum(),
    )
    return hashlib.sha256(repr(described).encode(errors="backslashreplace")).hexdigest()
