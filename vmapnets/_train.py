"""The two calls that start from MLPs and data: `train` and `plan`."""

import inspect
import os
import reprlib
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, ParamSpec, get_args

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._display import tables
from vmapnets._display.plan import Plan
from vmapnets._engines.table import ENGINES, EngineName
from vmapnets._net import Net
from vmapnets._operations.fine_tuning import donor_of
from vmapnets._operations.prepare import MLPs, start
from vmapnets._rules.losses import TaskName
from vmapnets._run import driver
from vmapnets._run.checkpoint import Checkpoint
from vmapnets._run.pauses import Callback
from vmapnets._run.run_state import RunState
from vmapnets._scoring.metrics import checked_metric
from vmapnets._settings.functions import Function
from vmapnets._settings.options import (
    CrossValidation,
    Devices,
    Executor,
    Halving,
    Keep,
    RunOptions,
    Validation,
)
from vmapnets._state.record import Record
from vmapnets._study import Study
from vmapnets._util import checks
from vmapnets._util.arrays import MEMBERS, Data, Mask
from vmapnets._util.memory import byte_count

_Arguments = ParamSpec("_Arguments")


def train(
    mlps: MLPs,
    X: Data,
    y: Data,
    *,
    task: Literal["auto"] | TaskName = "auto",
    validation: Validation = "auto",
    cv: CrossValidation = None,
    groups: Data | None = None,
    per: Data | None = None,
    per_target: bool = False,
    sample_weight: Data | None = None,
    standardize: bool = True,
    split_seed: int = 0,
    metric: str | Function | None = None,
    prune: Halving | None = None,
    keep: Keep = "all",
    device: Devices = "auto",
    engine: EngineName = "auto",
    threads: int | None = None,
    memory: float | str | None = None,
    executor: Executor = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    init: Net | None = None,
    callback: Callable[[Study], Data | None] | None = None,
    every: int = 1,
) -> Study:
    """Train a member for each MLP, key, target and fold, each as it would train alone.

    Args:
        mlps: An MLP, or an iterable of MLPs or dicts. With `per`, also `{key: MLP}`.
        X: An array, a memmap, a pandas or Polars frame, or an Arrow table.
        y: One or several columns of values or labels.
        task: "regression", "classification" or "multilabel". "auto" goes by the loss, else by y.
        validation: A fraction, row indices or a mask, `(X_val, y_val)`, `vn.last(0.2)` or None.
            "auto" is 0.2, and none under 20 rows. It is drawn within each key and fold.
        cv: A number of folds, a scikit-learn splitter, or a list of `(train, test)` indices.
        groups: One for each row; a group stays whole in folds and in validation.
        per: One key for each row; each key gets its own networks, scaling and splits.
        per_target: Each column of y gets its own networks.
        sample_weight: One for each row; weighs the loss and the scores. A row of 0 is left out.
        standardize: Scale X and regression targets by each member's training rows.
        split_seed: For the validation split and an int `cv`.
        metric: A scikit-learn scorer, by name or from `make_scorer`. Rankings follow it.
        prune: `vn.Halving(...)`, to stop the worse configurations early.
        keep: "all"; "weights" drops the optimizer state, and "scores" the weights too.
        device: "auto" (every GPU and the CPU), "cpu", "gpu", a JAX device, or a list of these.
        engine: "auto", "fused", "cuda" or "stacked".
        threads: CPU threads; by default one for each core.
        memory: A cap on the working memory of each device, such as "4GB".
        executor: A Dask `Client` or a `concurrent.futures.Executor` to run the jobs on.
        checkpoint: A path, written every few seconds. The same call goes on from it.
        progress: Show a progress bar.
        init: A Net whose weights, columns, classes and scaling every member starts from.
        callback: A function of the Study so far. It may return a mask of members to stop.
        every: The epochs between calls of `callback`.

    Ctrl-C returns the Study as far as it has come.
    """
    record, data, watch = _start(**locals())
    saver = None
    if checkpoint is not None:
        saver = Checkpoint(checkpoint, record, data, prune)
        record, data = saver.record, saver.data
    run_state = _planned(record, data, watch, prune, executor)
    driver.run(record, run_state, prune, executor, saver, watch)
    return Study(record)


