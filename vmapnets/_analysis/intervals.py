"""Fits an Ensemble's calibration, and makes intervals from it by split conformal prediction."""

import math

import numpy as np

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


def fit_calibration(model: FittedModel, X: Data, y: Data, per: Data | None) -> Calibration:
    schema, rows = model.roster.schema, len(frame_of(X))
    check_aligned(X=X, y=y, per=per)
    key = schema.key_codes(per, rows, "Leave out their rows.")
    known, weight = read_truth(schema.targets, y, None, rows)
    truth, keys = np.where(weight > 0, known, np.nan), schema.key_count
    if schema.targets.task != "regression":
        logs = host.predict_mean(model, X, per, "error", "log_probabilities").log_probabilities
        logits = np.maximum(logs, least_log_probability(schema.targets.task))
        return Calibration.of_labels(logits, truth, key, keys)
    centre, spread = _centre_and_spread(model, X, per, "error")
    return Calibration.of_residuals(np.abs(truth - centre) / spread, key, keys)


def intervals(
    model: FittedModel, X: Data, per: Data | None, unknown: ModelFallback, level: float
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
    centre, spread = _centre_and_spread(model, X, per, "error" if unknown == "error" else "nan")
    key = roster.schema.key_codes(per, len(centre)).clip(0)  # An unknown key's centre is NaN.
    residual = calibration.residual_at(level)[key]
    if (is_lacking := np.isnan(residual) & ~np.isnan(centre)).any():
        raise _too_few(roster, calibration, key, is_lacking, level)
    reach = residual * spread
    bounds = np.array([np.maximum(centre - reach, _least(roster)[key, None]), centre + reach])
    if isinstance(unknown, FittedModel):
        passed = host.PassedOn.of(roster, model.weights, X, per)
        passed.fill(bounds, intervals(unknown, passed.X, None, "error", level))
    return bounds


def _centre_and_spread(
    model: FittedModel, X: Data, per: Data | None, unknown: Unknown
) -> tuple[Floats[ROWS, TARGETS], Floats[ROWS, TARGETS]]:
    """The spread is 1 where the networks predict none. Their disagreement alone does not count."""
    if model.roster.losses[0].levels:
        found = host.predict_mean(model, X, per, unknown, "quantiles")
        spread = np.ptp(found.quantiles, axis=-2)
    else:
        found = host.predict_mean(model, X, per, unknown, "std", "noise_std")
        spread = np.where(found.noise_std > 0, found.std, 0)
    return found.values, np.where(spread > 0, spread, 1.0)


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
