"""Defines `train` and `plan`, and checks their arguments."""

import inspect
import os
import reprlib
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal, ParamSpec, get_args

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._data.read import datasets
from vmapnets._display import tables
from vmapnets._display.views import Plan
from vmapnets._engines.table import ENGINES, EngineName
from vmapnets._net import Net
from vmapnets._operations.custom_checks import check_custom_functions, check_losses_on_y, may_fork
from vmapnets._operations.fine_tuning import as_pretrained
from vmapnets._operations.follow_ups import warn_if_worse
from vmapnets._operations.new_study import Call, MLPs, new_study
from vmapnets._rules.losses import TaskName
from vmapnets._run import driver
from vmapnets._run.checkpoint import Checkpoint
from vmapnets._run.pauses import Callback
from vmapnets._scoring.metrics import checked_metric
from vmapnets._settings import options
from vmapnets._settings.functions import Function
from vmapnets._state.record import Record
from vmapnets._study import Study
from vmapnets._util import checks, interrupts
from vmapnets._util.arrays import MEMBERS, Data, Mask

_Arguments = ParamSpec("_Arguments")


def train(
    mlps: MLPs,
    X: Data,
    y: Data,
    *,
    task: Literal["auto"] | TaskName = "auto",
    validation: options.Validation = "auto",
    cv: options.CrossValidation = None,
    groups: Data | None = None,
    per: options.Keys = None,
    per_target: bool = False,
    sample_weight: Data | None = None,
    standardize: bool = True,
    split_seed: int = 0,
    metric: str | Function | None = None,
    prune: options.Halving | None = None,
    keep: options.Keep = "all",
    device: options.Devices = "auto",
    engine: EngineName = "auto",
    threads: int | None = None,
    memory: float | str | None = None,
    executor: options.Executor = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    init: Net | None = None,
    callback: Callable[[Study], Data | None] | None = None,
    every: int = 1,
    independent: bool | Literal["auto"] = "auto",
) -> Study:
    """Train a member for each MLP, key, target and fold, each as it would train alone.

    Ctrl-C does not raise: it returns the Study as far as it has come.

    Args:
        mlps: An MLP, or an iterable of MLPs or of dicts of their fields. With `per`, it may also
            be a mapping from each key to its MLP.
        X: The rows, as an array, a memmap, a pandas or Polars frame, or an Arrow table.
        y: The targets, as one or several columns of values or labels.
        task: "regression", "classification" or "multilabel". "auto" goes by the loss, else by y.
        validation: The rows for early stopping and ranking: a fraction, row indices, a mask,
            `(X_val, y_val)`, `vn.last(0.2)` or None. "auto" is 0.2, or None under 20 rows. A
            fraction is drawn within each key and fold.
        cv: A number of folds, a scikit-learn splitter, or a list of `(train, test)` indices.
        groups: A group for each row. A group stays whole in folds and in validation.
        per: A key for each row. Each key gets its own networks, scaling and splits. With
            `vn.EACH`, X, y, `sample_weight` and `groups` are arrays, lists or dicts of datasets,
            and each dataset is a key.
        per_target: Whether each column of y gets its own networks.
        sample_weight: A weight for each row, in the loss and the scores. Zero leaves a row out.
        standardize: Whether to scale X and regression targets by each member's training rows.
        split_seed: The seed of the validation split, and of the folds if `cv` is an int.
        metric: A scikit-learn scorer, by name or from `make_scorer`. Rankings follow it.
        prune: A `vn.Halving`, which stops the worse configurations early.
        keep: What the Study keeps: "all", "weights" (no optimizer state) or "scores" (no weights).
        device: "auto" (every GPU and the CPU), "cpu", "gpu", a JAX device, or a list of these.
        engine: "auto", "fused", "cuda" or "stacked".
        threads: The number of CPU threads. By default there is one for each core.
        memory: A cap on the working memory of each device, such as "4GB".
        executor: A Dask `Client` or a `concurrent.futures.Executor` to run the jobs on.
        checkpoint: A path that is written every few seconds. The same call resumes from it.
        progress: Whether to show a progress bar. It also says when something is being compiled.
        init: A Net to fine-tune. Every member starts from its weights, columns and scaling.
        callback: A function of the Study so far. It may return a mask of the members to stop.
        every: The number of epochs between calls of `callback`.
        independent: Whether each key, target and fold has a seed of its own, which the table shows
            as `member_seed`. Otherwise they share their MLP's. "auto" is True with `vn.EACH`.

    >>> mlps = vn.grid(hidden=[(16,), (32, 32)], lr=[0.003, 0.01], seed=range(5), epochs=10)
    >>> study = vn.train(mlps, X, y, progress=False)
    >>> len(study), study.best().predict(X[:3]).shape
    (20, (3,))
    """
    given = SimpleNamespace(**locals())
    with interrupts.deferred():
        record, data = _untrained(given)
        start, saver = None if init is None else record.state.kept(), None
        if checkpoint is not None:
            saver = Checkpoint(checkpoint, record, data, prune)
            record, data = saver.record, saver.data
        watch = None if callback is None else Callback(partial(_ask, callback), int(every))
        run_state = driver.prepare(record, data, executor, has_callback=bool(watch))
        driver.check_validation_rows(record, run_state.recipes, prune)
        check_custom_functions(record.roster, executor)
        check_losses_on_y(record, data, executor)
        driver.run(record, run_state, prune, executor, saver, watch)
        needs_jax = any(each.functions for each in record.roster.architectures)
        if start is not None and not (needs_jax and may_fork(executor)):
            warn_if_worse(record, data, record.roster, start)
        return Study(record)


