"""Three regression data sets of the UCI repository, and the splits that papers use on them."""

from pathlib import Path

import numpy as np

NAMES = ("concrete", "energy", "wine-quality-red")

Split = tuple[np.ndarray, np.ndarray]


def load(folder: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    """X and y from `name`.txt, whose last column is the target."""
    table = np.loadtxt(folder / f"{name}.txt")
    return table[:, :-1], table[:, -1]


def splits(rows: int, count: int) -> list[Split]:
    """The training and test rows of the first `count` random 90/10 splits."""
    random, cut = np.random.RandomState(1), round(0.9 * rows)
    orders = [random.choice(rows, rows, replace=False) for _ in range(count)]
    return [(order[:cut], order[cut:]) for order in orders]
