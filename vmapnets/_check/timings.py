"""Times an engine on one workload, which is lengthened until it can be measured."""

import time
from typing import Any

import numpy as np

import vmapnets as vn
from vmapnets._engines.cuda.chip import Chip
from vmapnets._engines.cuda.layout import lay_out, step_seconds
from vmapnets._engines.verdicts import Paces
from vmapnets._model.architecture import DenseArchitecture
from vmapnets._rules.losses import DEFAULT_LOSSES, LOSSES

WIDTHS, BATCH, _BATCHES = (16, 32, 32, 1), 64, 8
_LONG_ENOUGH = 0.5  # seconds, beside which the call's own cost is small


def seconds_a_step(members: int, **where: Any) -> float:
    """Measure the seconds in which this many members all take one step."""
    X = np.random.default_rng(0).normal(size=(BATCH * _BATCHES, WIDTHS[0])).astype(np.float32)

    def seconds(epochs: int) -> float:
        mlps = vn.grid(hidden=WIDTHS[1:-1], batch_size=BATCH, epochs=epochs, seed=range(members))
        started = time.perf_counter()
        vn.train(mlps, X, np.sin(X[:, 0]), validation=None, keep="scores", progress=False, **where)
        return time.perf_counter() - started

    epochs = 2
    seconds(epochs)  # This call compiles.
    while (taken := seconds(epochs)) < _LONG_ENOUGH:
        epochs *= 4
    return taken / (epochs * _BATCHES)


def paces(chip: Chip, alone: float, crowded: float) -> Paces:
    """Divide a member's measured step times, alone and on a full card, by their estimates."""
    architecture = DenseArchitecture(WIDTHS, "relu", LOSSES[DEFAULT_LOSSES["regression"]], "adam")
    estimates = step_seconds([lay_out(architecture, BATCH, chip).block], np.arange(1), BATCH, chip)
    return Paces(alone / float(estimates[0][0]), crowded / float(estimates[1][0]))
