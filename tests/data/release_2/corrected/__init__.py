"""The calls behind kept files of release 5993300 whose results later releases have corrected.

They have a wild target, a column that is mostly zero, groups with target means, calibrated
quantiles, and a frame that fine-tunes the Net of an array. That release made the files.
"""

import json
import warnings
from pathlib import Path

import numpy as np

import vmapnets as vn
from tests.data.release_2 import FRAME, NEW_Y, NUMBERS, PER, RUN, Y, interrupt_at

_ROW = np.arange(len(Y))
SPARSE = FRAME.assign(claim=np.where(_ROW % 9 == 4, _ROW, 0.0))
WILD, GROUPS = np.where(_ROW == 5, 99_999, Y), _ROW // 3
MIXED = vn.grid(
    hidden=3, loss=["mse", "mae"], numbers="bins", bins=4, categories="target", epochs=4
)


def wild(**more):
    return vn.train(MIXED, SPARSE, WILD, groups=GROUPS, **RUN | more)


def renamed(**more):
    mlp = vn.MLP(hidden=3, epochs=4, patience=None)
    donor = vn.load(Path(__file__).with_name("array_donor.npz"))
    return vn.train(mlp, NUMBERS, Y, init=donor, **RUN | more)


def quantiles():
    mlp = vn.MLP(hidden=3, loss=vn.Quantiles([0.1, 0.9]), lr=0.05, epochs=6)
    return vn.train(mlp, FRAME, Y, per=PER, **RUN).ensemble().calibrate(FRAME, NEW_Y, PER)


def make():
    warnings.simplefilter("ignore")
    folder = Path(__file__).parent
    vn.train(vn.MLP(hidden=3, epochs=2), NUMBERS.to_numpy(), Y, **RUN)[0].save(
        folder / "array_donor.npz"
    )
    quantiles().save(folder / "quantiles.npz")
    expected = {"quantiles": quantiles().predict_interval(FRAME[30:42], 0.8, PER[30:42])}
    for call, X in ((wild, SPARSE), (renamed, NUMBERS)):
        call(checkpoint=folder / f"{call.__name__}_checkpoint.npz", callback=interrupt_at(2))
        expected[call.__name__] = call().predict(X[:6])
    (folder / "expected.json").write_text(json.dumps(expected, default=np.ndarray.tolist) + "\n")
