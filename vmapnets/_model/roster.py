"""TODO."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from vmapnets._data.dataset import Schema
from vmapnets._data.encode.scaling import Scaling, take_scaling
from vmapnets._model.architecture import Architecture, architectures_of, widest_architectures
from vmapnets._model.custom.identity import without_functions
from vmapnets._model.selections import selections_of, without_idle_ramps
from vmapnets._rules.losses import Loss
from vmapnets._settings.table import Settings
from vmapnets._util.arrays import (
    INPUTS,
    MEMBERS,
    Ints,
    Mask,
    Records,
)
from vmapnets._util.checks import some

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
    members: Records[MEMBERS]  # MEMBER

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

    def __setstate__(self, parts: dict[str, Any]) -> None:
        """A pickle of the first release may also hold what that had worked out from the fields."""
        vars(self).update({field.name: parts[field.name] for field in fields(self)})

    @property
    def architectures(self) -> list[Architecture]:
        """Each once. Some may be those of MLPs that have no member here."""
        return self._architectures[0]

    @property
    def architecture(self) -> Ints[MEMBERS]:
        return self._architectures[1]

    @property
    def selections(self) -> list[Ints[INPUTS]]:
        """Lists of the inputs that members read."""
        return self._selections[0]

    @property
    def selection(self) -> Ints[MEMBERS]:
        return self._selections[1]

    @cached_property
    def _selections(self) -> tuple[list[Ints[INPUTS]], Ints[MEMBERS]]:
        selections, which = selections_of(self.settings, self.schema)
        which, split = which[self.members["settings"]], self.members["split"]
        if self._has_bins:
            return without_idle_ramps(selections, which, split, self.schema.inputs, self.scaling)
        return selections, which

    @cached_property
    def _architectures(self) -> tuple[list[Architecture], Ints[MEMBERS]]:
        rows = self.members["settings"]
        if self._has_bins:
            inputs = np.array(list(map(len, self.selections)))[self.selection]
            return architectures_of(self.settings, self.schema, rows, inputs)
        architectures, which = widest_architectures(self.settings, self.schema)
        return architectures, which[rows]

    @property
    def _has_bins(self) -> bool:
        return len(self) > 0 and "bins" in self.settings.values["numbers"]

    @property
    def problem(self) -> Ints[MEMBERS]:
        return (
            self.members["key"].astype(np.int64) * self.schema.targets.width
            + self.members["target"]
        )

    def named_problems(self, members: Mask[MEMBERS]) -> str:
        """For a message: " for the keys 'a', 'b'", or nothing where there is one problem."""
        schema, table, parts = self.schema, self.members[members], []
        if schema.keys is not None:
            parts.append(f" for the keys {some(schema.keys[np.unique(table['key'])])}")
        if schema.per_target:
            parts.append(
                f" for the targets {some(schema.targets.labels[np.unique(table['target'])])}"
            )
        return " and".join(parts)

    def architecture_of(self, member: int | np.integer) -> Architecture:
        return self.architectures[self.architecture[member]]

    def by_architecture(self, value_of: Callable[[Architecture], int]) -> Ints[MEMBERS]:
        return np.array(list(map(value_of, self.architectures)), np.int64)[self.architecture]

    def sizes(self) -> Ints[MEMBERS]:
        """The number of weights in each member."""
        return self.by_architecture(lambda architecture: architecture.size)

    @cached_property
    def losses(self) -> list[Loss]:
        """Those that the members have, each once."""
        return list(dict.fromkeys(self.architectures[i].loss for i in np.unique(self.architecture)))

    def ranking_loss(self) -> Loss | None:
        """The loss of every member, if they are to be ranked by it."""
        return self.losses[0] if len(self.losses) == 1 and self.losses[0].ranks else None

    def ranking_score(self) -> str:
        """The default ranking's column of the table, after "val_" or "test_"."""
        if loss := self.ranking_loss():
            return loss.score.name if loss.score else "loss"
        return "rmse" if self.schema.targets.task == "regression" else "log_loss"

    def inputs_used(self) -> Ints[INPUTS]:
        """The inputs that any member reads; in its own order if they all read the same."""
        chosen = [self.selections[i] for i in np.unique(self.selection)] or self.selections
        return chosen[0] if len(chosen) == 1 else np.unique(np.concatenate(chosen))

    def without_keys(self) -> "Roster":
        """The members of one key, as if its rows had been all the data."""
        members = self.members.copy()
        members["key"] = 0
        return replace(self, schema=replace(self.schema, keys=None), members=members)

    def has_custom_network(self) -> Mask[MEMBERS]:
        return self.settings.column("network", bool)[self.members["settings"]]

    def without_functions(self) -> "Roster":
        return replace(self, settings=without_functions(self.settings))

    def take(self, members: Ints[MEMBERS]) -> "Roster":
        return replace(self, members=self.members[members])

    def detach(self, members: Ints[MEMBERS]) -> "Roster":
        """Like `take`, without the settings and scalings of those left behind."""
        taken = self.members[members]
        rows, taken["settings"] = np.unique(taken["settings"], return_inverse=True)
        splits, taken["split"] = np.unique(taken["split"], return_inverse=True)
        return Roster(
            self.schema, self.settings.take(rows), take_scaling(self.scaling, splits), taken
        )


def member_grid(schema: Schema, mlps: int, folds: int) -> tuple[int, int, int, int]:
    return mlps, schema.key_count, schema.targets.width if schema.per_target else 1, folds
