"""The data behind the kept files of format version 2, and the call that made them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import vmapnets as vn


def rows():
    i = np.arange(48)
    frame = pd.DataFrame({"size": i * 37 % 64 / 8, "note": [None] * 48})
    return frame, np.c_[frame["size"] - 6, np.full(48, 2.5)]


def make(folder):
    folder, (frame, y) = Path(folder), rows()
    mlps = vn.grid(hidden=3, lr=[0.01, 0.1], epochs=4, bootstrap=True)
    study = vn.train(mlps, frame, y, metric="neg_mean_squared_log_error", progress=False)
    study.save(folder / "version_2_study.npz")
    study[0].save(folder / "version_2_net.npz")
    (folder / "version_2.json").write_text(json.dumps(study.predict(frame[:4]).tolist()) + "\n")