def _with_arguments_of(
    model: Callable[_Arguments, Study],
) -> Callable[[Callable[..., Plan]], Callable[_Arguments, Plan]]:
    """Give a function the arguments of `model`, for `help`, editors and type checkers."""

    def decorate(function: Any) -> Callable[_Arguments, Plan]:
        function.__signature__ = inspect.signature(model).replace(return_annotation=Plan)
        return function

    return decorate


@_with_arguments_of(train)
def plan(mlps: MLPs, X: Data, y: Data, **arguments: object) -> Plan:
    """Show which jobs `train` would make, and on which engine and device each would run.

    It takes the arguments of `train`, checks them in the same way, and trains nothing.

    >>> int(vn.plan(vn.grid(seed=range(8)), X, y).table()["members"].sum())
    8
    """
    bound = inspect.signature(train).bind(mlps, X, y, **arguments)
    bound.apply_defaults()
    record, data = _untrained(given := SimpleNamespace(**bound.arguments))
    run_state = driver.prepare(record, data, given.executor, given.callback is not None)
    driver.check_validation_rows(record, run_state.recipes, given.prune)
    check_custom_functions(record.roster, given.executor)
    check_losses_on_y(record, data, given.executor)
    return Plan(run_state)


def _untrained(given: SimpleNamespace) -> tuple[Record, Dataset]:
    """Check the arguments of `train`, and make its members."""
    run = options.RunOptions(
        given.device,
        None if given.threads is None else checks.integer("threads", given.threads, 1, 4096),
        None if given.memory is None else checks.byte_count("memory", given.memory),
        checks.flag("progress", given.progress),
        checks.choice("engine", given.engine, ["auto", *ENGINES]),
    )
    if not isinstance(given.prune, options.Halving | None):
        raise TypeError(f"prune must be vn.Halving(...) or None; got {given.prune!r}.")
    if not isinstance(given.checkpoint, str | os.PathLike | None):
        raise TypeError(f"checkpoint must be a path or None; got {given.checkpoint!r}.")
    if not isinstance(given.init, Net | None):
        raise TypeError(
            "init must be one Net, such as study[0] or ensemble.nets[0], or None; "
            f"got a {type(given.init).__name__}."
        )
    if not (given.callback is None or callable(given.callback)):
        raise TypeError(f"callback must be a function of a Study, or None; got {given.callback!r}.")
    checks.integer("every", given.every, 1)
    if isinstance(independent := given.independent, str) and independent == "auto":
        independent = given.per is options.EACH
    call = Call(
        given.task,
        checks.flag("per_target", given.per_target),
        checks.flag("standardize", given.standardize),
        checks.integer("split_seed", given.split_seed, 0, 2**32 - 1),
        checks.flag('independent, unless it is "auto",', independent),
        checks.choice("keep", given.keep, get_args(options.Keep)),
        run,
        None if given.init is None else as_pretrained(given.init._model),
        *checked_metric(given.metric),
        has_callback=given.callback is not None,
    )
    data = options.DataArguments(*(getattr(given, name) for name in options.DataArguments._fields))
    return new_study(given.mlps, datasets.joined(data), call)


def _ask(callback: Callable[[Study], Data | None], record: Record) -> Mask[MEMBERS]:
    """Return the members that the callback wants stopped."""
    answer, members = callback(Study(record)), len(record.roster)
    if answer is None:
        return np.zeros(members, bool)
    if (mask := np.asarray(answer)).ndim != 1 or mask.dtype != bool:
        raise TypeError(
            f"callback must return None, or a mask with True or False for each of the {members:,} "
            f"members; got {reprlib.repr(answer)}."
        )
    return tables.member_mask(answer, members)
