"""Writes a run to a file every few seconds, and lets the same call go on from it."""

import hashlib
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vmapnets import _atomic
from vmapnets._data.matrices import checksum
from vmapnets._files import records
from vmapnets._members.record import Record
from vmapnets._run.board import Board
from vmapnets._settings import checks
from vmapnets._settings.mlp import function_name

INTERVAL_SECONDS = 3.0
_TIME_SHARE = 0.02  # of the run, at most, goes to writing
_NOTICE_SECONDS = 0.4  # for the workers to reach the end of a round and hand in


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str], record: Record, prune: object) -> None:
        self.path, self.record, self.rung = Path(path), record, 0
        self.call = _fingerprint(record, prune)
        self._due, self._asked, self._failed = time.monotonic() + INTERVAL_SECONDS, False, False
        if self.path.exists():
            self._resume()
        else:
            self._write(record)  # a path that cannot be written is an error before training
        _atomic.remove_drafts(self.path)

    def tick(self, board: Board) -> None:
        now = time.monotonic()
        if not self._asked and now >= self._due - _NOTICE_SECONDS:
            board.snapshot, self._asked = board.snapshot + 1, True
        elif now >= self._due:
            self.save(board)
            pause = max(INTERVAL_SECONDS, (time.monotonic() - now) / _TIME_SHARE)
            self._due, self._asked = time.monotonic() + pause, False

    def save(self, board: Board) -> None:
        with board.lock:
            state = board.state.take(np.arange(len(board.state)))
        try:
            self._write(replace(self.record, state=state))
        except OSError as error:
            if not self._failed:
                checks.warn(
                    f"The checkpoint was not written ({error}). Training goes on, "
                    "and the earlier one stands."
                )
            self._failed = True

    def _write(self, record: Record) -> None:
        records.save_study(self.path, record, {"call": self.call, "rung": self.rung})

    def _resume(self) -> None:
        saved, mark = records.load_checkpoint(self.path)
        if saved is None or mark.get("call") != self.call:
            raise ValueError(
                f"{str(self.path)!r} is not a checkpoint of this call: it was made with other "
                "data, MLPs or arguments. It is untouched. Delete it, or choose another path."
            )
        records.check_state(self.record.roster, saved.state)
        self.record.state.put(np.arange(len(saved.state)), saved.state)
        self.rung = int(mark["rung"])


def _fingerprint(record: Record, prune: object) -> str:
    """Of everything that decides the result. Where it runs does not."""
    roster, terms, splits, separate = record.roster, record.terms, record.splits, record.separate
    schema = roster.schema
    described = (
        {name: list(map(_describe, values)) for name, values in roster.settings.values.items()},
        checksum(*roster.settings.codes.values(), splits.rows, splits.count),
        record.checksums,
        separate.checksums(None) if separate else None,
        (schema.inputs.input_names, schema.targets.task, schema.per_target),
        [
            None if labels is None else labels.tolist()
            for labels in (schema.keys, *schema.targets.levels)
        ],
        (terms.paired, terms.standardize, terms.metric, terms.keep, prune),
    )
    return hashlib.sha256(repr(described).encode(errors="backslashreplace")).hexdigest()


def _describe(value: Any) -> Any:
    if not callable(value):
        return value
    code = getattr(value, "__code__", None)
    captured = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
    bound = [*getattr(value, "args", ()), *getattr(value, "keywords", {}).values()]
    numbers = [
        c
        for c in (*(code.co_consts if code else ()), *captured, *bound)
        if isinstance(c, int | float)
    ]
    return function_name(value), code.co_names if code else None, numbers
