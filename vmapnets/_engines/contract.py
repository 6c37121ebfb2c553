"""What every engine does, and all that the rest of the package knows about one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._members.recipes import Recipes
from vmapnets._members.state import RUNNING, State, cut, lengths


class OutOfMemory(MemoryError):
    """The device cannot hold this many members at once."""


@dataclass(frozen=True)
class Signals:
    """How a running engine and its caller hear from each other."""

    # Set to 1 to end a round early. It is an array so that compiled code can watch it.
    stop: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int32))
    # Entered, with a few words for the user, for as long as something compiles.
    compiling: Callable[[str], AbstractContextManager[object]] = nullcontext


class Trainer(ABC):
    """The members of one job, inside an engine.

    It is made from a State, in which empty weights and moments stand for the initial ones, and
    gives one back. In between it keeps them in whatever layout and on whatever device it likes.
    Validation, stopping and divergence are decided for each member inside `advance`, so the
    length of a round changes no result.
    """

    def __init__(self, recipes: Recipes, state: State, data: Dataset, signals: Signals) -> None:
        self.recipes, self.data, self.signals = recipes, data, signals
        self.start = state
        self.progress = state.progress.copy()
        epochs = (recipes["pause_epoch"].astype(np.int64) - self.progress["epoch"]).max()
        # (train and validation, members, epochs since `start`), filled in by `advance`.
        self.losses = np.empty((2, len(state), max(1, epochs)), np.float32)

    @property
    def active(self) -> np.ndarray:
        """Which members have steps left before their end or their pause."""
        is_running = self.progress["status"] == RUNNING
        return is_running & (self.progress["epoch"] < self.recipes["pause_epoch"])

    @abstractmethod
    def advance(self) -> None:
        """Train for one round, a fraction of a second, and bring `progress` up to date."""

    @abstractmethod
    def vectors(self, final: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The columns weights, best and moments of State. Unless `final`, they are copies."""

    @abstractmethod
    def outputs(self, members: np.ndarray, part: int, first: int, count: int) -> np.ndarray:
        """(members, outputs, count): raw outputs at the kept weights, for rows of a part.

        The members have the same number of outputs. Places past a member's last row are
        arbitrary.
        """

    def state(self, final: bool) -> State:
        weights, best, moments = self.vectors(final)
        epochs = self.progress["epoch"].astype(np.int64) - self.start.progress["epoch"]
        state = replace(
            self.start.take(np.arange(len(self.start))),
            progress=self.progress.copy(),
            weights=weights,
            best=best,
            moments=moments,
            train_losses=_extended(self.start.train_losses, self.losses[0], epochs),
            val_losses=self._val_losses(epochs),
        )
        state.drop(np.isinf(self.progress["best_loss"]), "best")
        return state

    def _val_losses(self, epochs: np.ndarray) -> np.ndarray:
        validates, earlier = self.recipes["val_rows"] > 0, self.start.val_losses.copy()
        gaps = (self.start.progress["epoch"] - lengths(earlier)) * validates
        for member in np.flatnonzero(gaps):  # epochs that were trained without validation rows
            gap = np.full(gaps[member], np.nan, np.float32)
            earlier[member] = np.concatenate([earlier[member], gap])
        return _extended(earlier, self.losses[1], epochs * validates)


def _extended(earlier: np.ndarray, later: np.ndarray, counts: np.ndarray) -> np.ndarray:
    added = cut(later.reshape(-1), np.arange(len(later)) * later.shape[1], counts)
    if not lengths(earlier).any():
        return added
    return np.fromiter(map(np.concatenate, zip(earlier, added, strict=True)), object, len(added))
