"""How far members have come, in a form that belongs to no engine and no device."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

# Files hold these numbers: add to the end only.
STATUSES = ("running", "finished", "early_stopped", "pruned", "diverged", "interrupted", "no_data")
RUNNING, FINISHED, EARLY_STOPPED, PRUNED, DIVERGED, INTERRUPTED, NO_DATA = range(len(STATUSES))

PROGRESS = np.dtype(
    [
        ("status", "u4"),
        ("epoch", "u4"),  # epochs completed
        ("batch", "u4"),  # batches completed in this epoch
        ("updates", "u4"),  # steps that changed the weights, which a batch of no weight does not
        ("loss_sum", "f4"),  # of this epoch so far
        ("weight_sum", "f4"),
        ("best_loss", "f4"),  # infinite until there are best weights
        ("stale", "u4"),  # epochs since the best
        ("kept_epoch", "u4"),
        ("train_loss", "f4"),  # of the kept epoch
        ("val_loss", "f4"),
    ]
)

# The axes of `State.scores`. "error" is the default ranking: scaled RMSE, or log loss.
PARTS = ("train", "val", "test")
SCORES = ("error", "rmse", "r2", "nll", "log_loss", "accuracy", "metric")
VECTORS = ("weights", "best", "moments", "train_losses", "val_losses", "held_out")
EMPTY = np.zeros(0, np.float32)


@dataclass(frozen=True)
class State:
    """Columns over members. Those in VECTORS hold a float32 vector each, empty if there is none.

    A vector is replaced and never written to, so states may share them. Weights lie layer by
    layer: W, (inputs, outputs) in row order, then b.
    """

    progress: np.ndarray  # PROGRESS
    scores: np.ndarray  # (members, PARTS, SCORES)
    engine: np.ndarray  # names
    device: np.ndarray
    weights: np.ndarray  # the last; empty before training
    best: np.ndarray  # those of the best epoch, where patience asks for them
    moments: np.ndarray  # first, then second; or the leaves of a user's optimizer state
    train_losses: np.ndarray  # by epoch
    val_losses: np.ndarray
    held_out: np.ndarray  # outputs on some held-out rows, for a greedy ensemble

    @classmethod
    def fresh(cls, members: int) -> "State":
        progress = np.zeros(members, PROGRESS)
        progress["best_loss"] = np.inf
        progress["train_loss"] = progress["val_loss"] = np.nan
        scores = np.full((members, len(PARTS), len(SCORES)), np.nan)
        names = [filled(members, "") for _ in range(2)]
        return cls(progress, scores, *names, *(filled(members, EMPTY) for _ in VECTORS))

    def __len__(self) -> int:
        return len(self.progress)

    @property
    def status(self) -> np.ndarray:
        return self.progress["status"]

    def kept(self) -> np.ndarray:
        """The weights that each member predicts with."""
        return np.where(np.isfinite(self.progress["best_loss"]), self.best, self.weights)

    def take(self, members: np.ndarray) -> "State":
        return State(*(getattr(self, field.name).take(members, 0) for field in fields(self)))

    def put(self, members: np.ndarray, other: "State") -> None:
        for field in fields(self):
            getattr(self, field.name)[members] = getattr(other, field.name)

    def drop(self, members: np.ndarray, *names: str) -> None:
        for name in names:
            getattr(self, name)[members] = filled(1, EMPTY)

    def shed(self, keep: str) -> None:
        """Let go of what `keep` does not ask for, in the members that have ended."""
        self.drop(self.status == DIVERGED, "weights", "best", "moments", "held_out")
        if keep == "all":
            return
        ended = np.flatnonzero(self.status != RUNNING)
        if keep == "weights":
            # Copies, since a vector keeps the whole buffer of its job alive.
            kept = [vector.copy() for vector in self.kept()[ended]]
            self.weights[ended] = self.best[ended] = np.fromiter(kept, object, len(kept))
            self.drop(ended, "moments")
        else:
            self.drop(ended, "weights", "best", "moments", "held_out")


def filled(count: int, value: Any) -> np.ndarray:
    column = np.empty(count, object)
    column.fill(value)
    return column


def lengths(vectors: np.ndarray) -> np.ndarray:
    return np.fromiter(map(len, vectors), np.int64, len(vectors))


def cut(flat: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A column of views into `flat`."""
    if not sizes.any():
        return filled(len(sizes), EMPTY)
    slices = map(slice, starts.tolist(), (starts + sizes).tolist())
    return np.fromiter(map(flat.__getitem__, slices), object, len(sizes))


def offsets(sizes: np.ndarray) -> np.ndarray:
    return np.cumsum(sizes) - sizes
