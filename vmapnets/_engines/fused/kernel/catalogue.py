"""Lists the function behind each part of the kernel. `fused/parts.py` says which a job needs."""

from collections.abc import Callable
from typing import Any

from vmapnets._engines.fused.kernel import (
    gather,
    judging,
    lookups,
    loop,
    losses,
    passes,
    rules,  # noqa: F401  # Importing it lets the kernel call the rules.
    scaled,
    transfer,
    update,
)
from vmapnets._rules import losses as loss_rules

_SINGLE = {
    function.__name__: function
    for function in (
        *(loop.train, loop.sweep, judging.judge, gather.gather, gather.encode),
        *(transfer.open_pack, transfer.close_pack, transfer.keep_best),
        *(lookups.pick, lookups.add_picked_rows, lookups.scatter),
        *(scaled.scale_rows, scaled.gather_scaled),
        *(update.update, update.scheduled_rate),
    )
}
_SINGLE["step"] = loop.take_given_step
_BY_VARIANT: dict[str, Callable[[str], Any]] = {
    "read_numbers": gather.number_reader,
    "forward": {"wide": passes.forward_wide, "lanewise": passes.forward_lanewise}.get,
    "backward": {"wide": passes.backward_wide, "lanewise": passes.backward_lanewise}.get,
    "activate": passes.activation_pass,
    "loss": lambda name: losses.loss_pass(_loss(name)),
    "add_sums": lambda name: judging.sums_pass(_loss(name)),
}


def function_of(name: str, variant: str) -> Any:
    return _BY_VARIANT[name](variant) if variant else _SINGLE[name]


def _loss(rule_name: str) -> loss_rules.LossSpec:
    """Return the loss with this rule. Any level will do, since the kernel reads them as it runs."""
    built_in = *loss_rules.LOSSES.values(), loss_rules.QUANTILES._replace(levels=(0.5,))
    return next(loss for loss in built_in if loss.rule_name == rule_name)
