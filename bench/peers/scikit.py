"""scikit-learn: an `MLPRegressor` per member, under joblib."""

import warnings

import joblib
import numpy as np
import sklearn
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor

from bench.peers import Device, Run
from bench.workloads import LEARNING_RATE, Hidden, Workload

Floats = NDArray[np.float32]


def prepare(workload: Workload, device: Device = "cpu") -> Run:
    """A process per core; the first call starts them and later calls reuse them."""
    if device != "cpu":
        raise ValueError(f"scikit-learn trains on the CPU only, got device={device!r}")
    X, y = workload.data()
    targets = y[:, 0] if workload.outputs == 1 else y
    # Largest first, so that no core is left alone with a long fit at the end.
    members = sorted(enumerate(workload.hidden), key=lambda item: -workload.flops_per_row(item[1]))
    # With fewer processes than cores, joblib gives the spare cores to BLAS.
    processes = min(workload.members, joblib.cpu_count())

    def run() -> float:
        fits = joblib.Parallel(processes)(
            joblib.delayed(_fit)(hidden, seed, workload.batch, workload.epochs, X, targets)
            for seed, hidden in members
        )
        return float(np.mean([loss for _, loss in fits]))

    return run


def _fit(
    hidden: Hidden, seed: int, batch: int, epochs: int, X: Floats, y: Floats
) -> tuple[list[Floats], float]:
    model = MLPRegressor(
        hidden_layer_sizes=hidden,
        alpha=0.0,
        batch_size=batch,
        learning_rate_init=LEARNING_RATE,
        max_iter=epochs,
        # A stalled training loss would otherwise end the fit, even without early stopping.
        n_iter_no_change=epochs,
        # Order cannot matter within a single batch.
        shuffle=batch < len(X),
        random_state=seed,
    )
    with warnings.catch_warnings(), sklearn.config_context(assume_finite=True):
        warnings.simplefilter("ignore", ConvergenceWarning)
        model.fit(X, y)
    # scikit-learn's loss is half the MSE.
    return model.coefs_ + model.intercepts_, 2 * float(model.loss_)
