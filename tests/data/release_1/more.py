"""The calls behind two more kept files of release 949a0ea, which are never made again."""

from pathlib import Path

import numpy as np

import vmapnets as vn

X = np.arange(40.0).reshape(20, 2) % 7
WEIGHT = np.arange(20) % 4


def weighted(**more):
    """That release kept rows of no weight in its splits and its scaling."""
    mlp = vn.MLP(hidden=3, epochs=4, batch_size=4)
    return vn.train(mlp, X, X[:, 0], sample_weight=WEIGHT, cv=2, progress=False, **more)


def make(folder):
    weighted(checkpoint=Path(folder) / "weighted_checkpoint.npz")
    mlp = vn.MLP(hidden=3, epochs=1, bootstrap=True)
    bagged = vn.train(mlp, X, X[:, 0], validation=None, progress=False)
    bagged.train_more(X, X[:, 0], epochs=1).save(Path(folder) / "bagged.npz")
