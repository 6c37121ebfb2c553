"""Fits an Ensemble's Calibration, and makes intervals of it by split conformal prediction."""

import math

import numpy as np

from vmapnets._data.dataset import Table
from vmapnets._data.read.frames import check_aligned
from vmapnets._data.read.inputs import frame_of
from vmapnets._data.seen_rows import SeenRows
from vmapnets._model import host
from vmapnets._model.calibration import Calibration
from vmapnets._model.roster import Roster
from vmapnets._predictor import Fallback, PassedOn, Predictor, rule_of
from vmapnets._scoring.evaluation import Truth
from vmapnets._settings.options import Unknown
from vmapnets._util import checks
from vmapnets._util.arrays import LEVELS, ROWS, TARGETS, Data, Floats, Ints, Mask, N


def fitted(model: Predictor, X: Data, y: Data, per: Data | None) -> Calibration:
    schema, rows = model._roster.schema, len(frame_of(X))
    check_aligned(X=X, y=y, per=per)
    key = host.row_keys(schema, per, rows, "Leave out their rows.")
    known, weight = Truth.of(schema.targets, y, None, rows)
    truth, keys = np.where(weight > 0, known, np.nan), schema.key_count
    if schema.targets.task != "regression":
        return Calibration.of_labels(model._means(X, per, "error"), truth, key, keys)
    centre, spread = _centre_and_spread(model, X, per, "error")
    return Calibration.of_residuals(np.abs(truth - centre) / spread, key, keys)


def warn_if_seen(roster: Roster, seen: SeenRows, X: Data, y: Data, per: Data | None) -> None:
    schema = roster.schema
    table = Table.checked(schema.inputs.encoded(X, roster.inputs_used()), schema.targets.matrix(y))
    keys, rows = schema.key_codes(per, len(table.x), None), np.arange(len(table.x))
    if seen.has_some(table, keys, rows):
        checks.warn(
            "Some of these rows were trained on, so the calibrated Ensemble will be too sure of "
            "itself. Calibrate on rows that were kept out of train."
        )


def intervals(
    model: Predictor, X: Data, per: Data | None, unknown: Fallback, level: float
) -> Floats[N, ROWS, TARGETS]:
    """The lows, and the highs."""
    roster, calibration = model._roster, model._calibration
    rule = rule_of(unknown, roster)
    if roster.schema.targets.task != "regression":
        raise ValueError("predict_interval is for regression. For classes, use predict_proba.")
    if calibration is None:
        raise ValueError(
            "predict_interval needs a calibrated Ensemble: the one that calibrate(X, y) returns, "
            "from rows that it never trained on. A model for unknown keys must be one too."
        )
    centre, spread = _centre_and_spread(model, X, per, rule)
    key = host.row_keys(roster.schema, per, len(centre))
    residual = calibration.residual_at(level)[key]
    if (is_lacking := np.isnan(residual) & ~np.isnan(centre)).any():
        raise _too_few(roster, calibration, key, is_lacking, level)
    reach = residual * spread
    bounds = np.array([np.maximum(centre - reach, _least(roster)[key, None]), centre + reach])
    if isinstance(unknown, Predictor):
        passed = PassedOn.of(roster, model._weights, X, per)
        passed.fill(bounds, intervals(unknown, passed.X, None, "error", level))
    return bounds


def _centre_and_spread(
    model: Predictor, X: Data, per: Data | None, unknown: Unknown
) -> tuple[Floats[ROWS, TARGETS], Floats[ROWS, TARGETS]]:
    """The spread is 1 where none is predicted. How much members disagree is none by itself."""
    roster = model._roster
    if (loss := roster.losses[0]).levels:
        quantiles = model._quantiles(X, per, unknown)
        centre, spread = quantiles[..., loss.middle], np.ptp(quantiles, axis=-1)
    else:
        centre, spread, _, noise = np.moveaxis(model._distributions(X, per, unknown), -1, 0)
        spread = np.where(noise > 0, spread, 0)
    return centre, np.where(spread > 0, spread, 1.0)


def _least(roster: Roster) -> Floats[LEVELS]:
    """For each key, the lowest y that any of its networks takes."""
    least = np.full(roster.schema.key_count, np.inf)
    of_architectures = np.array([a.loss.least for a in roster.architectures])
    np.minimum.at(least, roster.members["key"], of_architectures[roster.architecture])
    return least


def _too_few(
    roster: Roster,
    calibration: Calibration,
    key: Ints[ROWS],
    is_lacking: Mask[ROWS, TARGETS],
    level: float,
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
