"""TODO."""

from typing import NamedTuple

from vmapnets._data.matrices import checksum
from vmapnets._model.calibration import Calibration
from vmapnets._model.roster import Roster
from vmapnets._model.vectors import Vectors
from vmapnets._util.arrays import MEMBERS, Floats


class FittedModel(NamedTuple):
    """All that an Ensemble or a Net holds."""

    roster: Roster
    weights: Vectors
    shares: Floats[MEMBERS]
    calibration: Calibration | None


class Donor(NamedTuple):
    """The one network that all members started from."""

    roster: Roster
    weights: Vectors

    def checksum(self) -> str:
        scaling = vars(self.roster.scaling).values()
        return checksum(self.weights[0], *(array.reshape(-1) for array in scaling))
