"""Compiles the package's rules and hashes for vectors.

The kernel knows a rule by its index in a table such as ACTIVATIONS. So `activation`, `pointwise`,
`paired`, `link` and `schedule` take that index first, and then the rule's arguments without `xp`.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from vmapnets._engines.fused.kernel import xp
from vmapnets._engines.fused.kernel.compiling import inline, shared
from vmapnets._engines.fused.kernel.records import row_major_stride
from vmapnets._engines.fused.kernel.simd import Lanes, any_lane, where
from vmapnets._rules import hashing
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._rules.encodings import ramp, squash
from vmapnets._rules.losses import LINKS, RULES, LossKind
from vmapnets._rules.schedules import SCHEDULES, stage
from vmapnets._rules.stopping import close_epoch, is_active

_SCHEDULE_COUNT = len(SCHEDULES)


def _share(*functions: Any) -> None:
    """Let the kernel call these plain Python functions, and all that they call in turn."""
    found = list(dict.fromkeys(functions))
    for function in found:
        named = map(function.__globals__.get, function.__code__.co_names)
        found += [other for other in named if inspect.isfunction(other) and other not in found]
        shared(function)


_share(
    *(*ACTIVATIONS.values(), *RULES[LossKind.POINTWISE], *RULES[LossKind.PAIRED], *LINKS),
    *(*SCHEDULES.values(), stage, is_active, close_epoch, ramp, squash, row_major_stride),
    *filter(inspect.isfunction, vars(hashing).values()),
)


def _chosen(rules: Iterable[Callable[..., Any]], number: int = 0) -> Callable[..., Any]:
    """Make `f(which, *arguments)`. If `which` is a constant, the compiler drops the other rules."""
    rule, *others = rules
    if not others:
        return inline(lambda which, *arguments: rule(*arguments, xp))
    later = _chosen(others, number + 1)
    return inline(
        lambda which, *arguments: (
            rule(*arguments, xp) if which == number else later(which, *arguments)
        )
    )


activation = _chosen(ACTIVATIONS.values())
pointwise = _chosen(RULES[LossKind.POINTWISE])
paired = _chosen(RULES[LossKind.PAIRED])
link = _chosen(LINKS)
_schedule = _chosen(SCHEDULES.values())


@inline
def schedule(which: Lanes, left: Lanes) -> Lanes:
    """Apply each lane's schedule. `which` is a vector, since a pack's members may differ in it."""
    share = _schedule(0, left)
    for number in range(1, _SCHEDULE_COUNT):
        if any_lane(which == number):
            share = where(which == number, _schedule(number, left), share)
    return share
