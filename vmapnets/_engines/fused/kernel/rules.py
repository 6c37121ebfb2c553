"""Lets the kernel call the package's rules and hashes, on vectors and with `xp.py` as `xp`."""

import inspect
from typing import Any

from vmapnets._engines.fused.kernel.compiling import shared
from vmapnets._engines.fused.kernel.records import row_major_stride
from vmapnets._rules import hashing
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._rules.encodings import ramp, squash
from vmapnets._rules.losses import LINKS, RULES, LossKind
from vmapnets._rules.schedules import SCHEDULES, stage
from vmapnets._rules.stopping import close_epoch, is_active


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
