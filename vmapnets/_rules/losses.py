"""The built-in losses: a rule for each, as `Form` describes it, and its entry in LOSSES."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from vmapnets._arrays import Floats
from vmapnets._rules.language import Real, Xp
from vmapnets._rules.loss import LOGARITHM, Form, Loss, Score, TaskName

LossName = Literal[
    "mse", "mae", "huber", "gaussian", "poisson", "cross_entropy", "binary_cross_entropy"
]

_LEAST_VARIANCE = 1e-6
_LOG_TWO_PI = math.log(2 * math.pi)


def squared_error(output: Real, target: Real, level: Real, xp: Xp) -> tuple[Real, Real]:
    error = output - target
    return error * error, 2.0 * error


def absolute_error(output: Real, target: Real, level: Real, xp: Xp) -> tuple[Real, Real]:
    error = output - target
    return xp.abs(error), xp.where(error > 0.0, 1.0, xp.where(error < 0.0, -1.0, 0.0))


def huber(output: Real, target: Real, level: Real, xp: Xp) -> tuple[Real, Real]:
    error = output - target
    slope = xp.minimum(xp.maximum(error, -1.0), 1.0)
    return slope * (error - 0.5 * slope), slope


def pinball(output: Real, target: Real, level: Real, xp: Xp) -> tuple[Real, Real]:
    slope = xp.where(output > target, 1.0 - level, -level)
    return slope * (output - target), slope


def poisson(output: Real, target: Real, level: Real, xp: Xp) -> tuple[Real, Real]:
    """Half the deviance, which is zero for a perfect prediction."""
    slope = xp.exp(output) - target
    return slope - xp.where(target > 0.0, target * (output - xp.log(target)), 0.0), slope


def softplus(x: Real, xp: Xp) -> tuple[Real, Real]:
    """log(1 + exp(x)), and its slope, the sigmoid."""
    small = xp.exp(-xp.abs(x))
    return xp.maximum(x, 0.0) + xp.log1p(small), xp.where(x < 0.0, small, 1.0) / (small + 1.0)


def logistic(output: Real, target: Real, level: Real, xp: Xp) -> tuple[Real, Real]:
    soft, probability = softplus(output, xp)
    return soft - output * target, probability - target


def gaussian(mean: Real, raw: Real, target: Real, xp: Xp) -> tuple[Real, Real, Real]:
    soft, soft_slope = softplus(raw, xp)
    variance, error = soft + _LEAST_VARIANCE, mean - target
    slope = error / variance
    loss = 0.5 * (xp.log(variance) + error * slope + _LOG_TWO_PI)
    return loss, slope, 0.5 * (1.0 / variance - slope * slope) * soft_slope


def _gaussian_noise(mean: Real, raw: Real, unit: Real, xp: Xp) -> Real:
    return xp.sqrt(softplus(raw, xp)[0] + _LEAST_VARIANCE) * unit


def _poisson_noise(mean: Real, output: Real, unit: Real, xp: Xp) -> Real:
    return xp.sqrt(mean)


def _of_a_density(loss: Floats, unit: Floats) -> Floats:
    return loss + np.log(unit)


def _whole_deviance(loss: Floats, unit: Floats) -> Floats:
    return 2 * loss * unit


LOSSES: dict[LossName, Loss] = {
    "mse": Loss("regression", Form.POINTWISE, squared_error),
    "mae": Loss("regression", Form.POINTWISE, absolute_error),
    "huber": Loss("regression", Form.POINTWISE, huber),
    "gaussian": Loss(
        "regression",
        Form.PAIRED,
        gaussian,
        noise=_gaussian_noise,
        score=Score("nll", _of_a_density),
    ),
    "poisson": Loss(
        "regression",
        Form.POINTWISE,
        poisson,
        link=LOGARITHM,
        least=0.0,
        noise=_poisson_noise,
        score=Score("deviance", _whole_deviance),
        ranks=True,
    ),
    "cross_entropy": Loss("classification", Form.SOFTMAX, None),
    "binary_cross_entropy": Loss("multilabel", Form.POINTWISE, logistic),
}
# `vn.Quantiles` gives it its levels.
QUANTILES = Loss(
    "regression",
    Form.POINTWISE,
    pinball,
    score=Score("pinball", np.multiply),
    ranks=True,
    is_robust=True,
)
DEFAULT_LOSSES: dict[TaskName, LossName] = {
    "regression": "mse",
    "classification": "cross_entropy",
    "multilabel": "binary_cross_entropy",
}

_BUILT_IN = (*LOSSES.values(), QUANTILES)
SCORE_NAMES = [loss.score.name for loss in _BUILT_IN if loss.score]

# A kernel knows a rule, and a link, by its place in one of these lists.
RULES: dict[Form, list[Callable[..., Any]]] = {
    form: list(dict.fromkeys(loss.rule for loss in _BUILT_IN if loss.rule and loss.form == form))
    for form in (Form.POINTWISE, Form.PAIRED)
}
LINKS = list(dict.fromkeys(loss.link.value for loss in _BUILT_IN))
