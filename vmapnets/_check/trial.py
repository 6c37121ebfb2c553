"""Compares one engine on one card with the CPU. `_engines/self_test.py` runs this as a process.

The short trial is the self-test. The long one is for `python -m vmapnets check`: it has more cases,
and it times the engine.
"""

import faulthandler
import json
import math
import os
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np

import vmapnets as vn
from vmapnets._check import cases
from vmapnets._check.cases import Case
from vmapnets._check.numpy_engine import NumpyEngine
from vmapnets._engines import self_test
from vmapnets._engines.contract import Device, Request, Signals, Unusable, error_text
from vmapnets._engines.cuda import card, shaped, trainer
from vmapnets._engines.cuda import engine as cuda_engine
from vmapnets._engines.cuda.layout import lay_out, step_seconds
from vmapnets._engines.cuda.source import ON_CHIP, SHAPED, Kernel
from vmapnets._engines.stacked import options
from vmapnets._engines.table import ENGINES
from vmapnets._engines.verdicts import Paces, Subject, Verdict
from vmapnets._model.architecture import DenseArchitecture
from vmapnets._rules.losses import DEFAULT_LOSSES, LOSSES

# A call that takes longer on the card counts as hung. The stacked engine compiles in each call.
CALL_SECONDS = {card.ENGINE: 30, options.ENGINE: 120}
_TIMED_MEMBERS, _TIMED_ON_A_MULTIPROCESSOR = 1000, 8
_WIDTHS, _BATCH, _BATCHES = (16, 32, 32, 1), 64, 8  # the workload that is timed
_LONG_ENOUGH = 0.5  # seconds, beside which the call's own cost is small


def main() -> None:
    engine, index, length, *variants = sys.argv[1:]
    # Divergence is reported as a mismatch, and the other warning is about an earlier test.
    warnings.filterwarnings("ignore", ".* members diverged|Results may be wrong")
    # The timings are of the general kernel. A case that tests a shape's kernel overrides this.
    os.environ[shaped.SETTING] = "never"
    _report(verdict=trial(engine, int(index), variants, is_long=length == "long"))
    os._exit(0)  # A faulty driver could also hang or crash while Python exits.


def trial(engine: str, index: int, variants: list[str], is_long: bool) -> Verdict:
    found = ENGINES[engine].devices(Request("gpu", math.inf, by_name=True))
    device = next((device for device in found.devices if device.index == index), None)
    if device is None:
        return Verdict(None, cause=found.why_none or f"it finds no gpu:{index}")
    try:
        _report(subjects=_open(engine, device, variants))
    except Unusable as failure:
        return Verdict(None, cause=failure.cause.removesuffix("."))
    try:
        if engine == card.ENGINE:
            return _judge(engine, device, cases.for_cuda(variants, is_long), is_long)
        with patch.object(options, "passed_variant", lambda handle: variants[0]):
            return _judge(engine, device, cases.for_stacked(is_long), is_long)
    except MemoryError as error:  # Other programs have filled the card.
        return Verdict(None, cause=error_text(error))
    except Exception as error:
        traceback.print_exc()
        if isinstance(error.__cause__, Unusable):
            return Verdict(False, cause=error.__cause__.cause.removesuffix("."))
        return Verdict(False, cause=error_text(error))


def _open(engine: str, device: Device, variants: list[str]) -> list[Subject]:
    """Do all that can fail for want of a library or of memory, and return what is being tested."""
    if device.handle:
        print(f"JAX finds {device.handle.device_kind}.")
        return [options.subject(device.handle, variant) for variant in variants]
    own = card.cards()[device.index or 0]
    for variant in variants:
        own.load(Kernel(ON_CHIP if variant == SHAPED else variant), Signals())
    return [cuda_engine.subject(own, variant) for variant in variants]


def _judge(engine: str, device: Device, chosen: list[Case], is_long: bool) -> Verdict:
    wrong = [case.name for case in chosen if not _compare(case, engine, device)]
    if wrong:
        return Verdict(False, cause=f"its results differ from the CPU's in the case {wrong[0]!r}")
    return Verdict(True, _measure(engine, device) if is_long else Paces())


