"""Realistic settings, keys, files and single moves. Each yields (what, figure, target)."""

import tempfile
import timeit
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import vmapnets as vn
from bench.scale import Rows
from bench.timing import in_turn, medians, train
from bench.workloads import WORKLOADS


def realistic(repeats: int) -> Rows:
    """Classification with tanh and GELU, dropout and validation, at the size of `small`."""
    small = replace(WORKLOADS["small"], rows=2560)
    X, y = small.data()
    labels = np.digitize(
        y[:, 0] + np.random.default_rng(0).normal(size=len(y)), [-0.5, 0.5]
    ).astype(str)
    shared: dict[str, Any] = {"hidden": (32, 32), "epochs": 60}
    settings = shared | {
        "activation": ["tanh", "gelu"],
        "dropout": 0.1,
        "lr": [1e-3, 1e-2],
        "seed": range(32),
    }
    runs = {
        "plain": partial(train, vn.grid(**shared, seed=range(128)), X[:2048], y[:2048]),
        "full": partial(train, vn.grid(**settings, patience=60), X, labels, validation=0.2),
        "stopping": partial(train, vn.grid(**settings, patience=4), X, labels, validation=0.2),
    }
    (plain, all_epochs), (full, _), (stopping, epochs) = (
        (seconds, study.table()["epochs_run"].sum())
        for seconds, study in in_turn(runs, repeats).values()
    )
    figure = f"{stopping / epochs / (plain / all_epochs):.2f} times"
    figure += f"; {full / plain:.2f} if none stops early"
    yield (
        "a step with classes, tanh and GELU, dropout, validation and stopping, against plain",
        figure,
        "within 1.5",
    )
    figure = f"{stopping / full:.0%} of the time for {epochs / all_epochs:.0%} of the epochs"
    yield "the same with early stopping, against without", figure, "in proportion"


def losses(repeats: int) -> Rows:
    """The same networks on the same counts, under each loss."""
    for name in ("micro", "tiny", "small", "medium"):
        X, y = WORKLOADS[name].data()
        counts = np.random.default_rng(0).poisson(np.exp(y)).astype(np.float32)
        runs = {
            str(loss): partial(
                train, [replace(m, loss=loss) for m in WORKLOADS[name].mlps()], X, counts
            )
            for loss in ("mse", "poisson", vn.Quantiles([0.1, 0.5, 0.9]))
        }
        plain, poisson, quantiles = medians(runs, 3 * repeats)
        figure = f"{poisson / plain:.2f} and {quantiles / plain:.2f} times"
        yield (
            f"`{name}` with Poisson, and with three quantiles, against plain",
            figure,
            "at most 1.3",
        )


def encodings(repeats: int) -> Rows:
    """Both comparisons use the networks and rows of `small`."""
    small = WORKLOADS["small"]
    mlps, (X, y) = small.mlps(), small.data()
    runs = {
        "wide": partial(train, mlps, *replace(small, inputs=16 * small.inputs).data()),
        "bins": partial(train, [replace(mlp, numbers="bins", bins=16) for mlp in mlps], X, y),
        "plain": partial(train, mlps, X, y),
        "robust": partial(train, [replace(mlp, numbers="robust") for mlp in mlps], X, y),
    }
    wide, bins, plain, robust = medians(runs, repeats)
    yield (
        "`small` with 16 bins, against 256 plain inputs",
        f"{bins / wide:.2f} times",
        "at most 1.2",
    )
    yield "`small` with robust numbers, against plain", f"{robust / plain:.2f} times", ""

    X, y = replace(small, rows=8192).data()

    def with_levels(levels: int) -> pd.DataFrame:
        codes = np.random.default_rng(0).permutation(len(X)) % levels
        return pd.DataFrame(X).assign(level=pd.Categorical(codes))

    means = [replace(mlp, categories="target") for mlp in mlps[:100]]
    runs = {
        "few": partial(train, mlps[:100], with_levels(30), y),
        "many": partial(train, mlps[:100], with_levels(3000), y),
        "means": partial(train, means, with_levels(3000), y),
    }
    few, many, as_means = medians(runs, repeats)
    yield (
        "100 of `small` on 8,192 rows with a column of 3,000 levels, against one of 30",
        f"{many / few:.2f} times; {as_means / few:.2f} as target means",
        "at most 5",
    )


