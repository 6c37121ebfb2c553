"""What useless columns cost the regressor: `python -m bench.quality.noise`.

Friedman's first function reads five columns, and has noise with a standard deviation of 1. The
regressor is fitted with those alone and with 25 more, and tested on 5,000 new rows.
"""

import numpy as np
from sklearn.datasets import make_friedman1
from sklearn.metrics import root_mean_squared_error

from vmapnets.sklearn import EnsembleRegressor

SEEDS, TEST_ROWS, USEFUL, ALL = 3, 5000, 5, 30


def error(rows: int, columns: int, seed: int) -> float:
    X, y = make_friedman1(rows + TEST_ROWS, ALL, noise=1.0, random_state=seed)
    X, model = X[:, :columns], EnsembleRegressor(random_state=seed, device="cpu")
    return root_mean_squared_error(y[rows:], model.fit(X[:rows], y[:rows]).predict(X[rows:]))


def main() -> None:
    print(f"| training rows | RMSE with {USEFUL} columns | with {ALL} |\n| --- | --- | --- |")
    for rows in (200, 500, 2000):
        clean, noisy = (np.mean([error(rows, n, s) for s in range(SEEDS)]) for n in (USEFUL, ALL))
        print(f"| {rows:,} | {clean:.2f} | {noisy:.2f} |")


if __name__ == "__main__":
    main()
