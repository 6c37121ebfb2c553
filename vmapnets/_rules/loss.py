"""What a loss is. `losses.py` has the built-in ones."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import numpy as np

from vmapnets._arrays import Floats
from vmapnets._rules.language import Real, Xp

TaskName = Literal["regression", "classification", "multilabel"]


class Form(IntEnum):
    """How a loss reads a network's outputs, and so what its rule takes and gives.

    Where a target has several outputs, those of all targets lie together: all the means and then
    all the variances, or all of one level and then all of the next.
    """

    POINTWISE = 0  # (output, target, level, xp) -> (loss, slope), averaged over any levels
    PAIRED = 1  # (first, second, target, xp) -> (loss, slope of first, slope of second)
    SOFTMAX = 2  # an output for each class. This is no rule: each engine writes it
    OWN = 3  # the user's JAX function of a whole row


class Link(NamedTuple):
    """Between y and an output. Engines see the *scaled target*, `(y - origin) / unit`."""

    value: Callable[[Real, Xp], Real]  # a rule: the scaled target that an output predicts
    output: Callable[[Floats], Floats]  # its inverse
    # The origin and the unit, from a split's `y_mean` and its `y_scale` with 1 for 0.
    units: Callable[[Floats, Floats], tuple[Floats, Floats]]


class Score(NamedTuple):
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
    form: Form
    rule: Callable[..., Any] | None
    link: Link = IDENTITY
    least: float = -np.inf  # the lowest y that it takes
    # The standard deviation around a prediction in the user's units, from that prediction, the
    # last output of its target, and the unit.
    noise: Callable[[Real, Real, Real, Xp], Real] | None = None
    score: Score | None = None
    ranks: bool = False  # members that all have it go by it, and not by RMSE or log loss
    is_robust: bool = False  # outliers hardly move its optimum, and must not set its scale either
    levels: tuple[float, ...] = ()  # an output for each, sorted at prediction

    @property
    def function(self) -> Callable[..., Any] | None:
        """The user's, if this is theirs."""
        return self.rule if self.form == Form.OWN else None

    @property
    def copies(self) -> int:
        """Outputs for each target, other than under classification."""
        return 2 if self.form == Form.PAIRED else max(1, len(self.levels))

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


def own_loss(function: Callable[..., Any], task: TaskName) -> Loss:
    return Loss(task, Form.OWN, function, ranks=True)
