"""The calls behind the kept files of format version 3."""

from pathlib import Path

import numpy as np
import pandas as pd

import vmapnets as vn
from tests.data import release_2
from tests.support import train

# Each dataset lacks a level that the other has.
XS = {
    name: pd.DataFrame({"dose": np.sin(np.arange(rows)), "soil": np.resize(soils, rows)})
    for name, rows, soils in (("b", 24, ["clay", "peat"]), ("a", 30, ["clay", "loam", "sand"]))
}
YS = {name: X["dose"] + (X["soil"] == "clay") for name, X in XS.items()}


def datasets():
    return train(vn.MLP(hidden=3, epochs=3, bootstrap=True), XS, YS, per=vn.EACH)


def make(folder):
    release_2.custom().save(Path(folder) / "study.npz")
    ensemble = release_2.encoded().ensemble()
    calibrated = ensemble.calibrate(release_2.FRAME, release_2.NEW_Y, release_2.PER)
    calibrated.save(Path(folder) / "ensemble.npz")
    datasets().save(Path(folder) / "datasets.npz")
