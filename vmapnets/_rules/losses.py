"""What a loss is. `losses.py` has the built-in ones."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import numpy as np

from vmapnets._rules.language import Real, Xp
from vmapnets._util.arrays import Floats

TaskName = Literal["regression", "classification", "multilabel"]


class LossKind(IntEnum):
    """How a loss reads a network's outputs, and so what its rule takes and gives.

    Where a target has several outputs, those of all targets lie together: all the means and then
    all the variances, or all of one level and then all of the next.
    """

    POINTWISE = 0  # (output, target, level, xp) -> (loss, slope), averaged over any levels
    PAIRED = 1  # (first, second, target, xp) -> (loss, slope of first, slope of second)
    SOFTMAX = 2  # an output for each class. This is no rule: each engine writes it
    CUSTOM = 3  # the user's JAX function of a whole row


class Link(NamedTuple):
    """Between y and an output. Engines see the *scaled target*, `(y - origin) / unit`."""

    value: Callable[[Real, Xp], Real]  # a rule: the scaled target that an output predicts
    output: Callable[[Floats], Floats]  # its inverse
    # The origin and the unit, from a split's `y_mean` and its `y_scale` with 1 for 0.
    units: Callable[[Floats, Floats], tuple[Floats, Floats]]


class LossScore(NamedTuple):
    """A loss as a column of the table."""

    name: str
    in_units: Callable[[Floats, Floats], Floats]  # the user's, from the mean loss and the unit


def unchanged(output: Real, xp: Xp) -> Real:
    return output


def exponential(output: Real, xp: Xp) -> Real:
    return xp.exp(output)


def _standardised(mean: Floats, scale: Floats) -> tuple[Floats, Floats]:
    return mean, scale


def _over_the_mean(mean: Floats, scale: Floats) -> tuple[Floats, Floats]:
    """Zero stays zero, and an output of zero predicts the mean."""
    return np.zeros_like(mean), np.where(mean > 0, mean, scale)


IDENTITY = Link(unchanged, np.asarray, _standardised)
LOGARITHM = Link(exponential, np.log, _over_the_mean)


class Loss(NamedTuple):
    """All that the package knows of a loss. Nothing else goes by its name."""

    task: TaskName
    kind: LossKind
    rule: Callable[..., Any] | None
    link: Link = IDENTITY
    least: float = -np.inf  # the lowest y that it takes
    # The standard deviation around a prediction in the user's units, from that prediction, the
    # last output of its target, and the unit.
    noise: Callable[[Real, Real, Real, Xp], Real] | None = None
    score: LossScore | None = None
    ranks: bool = False  # members that all have it go by it, and not by RMSE or log loss
    is_robust: bool = False  # outliers hardly move its optimum, and must not set its scale either
    levels: tuple[float, ...] = ()  # an output for each, sorted at prediction

    @property
    def function(self) -> Callable[..., Any] | None:
        """The user's, if this is theirs."""
        return self.rule if self.kind == LossKind.CUSTOM else None

    @property
    def copies(self) -> int:
        """Outputs for each target, other than under classification."""
        return 2 if self.kind == LossKind.PAIRED else max(1, len(self.levels))

    @property
    def middle(self) -> int:
        """Which of a target's outputs is its prediction: the level nearest 0.5, or the first."""
        distances = [round(abs(level - 0.5), 12) for level in self.levels or (0.5,)]
        return distances.index(min(distances))

    @property
    def is_judged(self) -> bool:
        """Whether scores need its own sum, besides the squared error or the log loss."""
        return self.ranks or self.score is not None

    def outputs(self, targets: int, classes: int) -> int:
        return classes if self.task == "classification" else targets * self.copies

    def targets(self, outputs: int) -> int:
        return 1 if self.task == "classification" else outputs // self.copies


def custom_loss(function: Callable[..., Any], task: TaskName) -> Loss:
    return Loss(task, LossKind.CUSTOM, function, ranks=True)


# MERGED: The built-in losses: a rule for each, as `LossKind` describes it, and its entry in LOSSES.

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
    "mse": Loss("regression", LossKind.POINTWISE, squared_error),
    "mae": Loss("regression", LossKind.POINTWISE, absolute_error),
    "huber": Loss("regression", LossKind.POINTWISE, huber),
    "gaussian": Loss(
        "regression",
        LossKind.PAIRED,
        gaussian,
        noise=_gaussian_noise,
        score=LossScore("nll", _of_a_density),
    ),
    "poisson": Loss(
        "regression",
        LossKind.POINTWISE,
        poisson,
        link=LOGARITHM,
        least=0.0,
        noise=_poisson_noise,
        score=LossScore("deviance", _whole_deviance),
        ranks=True,
    ),
    "cross_entropy": Loss("classification", LossKind.SOFTMAX, None),
    "binary_cross_entropy": Loss("multilabel", LossKind.POINTWISE, logistic),
}
# `vn.Quantiles` gives it its levels.
QUANTILES = Loss(
    "regression",
    LossKind.POINTWISE,
    pinball,
    score=LossScore("pinball", np.multiply),
    ranks=True,
    is_robust=True,
)
DEFAULT_LOSSES: dict[TaskName, LossName] = {
    "regression": "mse",
    "classification": "cross_entropy",
    "multilabel": "binary_cross_entropy",
}

BUILT_IN = (*LOSSES.values(), QUANTILES)

# A kernel knows a rule, and a link, by its place in one of these lists.
RULES: dict[LossKind, list[Callable[..., Any]]] = {
    kind: list(dict.fromkeys(loss.rule for loss in BUILT_IN if loss.rule and loss.kind == kind))
    for kind in (LossKind.POINTWISE, LossKind.PAIRED)
}
LINKS = list(dict.fromkeys(loss.link.value for loss in BUILT_IN))
