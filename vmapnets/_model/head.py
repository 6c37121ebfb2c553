"""What the raw outputs of a network mean, in float64 and in the user's units.

`mean` and `scale` are a split's `y_mean` and `y_scale`, with a last axis of targets.
"""

import numpy as np

from vmapnets._data.encode.scaling import target_unit
from vmapnets._rules.losses import Loss
from vmapnets._util.arrays import Floats


def units(loss: Loss, mean: Floats, scale: Floats) -> tuple[Floats, Floats]:
    """The origin and the unit of the scaled targets that this loss is given."""
    return loss.link.units(mean, target_unit(scale))


def predicting_units(loss: Loss, mean: Floats, scale: Floats) -> tuple[Floats, Floats]:
    """The same for predictions, in which a target that was constant is that constant."""
    origin, unit = units(loss, mean, scale)
    return np.where(scale > 0, origin, mean), np.where(scale > 0, unit, 0.0)


def predictions(outputs: Floats, loss: Loss, mean: Floats, scale: Floats) -> Floats:
    """From (..., outputs) to values or probabilities, (..., targets or classes)."""
    if loss.task == "classification":
        shares = np.exp(outputs - outputs.max(axis=-1, keepdims=True), dtype=np.float64)
        return shares / shares.sum(axis=-1, keepdims=True)
    if loss.task == "multilabel":
        return np.exp(-np.logaddexp(0.0, -outputs, dtype=np.float64))
    return values(outputs, loss, *predicting_units(loss, mean, scale))


def values(outputs: Floats, loss: Loss, origin: Floats, unit: Floats) -> Floats:
    """The `predictions` of a regression."""
    chosen = _by_target(outputs, loss)[..., loss.middle] if loss.copies > 1 else outputs
    return loss.link.value(chosen.astype(np.float64), np) * unit + origin


def quantiles(outputs: Floats, loss: Loss, mean: Floats, scale: Floats) -> Floats:
    """(..., targets, levels)."""
    origin, unit = predicting_units(loss, mean[..., None], scale[..., None])
    return loss.link.value(_by_target(outputs, loss).astype(np.float64), np) * unit + origin


def noise(outputs: Floats, found: Floats, loss: Loss, mean: Floats, scale: Floats) -> Floats | None:
    """The standard deviation around the predictions `found`, if the loss has one."""
    if not loss.noise:
        return None
    last = _by_target(outputs, loss)[..., -1].astype(np.float64)
    spread = loss.noise(found, last, units(loss, mean, scale)[1], np)
    return np.where(scale > 0, spread, 0.0)


def losses_of(predicted: Floats, targets: Floats, loss: Loss) -> Floats:
    """(..., targets): a pointwise loss, from (..., targets, copies). Both are scaled."""
    assert loss.rule
    levels = np.array(loss.levels or (0.0,))
    return loss.rule(loss.link.output(predicted), targets[..., None], levels, np)[0].mean(axis=-1)


def _by_target(outputs: Floats, loss: Loss) -> Floats:
    """(..., targets, copies)."""
    targets = loss.targets(outputs.shape[-1])
    each = outputs.reshape(*outputs.shape[:-1], loss.copies, targets).swapaxes(-1, -2)
    return np.sort(each, axis=-1) if loss.levels else each
