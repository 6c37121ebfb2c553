"""Writes a run to a file every few seconds, and lets the same call go on from it."""

import contextlib
import dis
import hashlib
import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from vmapnets import _atomic
from vmapnets._data.matrices import checksum
from vmapnets._files import records
from vmapnets._members.record import Record
from vmapnets._run.board import Board
from vmapnets._settings import checks
from vmapnets._settings.mlp import function_name
from vmapnets._settings.options import Halving

INTERVAL_SECONDS = 3.0
_TIME_SHARE = 0.02  # of the run, at most, goes to writing
_NOTICE_SECONDS = 0.4  # for the workers to reach the end of a round and hand in
_DEPTH = 4  # of the functions and values inside a user's function that are looked at


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str], record: Record, prune: Halving | None) -> None:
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
            state = board.state.copy()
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
            cause = "by save()" if saved is None else "with other data, MLPs or arguments"
            raise ValueError(
                f"{str(self.path)!r} is not a checkpoint of this call: it was made {cause}. "
                "It is untouched. Delete it, or choose another path."
            )
        records.check_state(self.record.roster, saved.state)
        self.record.state.put(np.arange(len(saved.state)), saved.state)
        self.rung = int(mark["rung"])


def _fingerprint(record: Record, prune: Halving | None) -> str:
    """Of everything that decides the result. Where it runs does not."""
    roster, terms, splits, separate = record.roster, record.terms, record.splits, record.separate
    schema = roster.schema
    described = (
        {
            name: [_describe(v) if callable(v) else v for v in values]
            for name, values in roster.settings.values.items()
        },
        checksum(*roster.settings.codes.values(), splits.rows, splits.count),
        record.checksums,
        separate.checksums(None) if separate else None,
        (schema.inputs.input_names, schema.targets.task, schema.per_target),
        [
            None if labels is None else labels.tolist()
            for labels in (schema.keys, *schema.targets.levels)
        ],
        (terms.paired, terms.standardize, terms.metric, terms.keep),
        prune and (prune.min_epochs, float(prune.factor)),
    )
    return hashlib.sha256(repr(described).encode(errors="backslashreplace")).hexdigest()


def _describe(value: Any, depth: int = _DEPTH) -> Any:
    """A user's function by its code and the numbers it holds, the same in every process."""
    if isinstance(value, int | float | np.number):
        return float(value)
    if hasattr(type(value), "__array__") and np.asarray(value).dtype.kind in "biuf":
        return checksum(np.asarray(value).reshape(-1))
    if isinstance(value, CodeType):
        constants = [c for c in value.co_consts if isinstance(c, int | float | tuple | CodeType)]
        return value.co_code, value.co_names, [_describe(c, depth) for c in constants]
    if isinstance(value, tuple):
        return [_describe(item, depth) for item in value]
    if not callable(value):
        return None
    parts = _parts(value) if depth else []
    return function_name(value), [_describe(part, depth - 1) for part in parts]


def _parts(function: Any) -> list[Any]:
    if isinstance(function, partial):
        return [function.func, *function.args, *function.keywords.values()]
    if hasattr(function, "__wrapped__"):  # as by jax.jit
        return [function.__wrapped__]
    if not isinstance(function, FunctionType):
        return [] if isinstance(function, type) else [*getattr(function, "__dict__", {}).values()]
    code, keywords = function.__code__, function.__kwdefaults__ or {}
    parts = [code, function.__defaults__, *keywords.values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that is not yet assigned
            parts.append(cell.cell_contents)
    names = (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
    return parts + [function.__globals__.get(name) for name in names]
