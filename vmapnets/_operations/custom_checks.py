"""Checks custom losses and Networks, before training, for mistakes that JAX would let pass."""

from concurrent.futures import ProcessPoolExecutor
from typing import TypeGuard

from vmapnets._model.architecture import CustomArchitecture
from vmapnets._model.roster import Roster
from vmapnets._settings.functions import function_name
from vmapnets._settings.options import Executor
from vmapnets._util import checks


def check_custom_functions(roster: Roster, executor: Executor) -> None:
    if not any({"loss", "network"} & set(each.functions) for each in roster.architectures):
        return
    from vmapnets._model.custom import running, tracing

    for each in roster.architectures:
        if isinstance(each, CustomArchitecture):
            tracing.check_network_indices(each.traced)
    for loss, outputs in dict.fromkeys((each.loss, each.outputs) for each in roster.architectures):
        if loss.function is None:
            continue
        tracing.check_loss_indices(loss, outputs)
        if loss.own or not roster.scaling.y_mean.any():
            continue
        if may_fork(executor):
            answer = executor.submit(running.depends_on_the_origin, loss, outputs)
            # If the worker cannot run the loss, training says why.
            is_affected = answer.exception() is None and answer.result()
        else:
            is_affected = running.depends_on_the_origin(loss, outputs)
        if is_affected:
            checks.warn(
                f"The loss {function_name(loss.function)!r} changes if outputs and targets are "
                "shifted together, as a relative error does. It is given scaled targets, which are "
                "centred on zero, and not y itself. To give it y, wrap it in vn.Loss, or "
                "pass standardize=False."
            )


def may_fork(executor: Executor) -> TypeGuard[ProcessPoolExecutor]:
    """Return whether JAX must not run in this process, since a forked worker could not use it."""
    return isinstance(executor, ProcessPoolExecutor)
