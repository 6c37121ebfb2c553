"""The calls behind the kept files of format version 3."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd

import vmapnets as vn
from tests.data import release_2
from tests.support import train

# These are sines, whose last bits differ between platforms. A file knows its data by a checksum.
_DOSES = np.load(Path(__file__).with_name("doses.npy"))
# Each dataset lacks a level that the other has.
XS = {
    name: pd.DataFrame({"dose": _DOSES[:rows], "soil": np.resize(soils, rows)})
    for name, rows, soils in (("b", 24, ["clay", "peat"]), ("a", 30, ["clay", "loam", "sand"]))
}
YS = {name: X["dose"] + (X["soil"] == "clay") for name, X in XS.items()}


def datasets():
    return train(vn.MLP(hidden=3, epochs=3, bootstrap=True), XS, YS, per=vn.EACH)


def poisson(outputs, y):
    return jnp.exp(outputs[0]) * y[1] - outputs[0] * y[0]


def rate_and_its_logarithm(outputs):
    return jnp.stack([jnp.exp(outputs), outputs])


LOSS = vn.Loss(poisson, outputs=1, predict=rate_and_its_logarithm, name="claims")
CLAIMS = np.column_stack([np.arange(30) % 4, 1 + np.arange(30) % 3 / 2])


def claims():
    return train(vn.MLP(hidden=3, epochs=3, loss=LOSS), XS["a"], CLAIMS)


def make(folder):
    claims().save(Path(folder) / "claims.npz")
    release_2.custom().save(Path(folder) / "study.npz")
    ensemble = release_2.encoded().ensemble()
    calibrated = ensemble.calibrate(release_2.FRAME, release_2.NEW_Y, release_2.PER)
    calibrated.save(Path(folder) / "ensemble.npz")
    datasets().save(Path(folder) / "datasets.npz")
