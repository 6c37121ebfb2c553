"""The package's rules, compiled for vectors. Each function here takes a rule's number first."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from vmapnets._engines.fused import xp
from vmapnets._engines.fused.compiling import inline, shared
from vmapnets._engines.fused.simd import Lanes, any_lane, where
from vmapnets._rules import activations, losses, schedules, stopping
from vmapnets._rules.losses import LossKind

# Any function of these modules may be a rule, or be called by one. Only those are compiled.
for _module in (activations, losses, schedules, stopping):
    for _, _function in inspect.getmembers(_module, inspect.isfunction):
        if _function.__module__ == _module.__name__:
            shared(_function)


def _chosen(rules: Iterable[Callable[..., Any]], number: int = 0) -> Callable[..., Any]:
    """`f(which, *arguments)`. Where `which` is a constant, the compiler drops the other rules."""
    rule, *others = rules
    if not others:
        return inline(lambda which, *arguments: rule(*arguments, xp))
    later = _chosen(others, number + 1)
    return inline(
        lambda which, *arguments: (
            rule(*arguments, xp) if which == number else later(which, *arguments)
        )
    )


activation = _chosen(activations.ACTIVATIONS.values())
pointwise = _chosen(losses.RULES[LossKind.POINTWISE])
paired = _chosen(losses.RULES[LossKind.PAIRED])
link = _chosen(losses.LINKS)
_schedule = _chosen(schedules.SCHEDULES.values())
_SCHEDULES = len(schedules.SCHEDULES)


@inline
def schedule(which: Lanes, left: Lanes) -> Lanes:
    """Here `which` is a vector: the members of a pack need not agree."""
    share = _schedule(0, left)
    for number in range(1, _SCHEDULES):
        if any_lane(which == number):
            share = where(which == number, _schedule(number, left), share)
    return share
