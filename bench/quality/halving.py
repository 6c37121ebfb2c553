"""Successive halving against training every configuration for every epoch.

    python -m bench.quality.halving FOLDER

FOLDER holds concrete.txt, energy.txt and wine-quality-red.txt. In each split, both searches pick
the finished member with the least validation RMSE; the picks' test RMSE is averaged over splits.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import vmapnets as vn
from bench.datasets import uci


def configurations(count: int, epochs: int) -> list[vn.MLP]:
    return vn.sample(
        count,
        hidden=[(width,) * depth for width in (8, 16, 32, 48) for depth in (1, 2)],
        activation=["relu", "tanh", "gelu"],
        lr=lambda rng: 10 ** rng.uniform(-3.5, -1.5),
        weight_decay=lambda rng: 10 ** rng.uniform(-4, -1),
        batch_size=[32, 64, 128],
        epochs=epochs,
        patience=None,
    )


def search(
    mlps: list[vn.MLP],
    X: np.ndarray,
    y: np.ndarray,
    splits: list[uci.Split],
    prune: vn.Halving | None,
) -> tuple[float, float]:
    """The seconds taken, and the mean test RMSE of the picks."""
    started = time.perf_counter()
    study = vn.train(
        mlps, X, y, cv=splits, prune=prune, keep="scores", device="cpu", progress=False
    )
    seconds, finished = time.perf_counter() - started, study.table().query("status == 'finished'")
    picks = finished.groupby("fold")["val_rmse"].idxmin()
    return seconds, finished.loc[picks, "test_rmse"].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--configurations", type=int, default=500)
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=135)
    arguments = parser.parse_args()
    mlps = configurations(arguments.configurations, arguments.epochs)
    print("| data | full, s | halving, s | time ratio | full, RMSE | halving, RMSE | difference |")
    print("| --- " * 7 + "|")
    for name in uci.NAMES:
        X, y = uci.load(arguments.folder, name)
        splits = uci.splits(len(X), arguments.splits)
        # One epoch of each, so that neither search pays for loading or compiling kernels.
        search(configurations(arguments.configurations, 1), X, y, splits, None)
        full_time, full_error = search(mlps, X, y, splits, None)
        seconds, error = search(mlps, X, y, splits, vn.Halving())
        print(
            f"| {name} | {full_time:.1f} | {seconds:.1f} | {seconds / full_time:.2f} "
            f"| {full_error:.3f} | {error:.3f} | {error / full_error - 1:+.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