def keys(repeats: int) -> Rows:
    rng = np.random.default_rng(0)
    sizes = np.geomspace(50, 5000, 3000).round().astype(int)
    X = rng.normal(size=(sizes.sum(), 8)).astype(np.float32)
    y, unequal = np.tanh(X[:, 0] * X[:, 1]), rng.permutation(np.repeat(np.arange(3000), sizes))
    call = partial(train, vn.MLP(hidden=(16, 16), batch_size=32, epochs=10), X, y)
    equal = rng.permutation(len(X)) % 3000
    timed = in_turn(
        {"unequal": partial(call, per=unequal), "equal": partial(call, per=equal)}, repeats
    )
    figure = f"{timed['unequal'][0] / timed['equal'][0]:.2f} times ({timed['unequal'][0]:.1f} s)"
    yield "3,000 keys of 50 to 5,000 rows, against equal keys", figure, "at most 1.3"
    study = timed["equal"][1]
    runs = {"plain": partial(call, per=unequal), "tuned": partial(call, per=unequal, init=study[0])}
    plain, tuned = medians(runs, repeats)
    yield "the same 3,000 keys with `init`, against without", f"{tuned / plain:.2f} times", "1"
    cases = {"a": (10**6, 3000), "b": (10**6, 300), "c": (2 * 10**6, 3000)}
    runs = {
        name: partial(study.predict, X[:n], per=equal[:n] % count)
        for name, (n, count) in cases.items()
    }
    figure = "{:.2f} s; {:.2f} s with 300 keys; {:.2f} s with twice the rows".format(
        *medians(runs, repeats)
    )
    yield "routed prediction, a million rows and 3,000 keys", figure, "grows with rows"


def prediction(repeats: int) -> Rows:
    X, y = WORKLOADS["tiny"].data()
    study = train(WORKLOADS["tiny"].mlps(), X, y)
    (seconds,) = medians({"predict": partial(study.predict, X)}, repeats)
    yield "`Study.predict`, 1,000 tiny members on 1,024 rows", f"{seconds:.3f} s", ""


def moves(repeats: int) -> Rows:
    import jax

    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 32)).astype(np.float32)
    net = train(vn.MLP(epochs=1), X, X[:, 0])[0]
    (W1, b1), (W2, b2), (W3, b3) = params = net.params

    def by_hand(x: Any) -> Any:
        return np.maximum(np.maximum(x @ W1 + b1, 0) @ W2 + b2, 0) @ W3 + b3

    @jax.jit
    def jitted(x: Any) -> Any:
        for layer, (W, b) in enumerate(params):
            x = (jax.nn.relu(x) if layer else x) @ W + b
        return x

    calls = {"net": net, "numpy": by_hand, "jax": lambda x: np.asarray(jitted(x))}
    runs = {
        name: partial(timeit.timeit, partial(call, X[0]), number=5000)
        for name, call in calls.items()
    }
    ours, numpy, with_jax = (200 * seconds for seconds in medians(runs, 3 * repeats))
    figure = f"{ours:.1f} µs, {ours / numpy:.2f} times NumPy by hand; jitted JAX {with_jax:.1f} µs"
    yield "`net(x)` on one row of 32-64-64-1", figure, "at most 1.3"

    X, y = WORKLOADS["small"].data()
    study = train(WORKLOADS["small"].mlps()[:64], X, y)

    def more() -> None:
        rows = rng.integers(20, 64)  # a single step, so that the whole call is overhead
        study.train_more(X[:rows], y[:rows], epochs=1)

    (seconds,) = medians({"more": more}, 15 * repeats)
    yield (
        "`train_more`, 64 small members, one step on new rows",
        f"{seconds * 1e3:.1f} ms",
        "under 20 ms",
    )


def files(repeats: int) -> Rows:
    X, y = WORKLOADS["tiny"].data()
    study = train(vn.grid(hidden=(16, 16), epochs=1, seed=range(100_000)), X[:64], y[:64])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "study.npz"
        save, load = medians(
            {"save": partial(study.save, path), "load": partial(vn.load, path)}, repeats
        )
        figure = f"{save:.1f} s and {load:.1f} s ({path.stat().st_size / 1e6:.0f} MB)"
        yield "saving and loading 100,000 tiny members", figure, "under 5 s each"

        call = partial(
            train, replace(WORKLOADS["small"], epochs=50).mlps(), *WORKLOADS["small"].data()
        )

        def saving() -> None:
            path.unlink()
            call(checkpoint=path)

        (plain, _), (saved, _) = in_turn(
            {"plain": call, "saving": saving}, repeats, warm=False
        ).values()
    yield (
        "`checkpoint=` on small with 50 epochs",
        f"{saved / plain - 1:+.1%} of {plain:.1f} s",
        "under 5%",
    )
