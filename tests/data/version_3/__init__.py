"""The calls behind the kept files of format version 3."""

from pathlib import Path

from tests.data import release_2


def make(folder):
    release_2.custom().save(Path(folder) / "study.npz")
    ensemble = release_2.encoded().ensemble()
    calibrated = ensemble.calibrate(release_2.FRAME, release_2.NEW_Y, release_2.PER)
    calibrated.save(Path(folder) / "ensemble.npz")
