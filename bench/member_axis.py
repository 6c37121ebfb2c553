"""A dataset for each member, and the stack of weights. Each yields (what, figure, target)."""

import tempfile
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

import vmapnets as vn
from bench.peers import recipe
from bench.scale import Rows
from bench.timing import in_turn, medians, train
from bench.workloads import WORKLOADS


def _simulated(*shape: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return X of the shape (datasets, rows, columns) and y, both about standard."""
    rng = np.random.default_rng(0)
    Xs = rng.standard_normal(shape, np.float32)
    noise = 0.1 * rng.standard_normal((*shape[:2], 1), np.float32)
    return Xs, 1.5 * np.tanh(Xs[..., :1] + Xs[..., 1:2] * Xs[..., 2:3]) + noise


def datasets(repeats: int) -> Rows:
    tiny = WORKLOADS["tiny"]
    Xs, ys = _simulated(tiny.members, tiny.rows, tiny.inputs)
    runs = {
        "own": partial(train, tiny.mlps()[0], Xs, ys, per=vn.EACH),
        "shared": partial(train, tiny.mlps(), Xs[0], ys[0]),
        "by hand": recipe.prepare_own_data(tiny, Xs, ys),
    }
    (own, study), (shared, _), (by_hand, loss) = in_turn(runs, 5 * repeats).values()
    what = "1,000 datasets of `tiny`'s size"
    figure = f"{own / shared:.2f} times as long ({own:.2f} s)"
    yield f"{what}, against one that all share", figure, "at most 1.5"
    errors = f"{(study.table()['train_loss'] * ys.var(axis=(1, 2))).mean():.3f} and {loss:.3f}"
    figure = f"{by_hand / own:.1f} times as fast; squared errors of {errors}"
    yield f"{what}, against compiled `jax.vmap`", figure, "at least 2"

    call = partial(train, vn.MLP(hidden=8, epochs=50), per=vn.EACH, validation="auto")
    stacks = {str(count): _simulated(count, 20, 3) for count in (10_000, 100_000)}
    timed = in_turn({name: partial(call, *own) for name, own in stacks.items()}, 2 * repeats)
    (few, _), (many, study) = timed.values()
    figure = f"{many / few:.1f} times as long ({many:.1f} s)"
    yield "100,000 datasets of 20 rows, against 10,000", figure, "about 10"
    Xs, ys = stacks["100000"]
    runs = {
        "each": partial(study.predict, Xs, vn.EACH),
        "all": partial(study.predict, Xs[0], vn.ALL),
        "scores": partial(study.evaluate, Xs, ys, vn.EACH),
    }
    figure = "{:.2f} s, {:.2f} s and {:.2f} s".format(*medians(runs, repeats))
    yield "their `predict` with `vn.EACH`, with `vn.ALL`, and `evaluate`", figure, ""

    Xs, ys = _simulated(1000, 1000, 100)
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder) / "Xs.npy", Xs)
        call = partial(train, vn.MLP(hidden=8, epochs=1), y=ys, per=vn.EACH)
        peaks = [_peak_bytes(partial(call, X)) / 1e6 for X in (Xs, np.load(path, mmap_mode="r"))]
    figure = "{:.0f} MB as an array, {:.0f} MB as a memmap".format(*peaks)
    yield "memory allocated to train on a float32 stack of 400 MB", figure, "no copy"


def _peak_bytes(run: Callable[[], Any]) -> int:
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def stack(repeats: int) -> Rows:
    X, y = WORKLOADS["tiny"].data()
    mlps = vn.grid(hidden=(16, 16), epochs=3, seed=range(10_000))
    study = train(mlps, X[:128], y[:128], validation="auto")
    runs = {
        "loop": lambda: [study[i].params for i in range(len(study))],
        "params": lambda: study[:].params,  # A new Study has nothing cached.
        "with_params": partial(study.with_params, study.params),
    }
    loop, out, back = medians(runs, repeats)
    figure = f"{out * 1e3:.0f} and {back * 1e3:.0f} ms, against {loop:.1f} s"
    what = "`params` and `with_params` of 10,000 `tiny` members, against a loop over `study[i]`"
    yield what, figure, "under 1/20"

    def compile_gradient(model: vn.Ensemble) -> None:
        members = model.to_jax(members=True)  # JAX caches by function, so this compiles afresh.
        jax.jit(jax.grad(lambda x: members(x).std())).lower(X[0]).compile()

    own = train(mlps[0], *_simulated(1000, 64, X.shape[1]), per=vn.EACH)
    for what, whole in (("one dataset", study), ("a dataset each", own)):
        models = {str(count): whole[:count].ensemble() for count in (10, 1000)}
        few, many = medians(
            {n: partial(compile_gradient, m) for n, m in models.items()}, 3 * repeats
        )
        what = f"compiling the gradient of the spread of 1,000 members of {what}, against 10"
        yield what, f"{many / few:.2f} times as long ({many:.2f} s)", "at most 2"
