"""The data behind the kept files of format version 2, and the call that made them."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import make_scorer, mean_pinball_loss

import vmapnets as vn
from tests.networks import RESIDUAL


def rows():
    i = np.arange(48)
    frame = pd.DataFrame({"size": i * 37 % 64 / 8, "note": [None] * 48})
    return frame, np.c_[frame["size"] - 6, np.full(48, 2.5)]


FORECASTERS = {
    "counts": vn.MLP(hidden=3, activation="elu", loss="poisson", epochs=4, init_scale=0.5),
    "quantiles": vn.MLP(
        hidden=3,
        activation="sine",
        loss=vn.Quantiles([0.1, 0.5, 0.9]),
        epochs=4,
        init_scale=(2, 1),
        warmup=0.25,
    ),
}


def forecasts(study):
    method = "predict_quantiles" if study[0].mlp == FORECASTERS["quantiles"] else "predict"
    return getattr(study, method)(rows()[0][:4])


def shops():
    frame = rows()[0].assign(shop=[f"shop {i * 5 % 12}" for i in range(48)])
    return frame, frame["size"] + np.arange(48) % 12


def tuning(donor):
    """A call with a donor and a scorer of the user's."""
    scorer = make_scorer(mean_pinball_loss, greater_is_better=False, alpha=0.75)
    per = np.arange(48) % 2
    with pytest.warns(UserWarning, match="target means of init"):
        return vn.train(donor.mlp, *shops(), per=per, init=donor, metric=scorer, progress=False)


def make(folder):
    folder, (frame, y) = Path(folder), rows()
    mlps = vn.grid(hidden=3, lr=[0.01, 0.1], epochs=4, bootstrap=True)
    study = vn.train(mlps, frame, y, metric="neg_mean_squared_log_error", progress=False)
    study.save(folder / "study.npz")
    study[0].save(folder / "net.npz")
    expected = {"study": study.predict(frame[:4]).tolist()}
    for name, mlp in FORECASTERS.items():
        study = vn.train(mlp, frame, frame["size"].round(), progress=False)
        study.save(folder / f"{name}.npz")
        expected[name] = forecasts(study).tolist()
    models = study, study.ensemble(), study[0], mlp
    (folder / "models.pickle").write_bytes(pickle.dumps(models))
    mlps = vn.grid(hidden=3, epochs=4, numbers=["robust", "bins"], bins=3, categories="target")
    study = vn.train(mlps, *shops(), progress=False)
    study.save(folder / "encoded.npz")
    expected["encoded"] = study.predict(shops()[0][:4]).tolist()
    tuned = tuning(study[1])
    tuned.save(folder / "tuned.npz")
    (frame, y), per = shops(), np.arange(48) % 2
    expected["tuned"] = tuned.predict(frame[:4], per[:4]).tolist()
    calibrated = tuned.ensemble().calibrate(frame, y[::-1].to_numpy(), per)
    calibrated.save(folder / "calibrated.npz")
    expected["calibrated"] = np.array(calibrated.predict_interval(frame[:4], 0.8, per[:4])).tolist()
    study = vn.train(vn.MLP(network=RESIDUAL, epochs=4), frame, y, progress=False)
    study.save(folder / "network.npz")
    expected["network"] = study.predict(frame[:4]).tolist()
    (folder / "network.pickle").write_bytes(pickle.dumps(study))
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
