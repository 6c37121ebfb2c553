"""Defines the one type of fitted model, which a Net, an Ensemble and `init=` all hold."""

from dataclasses import dataclass, replace

import numpy as np

from vmapnets._data.encode.scaling import take_scaling
from vmapnets._data.matrices import checksum
from vmapnets._data.read.targets import Targets
from vmapnets._model.calibration import Calibration
from vmapnets._model.roster import Roster
from vmapnets._model.vectors import Vectors
from vmapnets._util.arrays import MEMBERS, Floats, Ints
from vmapnets._util.grouping import combinations


@dataclass(frozen=True)
class FittedModel:
    """Members with the weights that they predict with, and their shares in a mean."""

    roster: Roster
    weights: Vectors  # A member that failed has none.
    shares: Floats[MEMBERS]  # These sum to one for each key and target.
    calibration: Calibration | None = None

    @classmethod
    def mean_of(
        cls, roster: Roster, weights: Vectors, members: Ints[MEMBERS], shares: Floats[MEMBERS]
    ) -> "FittedModel":
        """Copy these members, so that the model keeps no other member's memory alive."""
        problem = combinations(roster.problem[members])[1]
        shares = shares / np.bincount(problem, shares)[problem]
        return cls(roster.detach(members), weights.take(members).copy(), shares)

    @classmethod
    def single(cls, roster: Roster, weights: Vectors, member: int) -> "FittedModel":
        """Copy one member, as if its key and its target had been all the data."""
        roster = roster.detach(np.array([member])).without_keys()
        if (schema := roster.schema).target_groups > 1:
            column, whole = roster.columns_of(0), schema.targets
            names = whole.labels[column].tolist()
            targets = Targets(whole.task, names, 1, True, whole.levels[column])
            scaling = take_scaling(roster.scaling, np.array([0]), targets=column)
            roster.members["target"] = 0
            roster = replace(roster, schema=replace(schema, targets=targets), scaling=scaling)
        return cls(roster, Vectors.of([weights[member]]), np.ones(1))

    def of_key(self, key: int) -> "FittedModel":
        members = np.flatnonzero(self.roster.members["key"] == key)
        roster = self.roster.detach(members).without_keys()
        calibration = self.calibration and self.calibration.of_key(key)
        return FittedModel(roster, self.weights.take(members), self.shares[members], calibration)

    def checksum(self) -> str:
        """Return a checksum of the weights and the scaling."""
        scaling = vars(self.roster.scaling).values()
        return checksum(self.weights.flat(), *(array.reshape(-1) for array in scaling))
