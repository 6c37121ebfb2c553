"""A table with every kind of column, and its encodings by scikit-learn and by hand."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from sklearn.preprocessing import KBinsDiscretizer, RobustScaler, TargetEncoder

import vmapnets as vn
from tests import oracle
from vmapnets._rules import hashing

INNER_FOLDS = 5


def table(rows=90, levels=23, seed=0):
    rng = np.random.default_rng(seed)
    shop = rng.integers(levels, size=rows)
    frame = pd.DataFrame(
        {
            "normal": rng.normal(3, 2, rows),
            "shop": np.where(rng.random(rows) < 0.1, None, np.char.add("s", shop.astype(str))),
            "skewed": np.exp(rng.normal(size=rows) * 2),
            "kind": rng.choice(list("abc"), rows),
            "gappy": np.where(rng.random(rows) < 0.2, np.nan, rng.normal(size=rows)),
            "few": rng.integers(4, size=rows) * 1.0,
        }
    )
    y = np.c_[np.sin(frame["normal"]) + np.cos(shop), np.log(frame["skewed"]) * (shop % 3)]
    return frame, y + 0.1 * rng.normal(size=y.shape)


def every_encoding(**shared):
    numbers = [{}, {"numbers": "robust"}, {"numbers": "bins", "bins": 5}]
    return [
        vn.MLP(**{"epochs": 2, "batch_size": 16, "activation": "tanh"} | shared | own, categories=c)
        for own in numbers
        for c in ("one_hot", "target")
    ]


def _numbers(mlp, name, column, own):
    if mlp.numbers == "standard":
        known = column[own].dropna()
        return {name: (column.fillna(known.mean()) - known.mean()) / known.std(ddof=0)}
    known, filled = column[own].dropna().to_frame(), column.fillna(column[own].median())
    if mlp.numbers == "robust":
        scaled = RobustScaler().fit(known).transform(filled.to_frame())[:, 0]
        return {f"{name} (robust)": scaled / np.sqrt(1 + (scaled / 3) ** 2)}
    cutter = KBinsDiscretizer(mlp.bins, strategy="quantile")
    if "quantile_method" in cutter.get_params():
        cutter.set_params(quantile_method="linear")
    with warnings.catch_warnings(action="ignore"):  # that it drops tied edges
        edges = np.unique(cutter.fit(known).bin_edges_[0])  # from 1.10 on it keeps the last tie
    return {
        f"{name} (bin {k})": np.interp(filled, edges[k - 1 : k + 1], [0, 1])
        for k in range(1, len(edges))
    }


def _means(column, target, own, weight):
    """Whole weights count as so many copies of a row, once the smoothing is in their unit."""
    levels, own = column.fillna("gap").to_numpy(object)[:, None], np.flatnonzero(own)
    inner_folds, found = (
        hashing.inner_fold_at(np.arange(len(own), dtype="u4"), INNER_FOLDS),
        np.zeros(len(target)),
    )
    others = np.setdiff1d(np.arange(len(target)), own)
    parts = [
        (own, others),
        *(
            (own[inner_folds != inner_fold], own[inner_folds == inner_fold])
            for inner_fold in range(INNER_FOLDS)
        ),
    ]
    for fitted, rows in parts:
        if len(rows):
            copies = fitted.repeat(weight[fitted].astype(int))
            encoder = TargetEncoder(smooth=5 * weight[own].mean(), target_type="continuous")
            encoder.fit(levels[copies], target[copies])
            found[rows] = encoder.transform(levels[rows])[:, 0] - encoder.target_mean_
    return found / target[own].std()


def inputs(net, frame, targets, own, weight=None):
    """What `net` should read, if it trained on the mask `own`. `targets` has a column a mean."""
    mlp, found = net.mlp, {}
    weight = np.ones(len(frame)) if weight is None else weight
    for name in mlp.inputs or frame:
        column = frame[name]
        if column.dtype.kind == "f":
            found |= _numbers(mlp, name, column, own)
        elif mlp.categories == "target" and column.nunique() > 10:
            for k, target in enumerate(targets.T, 1):
                label = "target mean" if targets.shape[1] == 1 else f"target mean {k}"
                found[f"{name} ({label})"] = _means(column, target, own, weight)
            continue
        else:
            for level in column.dropna().unique():
                found[f"{name}={level}"] = (column == level) & (column[own] == level).any()
        if column.isna().any():
            found[f"{name} is missing"] = column.isna() & column[own].isna().any()
    assert sorted(found) == sorted(net.input_names)
    return np.array([found[name] for name in net.input_names], float).T


def assert_matches(study, frame, y, validation, weight=None, loss="mse", targets=None):
    """Each member against NumPy by hand, on those inputs."""
    for i, net in enumerate(study):
        means_of = y if targets is None else targets
        encode = partial(inputs, net, targets=means_of, own=~validation, weight=weight)
        given = {"validation": validation, "weight": weight, "loss": loss, "encode": encode}
        oracle.assert_matches(study[[i]], [net.mlp], frame, y, **given)
