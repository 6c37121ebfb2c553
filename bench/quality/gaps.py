"""How often a configuration seems to be behind the best, when all are truly equal.

Each key is a data set of its own, in which each configuration reads another, equally good column.
"""

import numpy as np

import vmapnets as vn
from bench.timing import print_head, print_row, train

DATA_SETS, ROWS, SEEDS = 400, 60, 3


def false_alarms(configurations: int, cv: int | None) -> str:
    rng = np.random.default_rng(0)
    y, per = rng.normal(size=DATA_SETS * ROWS), np.arange(DATA_SETS).repeat(ROWS)
    X = y[:, None] + rng.normal(size=(len(y), configurations))
    columns = [(column,) for column in range(configurations)]
    mlps = vn.grid(hidden=4, inputs=columns, lr=0.05, epochs=20, seed=range(SEEDS))
    summary = train(mlps, X, y, per=per, cv=cv, validation=None if cv else 0.5).summary()
    behind = summary[summary.duplicated("key")]
    shares = [(behind["gap"] > errors * behind["gap_se"]).mean() for errors in (2, 3)]
    return "; ".join(f"{share:.1%}" for share in shares)


def main() -> None:
    folds = (10, 5, 3, None)
    print_head("Gaps of over two errors; three", ["configurations", *(f"cv={cv}" for cv in folds)])
    for configurations in (2, 10):
        print_row(str(configurations), *(false_alarms(configurations, cv) for cv in folds))


if __name__ == "__main__":
    main()
