"""Fits an Ensemble's calibration, and makes intervals from it by split conformal prediction.

A model gives each row a *band* and a spread. A residual is how far y lies outside the band, in
spreads, and an interval widens the band by a quantile of the residuals. For quantile losses the
band runs between the outer levels, as in conformalized quantile regression (Romano, Patterson and
Candès, 2019). For other losses it is the prediction alone.
"""

import math
from typing import NamedTuple

import numpy as np

from vmapnets._data.read.datasets import RowKeys
from vmapnets._data.read.frames import check_aligned
from vmapnets._data.read.inputs import frame_of
from vmapnets._model import host
from vmapnets._model.fitted import Calibration, FittedModel, least_log_probability
from vmapnets._model.host import ModelFallback
from vmapnets._model.roster import Roster
from vmapnets._scoring.evaluation import read_truth
from vmapnets._settings.options import Unknown
from vmapnets._util import checks
from vmapnets._util.arrays import LEVELS, ROWS, TARGETS, Data, Floats, Ints, Mask, N

_ROUNDING = 2.0**-18  # of a network's float32 outputs, which depends on a row's place in X


class _Band(NamedTuple):
    low: Floats[ROWS, TARGETS]
    high: Floats[ROWS, TARGETS]
    spread: Floats[ROWS, TARGETS]


def fit_calibration(model: FittedModel, X: Data, y: Data, per: RowKeys) -> Calibration:
    schema, rows = model.roster.schema, len(frame_of(X))
    model.roster.require_predictions_of_y("calibrate")
    check_aligned(X=X, y=y, per=per)
    key = schema.key_codes(per, rows, "Leave out their rows.")
    known, weight = read_truth(model.roster, y, None, rows)
    truth, keys = np.where(weight > 0, known, np.nan), schema.key_count
    if schema.targets.task != "regression":
        logs = host.predict_mean(model, X, per, "error", "log_probabilities").log_probabilities
        logits = np.maximum(logs, least_log_probability(schema.targets.task))
        return Calibration.of_labels(logits, truth, key, keys)
    low, high, spread = _band(model, X, per, "error", np.True_)
    with np.errstate(all="ignore"):
        outside = np.maximum(low - truth, truth - high)
        origin, unit = _units(model.roster)[:, key]
        size = unit + np.abs(outside) + np.maximum(np.abs(low - origin), np.abs(high - origin))
        rounding = np.where(unit > 0, _ROUNDING * size + np.spacing(np.abs(high)), 0)
        return Calibration.of_residuals(outside / spread, rounding / spread, key, keys)


def intervals(
    model: FittedModel, X: Data, per: RowKeys, unknown: ModelFallback, level: float
) -> Floats[N, ROWS, TARGETS]:
    """Return the lower bounds and the upper bounds."""
    roster, calibration = model.roster, model.calibration
    if roster.schema.targets.task != "regression":
        raise ValueError("predict_interval is for regression. For classes, use predict_proba.")
    if calibration is None:
        raise ValueError(
            "predict_interval needs a calibrated Ensemble: the one that calibrate(X, y) returns, "
            "from rows that it never trained on. A model for unknown keys must be one too."
        )
    key = roster.schema.key_codes(per, len(frame_of(X))).clip(0)  # An unknown key's band is NaN.
    for_unknown: Unknown = "error" if unknown == "error" else "nan"
    low, high, spread = _band(model, X, per, for_unknown, calibration.is_additive[key, None])
    residual = calibration.residual_at(level)[key]
    if (is_lacking := np.isnan(residual) & ~np.isnan(low)).any():
        raise _too_few(roster, calibration, key, is_lacking, level)
    # A negative residual narrows the band, at most to its middle.
    reach, middle = residual * spread, low / 2 + high / 2
    low, high = np.minimum(low - reach, middle), np.maximum(high + reach, middle)
    bounds = np.array([np.maximum(low, _least(roster)[key, None]), high])
    if isinstance(unknown, FittedModel):
        passed = host.PassedOn.of(roster, model.weights, X, per)
        passed.fill(bounds, intervals(unknown, passed.X, None, "error", level))
    return bounds


def _band(
    model: FittedModel, X: Data, per: RowKeys, unknown: Unknown, is_additive: Mask | np.bool_
) -> _Band:
    """The spread is 1 where the networks predict none. Their disagreement alone does not count."""
    if model.roster.losses[0].levels:
        found = host.predict_mean(model, X, per, unknown, "quantiles")
        outer = found.quantiles[:, 0], found.quantiles[:, -1]
        low, high = (np.where(is_additive, level, found.values) for level in outer)
        spread = np.where(is_additive, 0, outer[1] - outer[0])
    else:
        found = host.predict_mean(model, X, per, unknown, "std", "noise_std")
        low, high, spread = found.values, found.values, np.where(found.noise_std > 0, found.std, 0)
    return _Band(low, high, np.where(spread > 0, spread, 1.0))


def _units(roster: Roster) -> Floats[N, LEVELS, TARGETS]:
    """Return a mean of each key's targets, and the largest scale that its networks have."""
    found = np.zeros((2, roster.schema.key_count, roster.schema.targets.width))
    members, scaling = roster.members, roster.scaling
    found[0, members["key"]] = scaling.y_mean[members["split"]]
    np.maximum.at(found[1], members["key"], scaling.y_scale[members["split"]])
    return found


def _least(roster: Roster) -> Floats[LEVELS]:
    """Return for each key the lowest y that the loss of any of its networks accepts."""
    least = np.full(roster.schema.key_count, np.inf)
    of_architectures = np.array([a.loss.least for a in roster.architectures])
    np.minimum.at(least, roster.members["key"], of_architectures[roster.architecture])
    return least


def _too_few(
    roster: Roster, calibration: Calibration, key: Ints[ROWS], is_lacking: Mask, level: float
) -> ValueError:
    keys, where = roster.schema.keys, ""
    if keys is not None:
        where = f" for the keys {checks.some(keys[np.unique(key[is_lacking.any(axis=1)])])}"
    fewest = calibration.counts[key][is_lacking].min()
    return ValueError(
        f"level={level} needs at least {math.ceil(round(level / (1 - level), 6)):,} rows to "
        f"calibrate on, and there were as few as {fewest}{where}. "
        "Calibrate on more rows, or lower the level."
    )
