"""Checks custom losses and Networks, before training, for mistakes that JAX would let pass."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeGuard

import numpy as np

from vmapnets._data.dataset import Dataset, Table
from vmapnets._model.architecture import CustomArchitecture
from vmapnets._model.roster import Roster
from vmapnets._rules.losses import LossSpec
from vmapnets._settings.functions import function_name
from vmapnets._settings.options import Executor
from vmapnets._state.record import Record
from vmapnets._util import checks
from vmapnets._util.arrays import ROWS, Floats

_STEEP = 100  # A likelihood of values near 1 has slopes near 1.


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
        if _run(executor, running.depends_on_the_origin, loss, outputs):
            checks.warn(
                f"The loss {function_name(loss.function)!r} changes if outputs and targets are "
                "shifted together, as a relative error does. It is given scaled targets, which are "
                "centred on zero, and not y itself. To give it y, wrap it in vn.Loss, or "
                "pass standardize=False."
            )


def check_losses_on_y(record: Record, data: Dataset, executor: Executor = None) -> None:
    """Try each `vn.Loss` on the rows that count, since nothing scales or bounds y for it."""
    roster = record.roster
    # Where each key has an MLP of its own, a loss may not be meant for the rows of the others.
    if record.options.paired and len(roster.losses) > 1:
        return
    for loss in (loss for loss in roster.losses if loss.own):
        slopes = _checked_slopes(loss, "y", data.table, executor)
        if data.validation_data:
            _checked_slopes(loss, "y_val", data.validation_data, executor)
        if len(slopes) and not slopes.any():
            checks.warn(
                f"{loss.function!r} does not change with the outputs, so the networks learn "
                "nothing. A softmax of one output does that: use a sigmoid, or a column of y for "
                "each class."
            )
        elif len(slopes) and (typical := np.median(slopes)) > _STEEP and _starts_near_zero(record):
            checks.warn(
                f"{loss.function!r} has a slope of about {typical:.0g} where the outputs start, "
                "near zero, so they may never get to where y needs them. A vn.Loss gets y "
                "unscaled. Measure y in units that make it about 1, or put its size into the loss."
            )


def _checked_slopes(loss: LossSpec, name: str, table: Table, executor: Executor) -> Floats[ROWS]:
    """Refuse rows on which the loss is not finite. Return no slopes if it is finite on none."""
    from vmapnets._model.custom.running import first_slopes

    assert loss.own
    y = table.y.reshape(len(table.y), -1, loss.own.targets)  # `per_target` gives it one column.
    counts = ~np.isnan(y[..., 0]) & (True if table.weight is None else table.weight[:, None] > 0)
    slopes = (
        _run(executor, first_slopes, loss, loss.own.outputs, y[counts]) if counts.any() else None
    )
    if slopes is None or np.isnan(slopes).all():  # It may need other outputs than were tried.
        return np.zeros(0)
    if (is_lost := np.isnan(slopes)).any():
        row = counts.nonzero()[0][is_lost.argmax()]
        raise ValueError(
            f"{loss.function!r} or its gradient is not finite on {is_lost.sum():,} rows of {name}, "
            f"such as row {row}, which is {table.y[row].tolist()}. Look for a logarithm of zero, "
            "or for values so large that they overflow. Change those rows, or leave them out."
        )
    return slopes


def _starts_near_zero(record: Record) -> bool:
    """Return whether the members are MLPs with their random first weights."""
    has_a_past = (
        record.pretrained or record.epochs[:, 0].any() or record.roster.members["past"].any()
    )
    return not has_a_past and all(each.is_dense for each in record.roster.architectures)


def _run(executor: Executor, function: Callable[..., Any], *arguments: object) -> Any:
    """Call a function that runs JAX. If a worker cannot run it, return None: training says why."""
    if not may_fork(executor):
        return function(*arguments)
    answer = executor.submit(function, *arguments)
    return None if answer.exception() else answer.result()


def may_fork(executor: Executor) -> TypeGuard[ProcessPoolExecutor]:
    """Return whether JAX must not run in this process, since a forked worker could not use it."""
    return isinstance(executor, ProcessPoolExecutor)
