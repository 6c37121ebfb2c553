"""The estimators' defaults against CatBoost's and RealMLP's: `python -m bench.quality FOLDER`.

The error is RMSE or log loss on a fifth of the rows, averaged over three shuffled splits. The time
is the CPU time of a fit on one thread. The default space was chosen on the tuning half of
`bench.datasets` alone, so the reporting half is the fair test. RealMLP is slow, and runs on the six
smallest tables of a half.
"""

import argparse
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from threadpoolctl import threadpool_limits

from bench.datasets.tables import HALVES, TABLES, Data, Table

SPLITS, REALMLP_TABLES = 3, 6
OURS = "vmapnets"


def ensemble(X: pd.DataFrame, has_classes: bool, seed: int) -> Any:
    from vmapnets.sklearn import EnsembleClassifier, EnsembleRegressor

    kind = EnsembleClassifier if has_classes else EnsembleRegressor
    return kind(random_state=seed, device="cpu", threads=1)


def catboost(X: pd.DataFrame, has_classes: bool, seed: int) -> Any:
    """It takes categories as text, and without gaps."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    levels = list(X.select_dtypes("category"))
    as_text = FunctionTransformer(
        lambda rows: rows.assign(**{name: list(map(str, rows[name])) for name in levels})
    )
    kind = CatBoostClassifier if has_classes else CatBoostRegressor
    quiet = {"verbose": False, "allow_writing_files": False}
    return make_pipeline(
        as_text, kind(cat_features=levels, random_seed=seed, thread_count=1, **quiet)
    )


def realmlp(X: pd.DataFrame, has_classes: bool, seed: int) -> Any:
    """The mean of five folds' networks, each stopped by the error that is reported here.

    It takes no gaps in numbers, so they get the training median.
    """
    from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor

    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    medians = X.select_dtypes("number").median()
    shared = {"n_cv": 5, "random_state": seed, "device": "cpu", "n_threads": 1}
    if has_classes:  # without label smoothing, as its authors advise for log loss
        model = RealMLP_TD_Classifier(val_metric_name="cross_entropy", use_ls=False, **shared)
    else:
        model = RealMLP_TD_Regressor(**shared)
    return make_pipeline(FunctionTransformer(lambda rows: rows.fillna(medians)), model)


CONTENDERS = {OURS: ensemble, "CatBoost": catboost, "RealMLP": realmlp}


def split(data: Data, has_classes: bool, seed: int) -> list[Any]:
    """X_train, X_test, y_train, y_test."""
    strata = data[1] if has_classes else None
    return train_test_split(*data, test_size=0.2, random_state=seed, stratify=strata)


def measure(table: Table, data: Data, contender: str, seed: int) -> dict[str, Any]:
    X, X_test, y, y_test = split(data, table.has_classes, seed)
    model = CONTENDERS[contender](X, table.has_classes, seed)
    with threadpool_limits(1):
        start = time.process_time()
        model.fit(X, y)
        seconds = time.process_time() - start
    if table.has_classes:
        error = log_loss(y_test, model.predict_proba(X_test), labels=np.unique(y))
    else:
        error = root_mean_squared_error(y_test, model.predict(X_test))
    return {"rows": len(data[0]), "error": error, "seconds": seconds}


def runs(half: str, contenders: list[str]) -> Iterator[tuple[Table, str, int]]:
    """The contenders take turns. `TABLES` has the smallest first."""
    for place, table in enumerate(table for table in TABLES if table.half == half):
        for seed in range(SPLITS):
            for contender in contenders:
                if contender != "RealMLP" or place < REALMLP_TABLES:
                    yield table, contender, seed


def report(results: pd.DataFrame) -> None:
    """Print a Markdown table, and how vmapnets does against each rival."""
    means = results.groupby(["table", "rows", "contender"], sort=False).mean()
    errors, seconds = (means[name].unstack(sort=False) for name in ("error", "seconds"))
    heads = ["table", "rows", *errors, *(f"{name}, s" for name in seconds)]
    print(f"| {' | '.join(heads)} |\n|{' --- |' * len(heads)}")
    for at in errors.index:
        cells = [f"{error:#.4g}" for error in errors.loc[at]]
        cells += [f"{value:.1f}" for value in seconds.loc[at]]
        print(f"| {at[0]} | {at[1]:,} | {' | '.join(cells).replace('nan', '')} |")
    for rival in errors.columns.drop(OURS) if OURS in errors else []:
        ratio, pace = ((each[OURS] / each[rival]).dropna() for each in (errors, seconds))
        print(
            f"Against {rival}: a lower error on {(ratio < 1).sum()} of {len(ratio)}, and "
            f"{gmean(ratio):.3f} times its error in {gmean(pace):.2f} times its time (geometric "
            f"means). The median ratio of the errors is {ratio.median():.3f}. All fits together "
            f"took {seconds[OURS][pace.index].sum():.0f} s against {seconds[rival].sum():.0f} s."
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="where the UCI files are")
    parser.add_argument("--half", choices=HALVES, default=HALVES[1])
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--results", type=Path, help="a CSV file of fits to go on from, and add to")
    arguments = parser.parse_args()
    if not arguments.folder.is_dir():
        parser.error(f"FOLDER must be a directory; got {arguments.folder}")
    file, rows = arguments.results, []
    if file and file.exists():
        rows = pd.read_csv(file).to_dict("records")
    done = {(row["table"], row["contender"], row["seed"]) for row in rows}
    # A machine's first fit compiles the CPU kernel, which no later one pays for.
    ensemble(pd.DataFrame(), False, 0).fit(np.eye(5), np.arange(5.0))
    for table, contender, seed in runs(arguments.half, arguments.only):
        if (table.name, contender, seed) not in done:
            found = measure(table, table.load(arguments.folder), contender, seed)
            rows.append({"table": table.name, "contender": contender, "seed": seed, **found})
            if file:
                pd.DataFrame(rows).to_csv(file, index=False)
    names = [table.name for table in TABLES if table.half == arguments.half]
    report(pd.DataFrame([row for row in rows if row["table"] in names]))


if __name__ == "__main__":
    main()
