"""The data behind the kept files of format version 1, and the calls that made them.

The files stand for those that users hold, so they are never made again: a release that cannot
read them is at fault.
"""

import datetime
import json
from pathlib import Path

import numpy as np
import pandas as pd

import vmapnets as vn

GAUSSIAN = vn.MLP(hidden=(4, 3), activation="gelu", loss="gaussian", epochs=5, lr=0.02)


def rows():
    """X, labels, keys and weights, from exact arithmetic so that every machine has the same."""
    i = np.arange(96)
    size, noise = i * 37 % 64 / 8, i * 11 % 13 / 4
    frame = pd.DataFrame(
        {
            "größe": size + 1024,
            7: np.where(i % 7 == 3, np.nan, noise),
            "colour": np.array(["red", "green", "青"])[i * 5 % 3],
        }
    )
    y = np.array(["low", "μέσο", "高"])[np.digitize(size + noise, [4, 7])]
    per = np.array([datetime.date(2024, 2, 29), datetime.date(2025, 1, 1)])[i % 2]
    return frame, y, per, 1.0 + i % 3


def plain(table):
    """The columns of a table as JSON holds them."""
    return {
        name: column.tolist() if column.dtype.kind in "biuf" else list(map(str, column))
        for name, column in table.items()
    }


def make(folder):
    frame, y, per, weight = rows()
    shared = {"epochs": 6, "batch_size": 8, "lr": 0.03}
    mlps = [
        vn.MLP(hidden=4, activation="tanh", dropout=0.1, weight_decay=0.01, **shared),
        vn.MLP(hidden=(), optimizer="sgd", momentum=0.5, clip_norm=1, patience=None, **shared),
        vn.MLP(hidden=(3, 2), schedule="cosine", inputs=("colour", "größe"), seed=5, **shared),
        vn.MLP(hidden=2, activation="silu", bootstrap=True, patience=1, **shared),
    ]
    given = {"per": per, "sample_weight": weight, "progress": False}
    study = vn.train(mlps, frame, y, cv=2, prune=vn.Halving(3, 2), metric="f1_macro", **given)
    further, ensemble = study.train_more(frame, y, epochs=2, **given), study.ensemble(greedy=True)
    targets = np.c_[frame["größe"] * 2, weight]
    net = vn.train(GAUSSIAN, frame, targets, progress=False)[0]
    for name, thing in (("study", study), ("ensemble", ensemble), ("net", net)):
        thing.save(Path(folder) / f"{name}.npz")
    spread = net.predict_dist(frame[:6])
    expected = {
        "table": plain(study.table()),
        "study": study.predict_proba(frame[:6], per[:6]).tolist(),
        "study_further": further.predict_proba(frame[:6], per[:6]).tolist(),
        "epochs_run_further": further.table()["epochs_run"].tolist(),
        "ensemble": ensemble.predict_proba(frame[:6], per[:6]).tolist(),
        "net": [spread.mean.tolist(), spread.std.tolist()],
    }
    (Path(folder) / "expected.json").write_text(json.dumps(expected) + "\n")
