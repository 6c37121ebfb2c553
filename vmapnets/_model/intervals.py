"""Makes a calibrated model's intervals by split conformal prediction, in NumPy or ONNX.

A model gives each row a *band* and a spread. A residual is how far y lies outside the band, in
spreads, and an interval widens the band by a quantile of the residuals. For quantile losses the
band runs between the outer levels, as in conformalized quantile regression (Romano, Patterson and
Candès, 2019). For other losses it is the prediction alone.
"""

import math
from typing import NamedTuple

import numpy as np

from vmapnets._model.fitted import Calibration, FittedModel
from vmapnets._model.head import Prediction
from vmapnets._model.roster import Roster
from vmapnets._rules.language import Real, Xp
from vmapnets._util import checks
from vmapnets._util.arrays import LEVELS, ROWS, Floats, Ints, Mask


class Band(NamedTuple):
    """Each field is (rows, targets), or broadcasts against that."""

    low: Real
    high: Real
    spread: Real

    @classmethod
    def of(cls, found: Prediction, is_additive: Mask | np.bool_, xp: Xp) -> "Band":
        """The spread is 1 where the networks predict none. Their disagreement does not count."""
        low = high = found.values
        if found.quantiles is not None:
            lowest, highest = (xp.take(found.quantiles, level, axis=-2) for level in (0, -1))
            low, high = xp.where(is_additive, lowest, low), xp.where(is_additive, highest, high)
            spread = xp.where(is_additive, 0.0, highest - lowest)
        elif found.std is not None:
            spread = xp.where(found.noise_std > 0.0, found.std, 0.0)
        else:
            return cls(low, high, 1.0)
        return cls(low, high, xp.where(spread > 0.0, spread, 1.0))


class Widening(NamedTuple):
    """How the bands of some rows become their intervals at one level."""

    is_additive: Mask
    residual: Floats  # This is NaN where there were too few rows to calibrate on.
    least: Floats  # the lowest y that the losses accept

    @classmethod
    def of(cls, model: FittedModel, level: float, key: Ints[ROWS]) -> "Widening":
        calibration = checked_calibration(model)
        residual, least = calibration.residual_at(level), _least(model.roster)
        return cls(calibration.is_additive[key, None], residual[key], least[key, None])

    def bounds(self, found: Prediction, xp: Xp) -> tuple[Real, Real]:
        """A negative residual narrows the band, at most to its middle."""
        low, high, spread = Band.of(found, self.is_additive, xp)
        reach, middle = spread * self.residual, low / 2 + high / 2
        low, high = xp.minimum(low - reach, middle), xp.maximum(high + reach, middle)
        return xp.maximum(low, self.least), high


def checked_level(level: object) -> float:
    return checks.number("level, such as 0.9 for 90%,", level, below=1, positive=True)


def checked_calibration(model: FittedModel) -> Calibration:
    if model.roster.schema.targets.task != "regression":
        raise ValueError("An interval is for regression. For classes, use predict_proba.")
    if model.calibration is None:
        raise ValueError(
            "An interval needs a calibrated Ensemble: the one that calibrate(X, y) returns, from "
            "rows that it never trained on. A model for unknown keys must be one too."
        )
    return model.calibration


def require_enough_rows(
    model: FittedModel, level: float, key: Ints[ROWS], is_lacking: Mask
) -> None:
    """Refuse a level if it `is_lacking` a residual for some row and target."""
    if not is_lacking.any():
        return
    keys, where = model.roster.schema.keys, ""
    if keys is not None:
        where = f" for the keys {checks.some(keys[np.unique(key[is_lacking.any(axis=1)])])}"
    fewest = checked_calibration(model).counts[key][is_lacking].min()
    raise ValueError(
        f"level={level} needs at least {math.ceil(round(level / (1 - level), 6)):,} rows to "
        f"calibrate on, and there were as few as {fewest}{where}. "
        "Calibrate on more rows, or lower the level."
    )


def _least(roster: Roster) -> Floats[LEVELS]:
    """Return for each key the lowest y that the loss of any of its networks accepts."""
    least = np.full(roster.schema.key_count, np.inf)
    of_architectures = np.array([a.loss.least for a in roster.architectures])
    np.minimum.at(least, roster.members["key"], of_architectures[roster.architecture])
    return least
