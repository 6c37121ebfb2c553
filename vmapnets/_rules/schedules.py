"""The warm-up and the schedules, which give the factor on the learning rate at each step.

A schedule begins where the warm-up ends. It computes the factor from `left`, the fraction of its
steps that is still to come, including the current one.
"""

import math
from collections.abc import Callable
from typing import Literal, get_args

from vmapnets._rules.language import Count, Real, Xp

# Each name is that of a function below. Engines skip the first, which changes nothing.
ScheduleName = Literal["constant", "cosine"]

_ONE_STEP = 1 - 1e-6  # just under 1, to allow for the rounding of `warmup * steps`


def constant(left: Real, xp: Xp) -> Real:
    return xp.ones_like(left)


def cosine(left: Real, xp: Xp) -> Real:
    root = xp.sin(math.pi / 2 * left)  # The squared sine stays precise near the end of training.
    return root * root


SCHEDULES: dict[ScheduleName, Callable[[Real, Xp], Real]] = {
    name: globals()[name] for name in get_args(ScheduleName)
}


def stage(
    epoch: Count,
    batch: Count,
    first_epoch: Count,
    last_epoch: Count,
    batches: Count,
    warmup: Real,
    xp: Xp,
) -> tuple[Real, Real]:
    """Return the warm-up's factor, which starts at zero as in Optax, and the schedule's `left`."""
    each, into_epoch = xp.float32(batches), xp.float32(batch)
    steps = xp.float32(last_epoch - first_epoch) * each
    done = xp.float32(epoch - first_epoch) * each + into_epoch
    to_come = xp.float32(last_epoch - epoch) * each - into_epoch
    # A warm-up of less than a step is dropped, or a one-step run would have a learning rate of 0.
    rising = xp.where(warmup * steps < _ONE_STEP, 0.0, warmup * steps)
    is_rising = done < rising
    return (
        xp.where(is_rising, done / xp.where(is_rising, rising, 1.0), 1.0),
        xp.where(is_rising, 1.0, to_come / (steps - rising)),
    )
