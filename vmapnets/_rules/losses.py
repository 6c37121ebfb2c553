"""Defines `LossSpec` and the built-in losses, each of which is a rule and an entry in LOSSES."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import numpy as np

from vmapnets._rules.language import Real, Xp
from vmapnets._util.arrays import Floats

TaskName = Literal["regression", "classification", "multilabel"]
LossName = Literal[
    "mse", "mae", "huber", "gaussian", "poisson", "cross_entropy", "binary_cross_entropy"
]

_LEAST_VARIANCE = 1e-6
_LOG_TWO_PI = math.log(2 * math.pi)


class LossKind(IntEnum):
    """How a loss reads a network's outputs, and so what its rule takes and returns.

    If each target has several outputs, they are grouped by role: all the means and then all the
    variances, or all targets at one quantile level and then all at the next.
    """

    POINTWISE = 0  # (output, target, level, xp) -> (loss, slope), averaged over any levels
    PAIRED = 1  # (first, second, target, xp) -> (loss, slope of first, slope of second)
    SOFTMAX = 2  # There is an output for each class, and no rule: each engine implements it.
    CUSTOM = 3  # a custom JAX function of a whole row


class Link(NamedTuple):
    """A link between an output and the target that engines see, `(y - origin) / unit`."""

    value: Callable[[Real, Xp], Real]  # the rule that maps an output to a scaled target
    output: Callable[[Floats], Floats]  # the inverse of `value`
    # `units` maps a split's `y_mean` and `y_scale` (with 0 replaced by 1) to (origin, unit).
    units: Callable[[Floats, Floats], tuple[Floats, Floats]]


class LossScore(NamedTuple):
    """The score under which a loss appears in a study's table."""

    name: str
    in_units: Callable[[Floats, Floats], Floats]  # (mean loss, unit) -> score in the units of y
    power: int = 1  # as in `Score`


def unchanged(output: Real, xp: Xp) -> Real:
    return output


def exponential(output: Real, xp: Xp) -> Real:
    return xp.exp(output)


def _standardised(mean: Floats, scale: Floats) -> tuple[Floats, Floats]:
    return mean, scale


def _over_the_mean(mean: Floats, scale: Floats) -> tuple[Floats, Floats]:
    """Divide by the mean and do not centre, so that an output of zero predicts the mean."""
    return np.zeros_like(mean), np.where(mean > 0, mean, scale)


def _as_given(mean: Floats, scale: Floats) -> tuple[Floats, Floats]:
    return np.zeros_like(mean), np.ones_like(scale)


IDENTITY = Link(unchanged, np.asarray, _standardised)
LOGARITHM = Link(exponential, np.log, _over_the_mean)
UNSCALED = Link(unchanged, np.asarray, _as_given)


class OwnOutputs(NamedTuple):
    """The sizes of a `vn.Loss`, whose outputs are not tied to the columns of y."""

    outputs: int
    targets: int  # the number of columns of y that it is given
    shape: tuple[int, ...]  # the shape of one row's prediction


class LossSpec(NamedTuple):
    """Everything that the package knows about a loss. No other code depends on a loss's name."""

    task: TaskName
    kind: LossKind
    rule: Callable[..., Any] | None
    link: Link = IDENTITY
    least: float = -np.inf  # the lowest y that the loss accepts
    # `noise` maps (prediction, the target's last output, unit) to a standard deviation of y.
    noise: Callable[[Real, Real, Real, Xp], Real] | None = None
    score: LossScore | None = None
    ranks: bool = False  # If all members have this loss, it ranks them in place of the RMSE.
    is_robust: bool = False  # Outliers hardly move the optimum, so they must not set y's scale.
    levels: tuple[float, ...] = ()  # quantile levels, whose outputs are sorted at prediction
    own: OwnOutputs | None = None  # Only a `vn.Loss` has this, and it is then the `rule`.

    @property
    def function(self) -> Callable[..., Any] | None:
        """The function of a custom loss, or None for a built-in loss."""
        return self.rule if self.kind == LossKind.CUSTOM else None

    @property
    def predict(self) -> Callable[..., Any] | None:
        """The function that turns one row's outputs into a prediction, if a `vn.Loss` has one."""
        return self.rule.predict if self.own else None  # type: ignore[union-attr]

    @property
    def other_shape(self) -> tuple[int, ...] | None:
        """The shape of one row's prediction, or None if it is that of a row of y."""
        if (own := self.own) is None or (own.shape or (1,)) == (own.targets,):
            return None
        return own.shape

    @property
    def rule_name(self) -> str:
        """A name that tells the built-in losses apart, whatever their quantile levels."""
        return self.rule.__name__ if self.rule else self.kind.name.lower()

    @property
    def copies(self) -> int:
        """The number of outputs for each target, except under classification."""
        return 2 if self.kind == LossKind.PAIRED else max(1, len(self.levels))

    @property
    def middle(self) -> int:
        """The index of a target's prediction among its outputs: the level nearest 0.5, or 0."""
        distances = [round(abs(level - 0.5), 12) for level in self.levels or (0.5,)]
        return distances.index(min(distances))

    @property
    def is_judged(self) -> bool:
        """Whether evaluation must sum this loss, besides the squared error or the log loss."""
        return self.ranks or self.score is not None

    def outputs(self, targets: int, classes: int) -> int:
        if self.own:
            return self.own.outputs
        return classes if self.task == "classification" else targets * self.copies

    def targets(self, outputs: int) -> int:
        if self.own:
            return self.own.targets
        return 1 if self.task == "classification" else outputs // self.copies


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
    """Return half the deviance, which is zero for a perfect prediction, and its slope."""
    slope = xp.exp(output) - target
    return slope - xp.where(target > 0.0, target * (output - xp.log(target)), 0.0), slope


def softplus(x: Real, xp: Xp) -> tuple[Real, Real]:
    """Return log(1 + exp(x)) and its slope, the sigmoid."""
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


def _nll_in_units(loss: Floats, unit: Floats) -> Floats:
    return loss + np.log(unit)


def _whole_deviance(loss: Floats, unit: Floats) -> Floats:
    return 2 * loss * unit


LOSSES: dict[LossName, LossSpec] = {
    "mse": LossSpec("regression", LossKind.POINTWISE, squared_error),
    "mae": LossSpec("regression", LossKind.POINTWISE, absolute_error, is_robust=True),
    "huber": LossSpec("regression", LossKind.POINTWISE, huber, is_robust=True),
    "gaussian": LossSpec(
        "regression",
        LossKind.PAIRED,
        gaussian,
        noise=_gaussian_noise,
        score=LossScore("nll", _nll_in_units, power=0),
    ),
    "poisson": LossSpec(
        "regression",
        LossKind.POINTWISE,
        poisson,
        link=LOGARITHM,
        least=0.0,
        noise=_poisson_noise,
        score=LossScore("deviance", _whole_deviance),
        ranks=True,
    ),
    "cross_entropy": LossSpec("classification", LossKind.SOFTMAX, None),
    "binary_cross_entropy": LossSpec("multilabel", LossKind.POINTWISE, logistic),
}
# `vn.Quantiles` fills in the levels of this loss.
QUANTILES = LossSpec(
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

# The CUDA kernel identifies a rule or a link by its index in one of these lists.
RULES: dict[LossKind, list[Callable[..., Any]]] = {
    kind: list(dict.fromkeys(loss.rule for loss in BUILT_IN if loss.rule and loss.kind == kind))
    for kind in (LossKind.POINTWISE, LossKind.PAIRED)
}
LINKS = list(dict.fromkeys(loss.link.value for loss in BUILT_IN))
