"""Everything that a study knows, less the data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from vmapnets._data.dataset import Schema, Table
from vmapnets._data.scaling import Scaling, take_scaling
from vmapnets._data.seen import UNKNOWN, Seen
from vmapnets._data.splits import Splits
from vmapnets._members.architecture import Architecture, Blueprints
from vmapnets._members.state import State
from vmapnets._settings.checks import some
from vmapnets._settings.mlp import Function
from vmapnets._settings.options import RunOptions, StudyOptions
from vmapnets._settings.table import Settings

MEMBER = np.dtype(
    [
        ("mlp", "i4"),  # position in the user's list
        ("config", "i4"),
        ("settings", "i4"),  # row of Settings; differs from mlp under {key: MLP}
        ("key", "i4"),
        ("target", "i4"),  # the first column of y that it learns
        ("fold", "i4"),
        ("split", "i4"),  # row of Splits and Scaling
    ]
)


@dataclass(frozen=True)
class Roster:
    """Who the members are: with their weights, all that prediction needs."""

    schema: Schema
    settings: Settings
    scaling: Scaling
    members: np.ndarray  # MEMBER

    @classmethod
    def crossed(
        cls, schema: Schema, settings: Settings, scaling: Scaling, folds: int, paired: bool
    ) -> "Roster":
        """MLP × key × target × fold. If `paired`, row k of `settings` is key k's one MLP."""
        shape = member_grid(schema, 1 if paired else len(settings), folds)
        mlp, key, target, fold = np.indices(shape, np.int32).reshape(4, -1)
        members = np.zeros(len(mlp), MEMBER)
        members["mlp"], members["key"], members["target"], members["fold"] = mlp, key, target, fold
        members["config"] = 0 if paired else settings.configurations()[mlp]
        members["settings"] = key if paired else mlp
        members["split"] = key * folds + fold
        return cls(schema, settings, scaling, members)

    def __len__(self) -> int:
        return len(self.members)

    @cached_property
    def blueprints(self) -> Blueprints:
        return Blueprints.of(self.settings, self.schema)

    @property
    def problem(self) -> np.ndarray:
        return (
            self.members["key"].astype(np.int64) * self.schema.targets.width
            + self.members["target"]
        )

    def named_problems(self, members: np.ndarray) -> str:
        """For a message: " for the keys 'a', 'b'", or nothing where there is one problem."""
        schema, table, parts = self.schema, self.members[members], []
        if schema.keys is not None:
            parts.append(f" for the keys {some(schema.keys[np.unique(table['key'])])}")
        if schema.per_target:
            parts.append(
                f" for the targets {some(schema.targets.labels[np.unique(table['target'])])}"
            )
        return " and".join(parts)

    def by_architecture(self, value_of: Callable[[Architecture], int]) -> np.ndarray:
        values = np.array(list(map(value_of, self.blueprints.architectures)), np.int64)
        return values[self.blueprints.architecture[self.members["settings"]]]

    def sizes(self) -> np.ndarray:
        """The number of weights in each member."""
        return self.by_architecture(lambda architecture: architecture.size)

    def own_loss(self) -> Function | None:
        """The user's function, if it is the loss of every member."""
        codes = self.settings.codes["loss"][self.members["settings"]]
        loss = self.settings.values["loss"][codes[0]] if len(codes) else None
        return loss if callable(loss) and (codes == codes[0]).all() else None

    def inputs_used(self) -> np.ndarray:
        """The inputs that any member reads; in its own order if they all read the same."""
        selections, selection = self.blueprints.selections, self.blueprints.selection
        chosen = [selections[i] for i in np.unique(selection[self.members["settings"]])]
        return chosen[0] if len(chosen) == 1 else np.unique(np.concatenate(chosen or selections))

    def without_keys(self) -> "Roster":
        """The members of one key, as if its rows had been all the data."""
        members = self.members.copy()
        members["key"] = 0
        return replace(self, schema=replace(self.schema, keys=None), members=members)

    def take(self, members: np.ndarray) -> "Roster":
        return replace(self, members=self.members[members])

    def detach(self, members: np.ndarray) -> "Roster":
        """Like `take`, without the settings and scalings of those left behind."""
        taken = self.members[members]
        rows, taken["settings"] = np.unique(taken["settings"], return_inverse=True)
        splits, taken["split"] = np.unique(taken["split"], return_inverse=True)
        return Roster(
            self.schema, self.settings.take(rows), take_scaling(self.scaling, splits), taken
        )


def member_grid(schema: Schema, mlps: int, folds: int) -> tuple[int, int, int, int]:
    keys = 1 if schema.keys is None else len(schema.keys)
    return mlps, keys, schema.targets.width if schema.per_target else 1, folds


@dataclass(frozen=True)
class HeldOut:
    """The rows of `State.held_out`: some test rows, else validation rows, else training rows."""

    part: int
    most: int  # rows in a split
    y: np.ndarray  # (rows, targets), split after split
    weight: np.ndarray  # (rows,)


@dataclass(frozen=True)
class Record:
    roster: Roster
    state: State
    options: StudyOptions
    splits: Splits
    separate: Table | None  # (X_val, y_val), for `train_more`
    held_out: HeldOut
    checksums: tuple[str, str]  # of X, and of the rest of the data
    epochs: np.ndarray  # (members, 2): where each member's schedule starts and ends
    seen: Seen
    run: RunOptions

    def __setstate__(self, parts: dict[str, Any]) -> None:
        if "terms" in parts:  # from a pickle of the first release
            terms = vars(parts.pop("terms"))
            for name, kind in (("options", StudyOptions), ("run", RunOptions)):
                parts[name] = kind(**{n: terms[n] for n in kind._fields if n in terms})
            parts["seen"] = UNKNOWN
        vars(self).update(parts)

    def take(self, members: np.ndarray) -> "Record":
        roster, state = self.roster.take(members), self.state.take(members)
        return replace(self, roster=roster, state=state, epochs=self.epochs[members])


class Terms:
    """Pickles of the first release name this class. `Record.__setstate__` reads it."""
