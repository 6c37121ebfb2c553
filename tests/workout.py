"""Short runs that take the CUDA kernel down every path, for the sanitizers and for a card.

`python -m tests.workout` does them all, on whatever card `import cupy` gives. They are compared
with the toy engine, so that nothing else has to be compiled.
"""

import warnings
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd

import vmapnets as vn
from tests import encoded
from tests.support import assert_same_members, regression, train
from tests.toy import ToyEngine
from vmapnets._engines.cuda import card, layout
from vmapnets._engines.table import ENGINES
from vmapnets._run import task

# Threads; regions on chip; and a round's seconds, where 0 ends a launch after every chunk.
WAYS = [(32, 4, 1), (64, 3, 0), (128, 2, 1), (64, 1, 1), (96, 0, 0)]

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


@contextmanager
def blocks_of(threads, regions_on_chip):
    """Gives every member such a block, whatever would be quickest."""

    def only_one(architecture, batch, floats, chip):
        block = next(each for each in every(architecture, batch, floats, chip) if each.chunk <= 32)
        sizes = layout._region_sizes(layout._Values(architecture, block.chunk), floats)
        shared_bytes = 4 * (layout._HEADER_FLOATS + sum(sizes[:regions_on_chip]))
        changes = {"regions_on_chip": regions_on_chip, "shared_bytes": shared_bytes}
        yield block._replace(threads=threads, **changes)

    every = layout._blocks
    layout.lay_out.cache_clear()
    try:
        with patch.object(layout, "_blocks", only_one):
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
    held_out = (study._record.state.held_out.flat() for study in (found, expected))
    np.testing.assert_allclose(*held_out, atol=1e-4)


def workout(threads, regions_on_chip, round_seconds):
    with blocks_of(threads, regions_on_chip), patch.object(task, "ROUND_SECONDS", round_seconds):
        for x, y, changes in PROBLEMS:
            mlps = [replace(BASE, **change) for change in changes]
            compare(mlps, x, y, validation=HELD, sample_weight=WEIGHT)
        one_chunk = replace(BASE, batch_size=None, patience=None, epochs=3)
        compare([one_chunk, replace(one_chunk, epochs=0)], X[:11], VALUES[:11], validation=None)


def main():
    warnings.simplefilter("error", UserWarning)
    for way in WAYS:
        workout(*way)
    print("The workout passed on", card.cards()[0].name)


if __name__ == "__main__":
    main()
