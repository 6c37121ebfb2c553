"""Holds how far members have come in training, in a form that belongs to no engine or device."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vmapnets._model.vectors import Vectors, filled
from vmapnets._rules.stopping import DIVERGED, PROGRESS, RUNNING
from vmapnets._util.arrays import MEMBERS, Floats, Ints, Mask, N, Records, Values, Words

SCORED_PARTS = ("train", "val", "test")  # the rows on which a member is scored
VECTORS = ("weights", "best", "moments", "train_losses", "val_losses", "held_out")
HISTORIES = ("train_losses", "val_losses")
TEXTS = ("engine", "device", "fault")
_ARRAYS = ("progress", "scores", *TEXTS)
_SCORED = ("scores", "fault", "held_out")  # the columns that scoring fills in


@dataclass(frozen=True)
class State:
    """A column over the members for each field. `Architecture.blocks` lays out the weights."""

    progress: Records[MEMBERS]  # PROGRESS
    scores: Floats[MEMBERS, N, N]  # (members, SCORED_PARTS, SCORE_COLUMNS)
    engine: Values[MEMBERS]  # the name of the engine that trained the member
    device: Values[MEMBERS]
    fault: Values[MEMBERS]  # why the metric could not score the member, or ""
    weights: Vectors  # the latest weights; empty before training
    best: Vectors  # the weights of the best epoch, if the member has patience
    moments: Vectors  # first and then second moments, or the leaves of a custom optimizer's state
    train_losses: Vectors  # a loss for each epoch
    val_losses: Vectors
    held_out: Vectors  # outputs on some held-out rows, for a greedy ensemble

    @classmethod
    def fresh(cls, members: int, score_count: int) -> "State":
        progress = np.zeros(members, PROGRESS)
        progress["best_loss"] = np.inf
        progress["train_loss"] = progress["val_loss"] = np.nan
        scores = np.full((members, len(SCORED_PARTS), score_count), np.nan)
        engine, device, fault = (filled(members, "") for _ in TEXTS)
        vectors = (Vectors.empty(members) for _ in VECTORS)
        return cls(progress, scores, engine, device, fault, *vectors)

    @classmethod
    def joined(cls, parts: Sequence["State"]) -> "State":
        arrays = (np.concatenate([getattr(part, name) for part in parts]) for name in _ARRAYS)
        vectors = (Vectors.joined(getattr(part, name) for part in parts) for name in VECTORS)
        columns: list[Any] = [*arrays, *vectors]
        return cls(*columns)

    def __getstate__(self) -> tuple[dict[str, Any], Mask[MEMBERS]]:
        state, best_is_last = self.without_duplicate_best()
        return vars(state), best_is_last

    def __setstate__(self, pickled: tuple[dict[str, Any], Mask[MEMBERS]]) -> None:
        vars(self).update(vars(State(**pickled[0]).with_duplicate_best(pickled[1])))

    def without_duplicate_best(self) -> tuple["State", Mask[MEMBERS]]:
        """Drop the best weights that are also the latest, and return a mask of those members."""
        best_is_last = self.best.lies_at(self.weights) & (self.best.lengths > 0)
        return replace(self, best=self.best.where(~best_is_last, Vectors.empty(1))), best_is_last

    def with_duplicate_best(self, best_is_last: Mask[MEMBERS]) -> "State":
        return replace(self, best=self.weights.where(best_is_last, self.best))

    def __len__(self) -> int:
        return len(self.progress)

    @property
    def status(self) -> Words[MEMBERS]:
        return self.progress["status"]

    def kept(self) -> Vectors:
        """Return the weights that each member predicts with."""
        return self.best.where(has_best(self.progress), self.weights)

    def take(self, members: Ints[MEMBERS]) -> "State":
        arrays = (getattr(self, name).take(members, 0) for name in _ARRAYS)
        return State(*arrays, *(getattr(self, name).take(members) for name in VECTORS))

    def copy(self) -> "State":
        return self.take(np.arange(len(self)))

    def put(self, members: Ints[MEMBERS], other: "State", but: tuple[str, ...] = ()) -> None:
        words(self.progress)[members] = words(other.progress)  # Records would copy field by field.
        for name in _ARRAYS[1:]:
            getattr(self, name)[members] = getattr(other, name)
        for name in (name for name in VECTORS if name not in but):
            getattr(self, name).put(members, getattr(other, name))

    def detach(self, members: Ints[MEMBERS]) -> None:
        """Copy the vectors of members that have ended while others go on.

        Otherwise they would keep alive a buffer from every pause, though the others have left it.
        """
        if len(members):
            own, best_is_last = self.take(members).without_duplicate_best()
            copies: dict[str, Any] = {name: getattr(own, name).copy() for name in VECTORS}
            self.put(members, replace(own, **copies).with_duplicate_best(best_is_last))

    def drop(self, mask: Mask[MEMBERS], *names: str) -> None:
        if mask.any():
            for name in names:
                getattr(self, name).drop(mask)

    def shed(self, keep: str) -> None:
        """Let go of what `keep` does not ask for, in the members that have ended."""
        self.drop(self.status == DIVERGED, "weights", "best", "moments", "held_out")
        if keep == "all":
            return
        ended = self.status != RUNNING
        if keep == "weights":
            kept = self.kept().take(np.flatnonzero(ended)).copy()
            self.weights.put(ended, kept)
            self.best.put(ended, kept)
            self.drop(ended, "moments")
        else:
            self.drop(ended, "weights", "best", "moments", "held_out")


class UnscoredState(State):
    """A copy of a State, whose members are scored only when one of `_SCORED` is first read."""

    @classmethod
    def of(cls, state: State, scored: Callable[[], State]) -> "UnscoredState":
        """`scored` returns the same members at the same point, with their scores."""
        copy, columns = object.__new__(cls), vars(state.copy())
        vars(copy).update({name: columns[name] for name in columns if name not in _SCORED})
        vars(copy).update(_scored=scored, _lock=threading.RLock())
        return copy

    def __getattr__(self, name: str) -> Any:
        if name not in _SCORED:
            raise AttributeError(name)
        self.fill_in()
        return vars(self)[name]

    def fill_in(self) -> None:
        with self._lock:
            if "_scored" in vars(self):
                state = self._scored()
                held_out = state.held_out.take(np.arange(len(state)))
                vars(self).update(
                    scores=state.scores.copy(), fault=state.fault.copy(), held_out=held_out
                )
                del vars(self)["_scored"]


def has_best(progress: Records[MEMBERS]) -> Mask[MEMBERS]:
    return np.isfinite(progress["best_loss"])


def words(table: Records[MEMBERS]) -> Words[MEMBERS, N]:
    """View a table whose fields all have four bytes as a matrix of uint32."""
    return table.view(np.uint32).reshape(len(table), table.itemsize // 4)


def copied(table: Records[MEMBERS]) -> Records[MEMBERS]:
    """Copy a table as bytes. `table.copy()` goes field by field, and takes ten times as long."""
    return table.view(np.uint8).copy().view(table.dtype)
