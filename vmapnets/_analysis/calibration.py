"""Fits an Ensemble's calibration on new rows, and gives the intervals of `_model/intervals.py`."""

import numpy as np

from vmapnets._data.read.datasets import RowKeys
from vmapnets._data.read.frames import check_aligned
from vmapnets._data.read.inputs import frame_of
from vmapnets._model import host
from vmapnets._model.fitted import Calibration, FittedModel, least_log_probability
from vmapnets._model.head import Prediction
from vmapnets._model.host import ModelFallback
from vmapnets._model.intervals import Band, Widening, checked_calibration, require_enough_rows
from vmapnets._model.roster import Roster
from vmapnets._scoring.evaluation import read_truth
from vmapnets._settings.options import Unknown
from vmapnets._util.arrays import LEVELS, ROWS, TARGETS, Data, Floats, N

_ROUNDING = 2.0**-18  # of a network's float32 outputs, which depends on a row's place in X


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
    low, high, spread = Band.of(_predicted(model, X, per, "error"), np.True_, host.NUMPY)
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
    roster = model.roster
    checked_calibration(model)
    key = roster.schema.key_codes(per, len(frame_of(X))).clip(0)  # An unknown key's band is NaN.
    widening = Widening.of(model, level, key)
    found = _predicted(model, X, per, "error" if unknown == "error" else "nan")
    require_enough_rows(model, level, key, np.isnan(widening.residual) & ~np.isnan(found.values))
    bounds = np.array(widening.bounds(found, host.NUMPY))
    if isinstance(unknown, FittedModel):
        passed = host.PassedOn.of(roster, model.weights, X, per)
        passed.fill(bounds, intervals(unknown, passed.X, None, "error", level))
    return bounds


def _predicted(model: FittedModel, X: Data, per: RowKeys, unknown: Unknown) -> Prediction:
    """Return as much of a prediction as a band is made of."""
    fields = ["quantiles"] if model.roster.losses[0].levels else ["std", "noise_std"]
    return host.predict_mean(model, X, per, unknown, *fields)


def _units(roster: Roster) -> Floats[N, LEVELS, TARGETS]:
    """Return a mean of each key's targets, and the largest scale that its networks have."""
    found = np.zeros((2, roster.schema.key_count, roster.schema.targets.width))
    members, scaling = roster.members, roster.scaling
    found[0, members["key"]] = scaling.y_mean[members["split"]]
    np.maximum.at(found[1], members["key"], scaling.y_scale[members["split"]])
    return found
