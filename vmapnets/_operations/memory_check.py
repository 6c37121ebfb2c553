"""Refuses a study that the machine cannot hold, before any of it is made."""

from dataclasses import dataclass

import numpy as np

from vmapnets._data.dataset import Schema
from vmapnets._data.encode import scaling, target_means
from vmapnets._model.roster import widest_architectures
from vmapnets._settings.mlp_table import Settings
from vmapnets._state.recipes import patience_epochs
from vmapnets._util.memory import require_memory

_BYTES_PER_MEMBER = 900  # its columns, in the study and on their way through a job
_COPIES = {"all": 4, "weights": 1, "scores": 0}  # of a member's weights, by `keep`
_WORKING_BYTES = 4 * 8  # for each weight of a member in training


@dataclass(frozen=True)
class MemoryNeeds:
    schema: Schema
    settings: Settings
    members: int  # in each fold
    kept: float  # bytes of a member on average, without its history
    working: float  # bytes of the largest in training

    @classmethod
    def of(cls, schema: Schema, settings: Settings, keep: str, members: int) -> "MemoryNeeds":
        architectures, which = widest_architectures(settings, schema)
        sizes = np.array([float(architecture.size) for architecture in architectures])[which]
        kept = 4 * _COPIES[keep] * sizes.mean() + _BYTES_PER_MEMBER
        return cls(schema, settings, members, kept, _WORKING_BYTES * sizes.max())

    def require(self, folds: int, validates: bool) -> None:
        schema, epochs = self.schema, self.settings.column("epochs")
        splits = folds * schema.key_count
        columns = len(schema.inputs.source) + schema.targets.width
        require_memory(
            f"The scaling of {columns:,} inputs and targets in {splits:,} keys and folds",
            float(splits) * columns * scaling.BYTES_PER_COLUMN,
            "Leave out a column of many levels, or use fewer bins, keys or folds.",
        )
        target_means.require_room(schema.inputs, schema.targets, splits)
        if validates:  # only the epochs that are sure to be run
            patience = self.settings.column("patience", patience_epochs)
            epochs = np.where(patience > 0, np.minimum(epochs, patience), epochs)
        require_memory(
            f"A study of {self.members * folds:,} members",
            self.members * folds * (self.kept + 8.0 * epochs.mean()) + self.working,
            "Train fewer or smaller networks, or keep less of them: keep='weights' or "
            "keep='scores'.",
        )