def _with_arguments_of(
    model: Callable[_Arguments, Study],
) -> Callable[[Callable[..., Plan]], Callable[_Arguments, Plan]]:
    """So that `help`, an editor and a type checker show them."""

    def decorate(function: Any) -> Callable[_Arguments, Plan]:
        function.__signature__ = inspect.signature(model).replace(return_annotation=Plan)
        return function

    return decorate


@_with_arguments_of(train)
def plan(mlps: MLPs, X: Data, y: Data, **arguments: object) -> Plan:
    """Which jobs `train` would make of the same arguments, and where each would go."""
    call = inspect.signature(train).bind(mlps, X, y, **arguments)
    call.apply_defaults()
    given = call.arguments
    return Plan(_planned(*_start(**given), given["prune"], given["executor"]))


def _start(
    *,
    device: Devices,
    engine: str,
    threads: int | None,
    memory: float | str | None,
    progress: bool,
    prune: Halving | None,
    executor: object,
    checkpoint: object,
    init: Net | None,
    callback: Callable[[Study], Data | None] | None,
    every: int,
    **of_study: Any,
) -> tuple[Record, Dataset, Callback | None]:
    """Checks the arguments of `train`. Those not named here decide the result: see `start`."""
    run = RunOptions(
        device,
        None if threads is None else checks.integer("threads", threads, 1, 4096),
        None if memory is None else byte_count("memory", memory),
        checks.flag("progress", progress),
        checks.choice("engine", engine, ["auto", *ENGINES]),
    )
    checks.choice("keep", of_study["keep"], get_args(Keep))
    for name in ("per_target", "standardize"):
        of_study[name] = checks.flag(name, of_study[name])
    of_study["split_seed"] = checks.integer("split_seed", of_study["split_seed"], 0, 2**32 - 1)
    if not isinstance(prune, Halving | None):
        raise TypeError(f"prune must be vn.Halving(...) or None; got {prune!r}.")
    if not isinstance(checkpoint, str | os.PathLike | None):
        raise TypeError(f"checkpoint must be a path or None; got {checkpoint!r}.")
    if not isinstance(init, Net | None):
        raise TypeError(
            "init must be one Net, such as study[0] or ensemble.nets[0], or None; "
            f"got a {type(init).__name__}."
        )
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function of a Study, or None; got {callback!r}.")
    every = checks.integer("every", every, 1)
    watch = None if callback is None else Callback(partial(_ask, callback), every)
    of_study["metric"], scorer = checked_metric(of_study["metric"])
    pretrained = None if init is None else donor_of(init._roster, init._weights)
    return *start(
        **of_study, scorer=scorer, run=run, pretrained=pretrained, has_callback=bool(watch)
    ), watch


def _ask(callback: Callable[[Study], Data | None], record: Record) -> Mask[MEMBERS]:
    """The members that the callback wants stopped."""
    answer, members = callback(Study(record)), len(record.roster)
    if answer is None:
        return np.zeros(members, bool)
    if (mask := np.asarray(answer)).ndim != 1 or mask.dtype != bool:
        raise TypeError(
            f"callback must return None, or a mask with True or False for each of the {members:,} "
            f"members; got {reprlib.repr(answer)}."
        )
    return tables.member_mask(answer, members)


def _planned(
    record: Record, data: Dataset, watch: Callback | None, prune: Halving | None, executor: Executor
) -> RunState:
    run_state = driver.prepare(record, data, executor, has_callback=bool(watch))
    driver.check_validation_rows(record, run_state.recipes, prune)
    return run_state