def _compare(case: Case, engine: str, device: Device) -> bool:
    with _deadline(CALL_SECONDS[engine]):
        study = case.train(engine=engine, device=device)
        repeats = engine != card.ENGINE or _repeats(case, device, study)
    with patch.dict(ENGINES, {NumpyEngine.name: NumpyEngine()}):
        apart = cases.differences(study, case.train(engine=NumpyEngine.name, device="cpu"))
    is_right = cases.agrees(apart)
    outcome = "MISMATCH" if not is_right else "ok" if repeats else "DOES NOT REPEAT"
    print(f"{outcome}: {case.name} ({len(study)} members, at most {apart.max():.1e} apart)")
    if not is_right:
        print(f"  The furthest from the CPU's: {study[int(apart.argmax())].mlp}")
    return is_right and repeats


def _repeats(case: Case, device: Device, study: vn.Study) -> bool:
    """Return whether the case repeats bit for bit when launches are cut short, as in a long run."""
    with patch.object(trainer, "LAUNCH_SECONDS", 0):
        return not cases.differences(study, case.train(engine=card.ENGINE, device=device)).any()


def _measure(engine: str, device: Device) -> Paces:
    """Time the engine. For the CUDA engine, divide the times by the planner's estimates."""
    where: dict[str, Any] = {"engine": engine, "device": device}
    if engine != card.ENGINE:
        _time(_TIMED_MEMBERS, where)
        return Paces()
    chip = card.cards()[device.index or 0].chip
    crowded = _time(_TIMED_ON_A_MULTIPROCESSOR * chip.multiprocessors, where)
    with _deadline(CALL_SECONDS[engine]):
        alone = _seconds_a_step(1, **where)
    architecture = DenseArchitecture(_WIDTHS, "relu", LOSSES[DEFAULT_LOSSES["regression"]], "adam")
    block = lay_out(architecture, _BATCH, chip).block
    estimates = step_seconds([block], np.arange(1), _BATCH, chip)[:, 0].tolist()
    paces = Paces(alone / estimates[0], crowded / estimates[1])
    print(
        f"Against the planner's estimate: {paces.alone:.2f} times as long for one member, "
        f"{paces.crowded:.2f} on a full card."
    )
    return paces


def _time(members: int, where: dict[str, Any]) -> float:
    """Print a step's time on the GPU and on the CPU. Return the GPU's time for each member."""
    with _deadline(CALL_SECONDS[where["engine"]]):
        ours = _seconds_a_step(members, **where)
    cpu = _seconds_a_step(members, device="cpu")
    shape = "-".join(map(str, _WIDTHS))
    print(
        f"A step of {members:,} networks of {shape} on {_BATCH} rows: "
        f"{ours * 1e6:,.0f} microseconds, and {cpu * 1e6:,.0f} on the CPU."
    )
    return ours / members


def _seconds_a_step(members: int, **where: Any) -> float:
    """Time one step of this many members, in a run that is lengthened until it is measurable."""
    X = np.random.default_rng(0).normal(size=(_BATCH * _BATCHES, _WIDTHS[0])).astype(np.float32)

    def seconds(epochs: int) -> float:
        mlps = vn.grid(hidden=_WIDTHS[1:-1], batch_size=_BATCH, epochs=epochs, seed=range(members))
        started = time.perf_counter()
        vn.train(mlps, X, np.sin(X[:, 0]), validation=None, keep="scores", progress=False, **where)
        return time.perf_counter() - started

    epochs = 2
    seconds(epochs)  # This call compiles.
    while (taken := seconds(epochs)) < _LONG_ENOUGH:
        epochs *= 4
    return taken / (epochs * _BATCHES)


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """End this process, and print where it was, if the block takes longer."""
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.dump_traceback_later(self_test.HOST_SECONDS, exit=True)


def _report(**fields: object) -> None:
    print(self_test.REPORT + json.dumps(fields), flush=True)
