"""Table 1 of Lakshminarayanan, Pritzel and Blundell (2017), arXiv 1612.01474.

    python -m bench.quality.published FOLDER

FOLDER holds concrete.txt, energy.txt and wine-quality-red.txt. Each data set is one `train` call:
20 splits of five networks. The paper names a rate of 0.1; plain JAX misses its table at that rate
and meets it at 0.01 on standardised data, which is used here. The exit status is 1 if a score is
worse than the paper's by more than the paper's spread.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import vmapnets as vn
from bench.datasets import uci

# The mean and spread of RMSE, then of NLL.
PAPER = {
    "concrete": ((6.03, 0.58), (3.06, 0.18)),
    "energy": ((2.09, 0.29), (1.38, 0.22)),
    "wine-quality-red": ((0.64, 0.04), (0.94, 0.12)),
}
SPLITS = 20
MLPS = vn.grid(
    hidden=(50,),
    loss="gaussian",
    optimizer="adam",
    lr=0.01,
    batch_size=100,
    epochs=40,
    seed=range(5),
)


def ensemble_scores(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """(2, splits): the RMSE and the NLL of each split's ensemble on its test rows."""
    splits = uci.splits(len(X), SPLITS)
    study = vn.train(MLPS, X, y, cv=splits, validation=None, device="cpu", progress=False)
    folds, scores = study.table()["fold"], []
    for fold, (_, test) in enumerate(splits):
        predicted = study[folds == fold].ensemble().predict_dist(X[test])
        squares, variance = (predicted.mean - y[test]) ** 2, predicted.std**2
        nll = 0.5 * (np.log(2 * np.pi * variance) + squares / variance)
        scores.append((np.sqrt(squares.mean()), nll.mean()))
    return np.transpose(scores)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder, misses = parser.parse_args().folder, 0
    print(
        "| data | RMSE | paper's RMSE | NLL | paper's NLL | within the spread or better | seconds |"
    )
    print("| --- " * 7 + "|")
    for name, paper in PAPER.items():
        started = time.perf_counter()
        scores = ensemble_scores(*uci.load(folder, name))
        seconds, cells, meets = time.perf_counter() - started, [], True
        for ours, (mean, spread) in zip(scores, paper, strict=True):
            cells += [f"{ours.mean():.2f} ± {ours.std():.2f}", f"{mean:.2f} ± {spread:.2f}"]
            meets &= ours.mean() <= mean + spread
        misses += not meets
        print(f"| {name} | {' | '.join(cells)} | {'yes' if meets else 'no'} | {seconds:.1f} |")
    return int(misses > 0)


if __name__ == "__main__":
    raise SystemExit(main())
