"""Short runs that take the CUDA kernel down every path, for the sanitizers and for a card.

`python -m tests.workout` does them all, on whatever card `import cupy` gives. They are compared
with the toy engine, so that nothing else has to be compiled.
"""

import os
import warnings
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd

import vmapnets as vn
from tests import encoded
from tests.support import assert_same_members, regression, stored, train
from tests.toy import ToyEngine
from vmapnets._engines.cuda import card, layout, shaped
from vmapnets._engines.cuda.records import HEADER_FLOATS
from vmapnets._engines.cuda.source import OFF_CHIP, ON_CHIP, Kernel
from vmapnets._engines.cuda.work import Tiling
from vmapnets._engines.table import ENGINES
from vmapnets._run import job_run

# Threads; regions on chip; and a round's seconds, where 0 ends a launch after every chunk.
WAYS = [(32, 2, 1), (64, 2, 0), (128, 2, 1), (64, 1, 1), (96, 0, 0)]
SHAPES = [(3, 2), (21, 6)]  # with kernels of their own: in registers, and in a block

X, VALUES = regression(90, 5, 2)
HELD, WEIGHT = np.arange(90) % 9 < 4, np.arange(90) % 5.0
WITH_GAPS = pd.DataFrame(np.where(X > 4, np.nan, X)).assign(kind=np.array(list("abc") * 30))
BASE = vn.MLP(hidden=(21, 6), activation="tanh", lr=0.02, batch_size=37, epochs=2, patience=1)
PROBLEMS = [
    (WITH_GAPS, VALUES, [{"dropout": 0.2, "clip_norm": 0.1}, {"loss": "gaussian", "hidden": ()}]),
    (X.astype("f4"), VALUES, [{"loss": vn.Quantiles([0.2, 0.5]), "schedule": "cosine"}]),
    (X, X.argmax(axis=1), [{"loss": "cross_entropy", "optimizer": "sgd", "bootstrap": True}]),
    (X, VALUES > 5, [{"loss": "binary_cross_entropy", "batch_size": 7, "epochs": 1}]),
    (*encoded.table(), [{"numbers": "robust", "categories": "target"}, {"numbers": "bins"}]),
]


def compiling_shapes(setting):
    return patch.dict(os.environ, {shaped.SETTING: setting})


@contextmanager
def blocks_of(threads, regions_on_chip):
    """Gives every member such a block, whatever would be quickest."""

    def only_one(architecture, batch, chip):
        block, _ = next(every(architecture, min(batch, 32), chip))
        values = layout._Values(architecture, block.chunk).end
        sizes = [values, layout._weights_end(Tiling.of(architecture))]
        changes = {
            "kernel": Kernel(ON_CHIP if regions_on_chip == len(sizes) else OFF_CHIP),
            "shared_bytes": 4 * (HEADER_FLOATS + sum(sizes[:regions_on_chip])),
        }
        yield block._replace(threads=threads, **changes), regions_on_chip

    every = layout._blocks
    layout.lay_out.cache_clear()
    try:
        with patch.object(layout, "_blocks", only_one), compiling_shapes("never"):
            yield
    finally:
        layout.lay_out.cache_clear()


def compare(mlps, x, y, **arguments):
    found = train(mlps, x, y, engine="cuda", device="gpu", **arguments)
    with patch.dict(ENGINES, toy=ToyEngine()):
        expected = train(mlps, x, y, engine="toy", **arguments)
    assert_same_members(found, expected, 1e-4)
    scores = [name for name in expected.table() if name.startswith(("val_", "train_"))]
    pd.testing.assert_frame_equal(found.table()[scores], expected.table()[scores], rtol=1e-3)
    held_out = (stored(study)["held_out"] for study in (found, expected))
    np.testing.assert_allclose(*held_out, atol=1e-4)


def workout(threads, regions_on_chip, round_seconds):
    with blocks_of(threads, regions_on_chip), patch.object(job_run, "ROUND_SECONDS", round_seconds):
        for x, y, changes in PROBLEMS:
            mlps = [replace(BASE, **change) for change in changes]
            compare(mlps, x, y, validation=HELD, sample_weight=WEIGHT)
        one_chunk = replace(BASE, batch_size=None, patience=None, epochs=3)
        compare([one_chunk, replace(one_chunk, epochs=0)], X[:11], VALUES[:11], validation=None)


def shaped_workout(hidden):
    """Each problem is one shape, whose members differ in all else, and so part ways in a warp."""
    changes = [
        {"dropout": 0.2, "clip_norm": 0.1, "epochs": 3},
        {"schedule": "cosine", "bootstrap": True, "weight_decay": 0.1, "patience": None},
        {"epochs": 0},
    ]
    mlps = [replace(BASE, hidden=hidden, batch_size=18, **change) for change in changes]
    labels, keys = X.argmax(axis=1) % 3, np.arange(90) < 35
    with compiling_shapes("always"), patch.object(job_run, "ROUND_SECONDS", 0):
        compare(
            mlps, WITH_GAPS[[0, "kind"]], VALUES, validation=HELD, sample_weight=WEIGHT, per=keys
        )
        long_batch = replace(
            BASE, hidden=hidden, activation="relu", optimizer="sgd", batch_size=None, patience=None
        )
        compare([long_batch], X[:, :3].astype("f4"), labels, task="classification", validation=None)


def main():
    warnings.simplefilter("error", UserWarning)
    for way in WAYS:
        workout(*way)
    for hidden in SHAPES:
        shaped_workout(hidden)
    print("The workout passed on", card.cards()[0].name)


if __name__ == "__main__":
    main()
