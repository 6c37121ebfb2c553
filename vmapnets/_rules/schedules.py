"""The share of its learning rate that a member takes a step with.

A schedule gives that share from `left`, the part of its steps that is still to come, this one
included. It begins where the warm-up ends.
"""

import math
from collections.abc import Callable
from typing import Literal, get_args

from vmapnets._rules.language import Count, Real, Xp

# Each is the name of a function below. Engines skip the first, which changes nothing.
ScheduleName = Literal["constant", "cosine"]

_ONE_STEP = 1 - 1e-6  # however `warmup * steps` rounds


def constant(left: Real, xp: Xp) -> Real:
    return xp.ones_like(left)


def cosine(left: Real, xp: Xp) -> Real:
    root = xp.sin(math.pi / 2 * left)  # as a square, it keeps its digits near the end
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
    """The warm-up's share of the rate, which starts from zero as Optax's does, and `left`."""
    each, into_epoch = xp.float32(batches), xp.float32(batch)
    steps = xp.float32(last_epoch - first_epoch) * each
    done = xp.float32(epoch - first_epoch) * each + into_epoch
    to_come = xp.float32(last_epoch - epoch) * each - into_epoch
    # A warm-up of less than a step is none: a run of one step would take it at a rate of zero.
    rising = xp.where(warmup * steps < _ONE_STEP, 0.0, warmup * steps)
    is_rising = done < rising
    return (
        xp.where(is_rising, done / xp.where(is_rising, rising, 1.0), 1.0),
        xp.where(is_rising, 1.0, to_come / (steps - rising)),
    )
