"""The calls behind the kept files, checkpoints and pickles of release 5993300.

That release made them, and they are never made again. The checkpoint with custom functions holds
digests of the code below, so the functions must stay as they are.
"""

import json
import pickle
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from sklearn.metrics import make_scorer, mean_pinball_loss

import vmapnets as vn
from tests.data.version_1 import plain
from vmapnets.sklearn import EnsembleClassifier, EnsembleRegressor

_ROW = np.arange(72)
FRAME = pd.DataFrame(
    {
        "size": np.where(_ROW % 11 == 3, np.nan, _ROW * 37 % 64 / 8),
        "age": _ROW * 29 % 17 + 0.5,
        "shop": [f"shop {i * 5 % 12}" for i in _ROW],
        "open": np.where(_ROW % 3, "yes", "no"),
    }
)
Y = (FRAME["age"] / 4 + _ROW * 5 % 12 / 3 + _ROW * 7 % 5 / 5).to_numpy()
LABELS = np.array(["low", "middle", "high"])[np.digitize(Y, [3.5, 5.2])]
PER, WEIGHT = np.where(_ROW < 36, "north", "south"), 1.0 + _ROW % 3
NEW_Y = Y + np.sin(_ROW)  # for calibration
NUMBERS = FRAME[["age"]]
RUN = {"progress": False, "device": "cpu"}

ENCODED = vn.grid(
    hidden=3,
    loss="gaussian",
    lr=[0.003, 0.03],
    numbers=["robust", "bins"],
    bins=3,
    categories="target",
    batch_size=8,
    epochs=6,
)


def layer_init(key, inputs, outputs):
    return {"W": jax.random.normal(key, (inputs, outputs)), "gain": jnp.ones(outputs)}


def layer(params, x, key):
    return jnp.tanh(x @ params["W"]) * params["gain"]


def log_cosh(outputs, targets):
    return jnp.log(jnp.cosh(outputs - targets)).sum()


def nesterov(rate):
    return optax.sgd(rate, momentum=0.5, nesterov=True)


def equinox_layer(inputs, outputs, key):
    import equinox as eqx

    return eqx.nn.Linear(inputs, outputs, key=key)


def flax_layer(inputs, outputs, rngs):
    from flax import nnx

    return nnx.Linear(inputs, outputs, rngs=rngs)


NETWORK = vn.Network(layer_init, layer)
SCORER = make_scorer(mean_pinball_loss, greater_is_better=False, alpha=0.75)
FUNCTIONS = [NETWORK, log_cosh, nesterov, SCORER]
CUSTOM = vn.MLP(network=NETWORK, loss=log_cosh, optimizer=nesterov, lr=0.05, epochs=4)
# Two losses of one name, which a file tells apart by their code.
LAMBDAS = [lambda o, t: jnp.abs(o - t).sum(), lambda o, t: ((o - t) ** 4).sum()]


def encoded(**more):
    given = {"per": PER, "sample_weight": WEIGHT, "cv": 2, "validation": 0.25}
    return vn.train(ENCODED, FRAME, Y, prune=vn.Halving(2, 2), **given | RUN | more)


def classifier(**more):
    mlps = vn.grid(hidden=3, lr=0.05, epochs=6, seed=range(2))
    return vn.train(mlps, FRAME, LABELS, metric="balanced_accuracy", **RUN | more)


def custom(**more):
    return vn.train(CUSTOM, NUMBERS, Y, metric=SCORER, **RUN | more)


def tuned(net, **more):
    return vn.train(replace(net.mlp, seed=5), FRAME, LABELS, init=net, **RUN | more)


def estimators():
    mlps = vn.grid(hidden=3, epochs=4, lr=0.03, numbers=["standard", "bins"], bins=3)
    regressor = EnsembleRegressor(mlps, cv=2, random_state=0)
    return regressor.fit(FRAME, Y), EnsembleClassifier(mlps, cv=2, random_state=0).fit(
        FRAME, LABELS
    )


def interrupt_at(epoch):
    def callback(study):
        if study.table()["epochs_run"].max() >= epoch:
            raise KeyboardInterrupt

    return callback


def versions():
    """Return the versions of Python and JAX, on which the digests of functions depend."""
    return [*sys.version_info[:2], jax.__version__]


def make(folder):
    warnings.simplefilter("ignore")
    folder, rows, per = Path(folder), FRAME[30:42], PER[30:42]
    study, classes, own = encoded(), classifier(), custom()
    ensemble = study.ensemble(greedy=True).calibrate(FRAME, NEW_Y, PER)
    tempered = classes.ensemble().calibrate(FRAME, np.roll(LABELS, 1))
    namesakes = vn.train(vn.grid(hidden=(), loss=LAMBDAS, epochs=2), NUMBERS, Y, **RUN)
    models = {
        "study": study,
        "ensemble": ensemble,
        "net": study[0],
        "tempered": tempered,
        "custom": own,
        "custom_net": own[0],
        "tuned": tuned(classes[0]),
    }
    for name, model in (models | {"namesakes": namesakes}).items():
        model.save(folder / f"{name}.npz")
    encoded(checkpoint=folder / "checkpoint.npz", callback=interrupt_at(3))
    custom(checkpoint=folder / "custom_checkpoint.npz", callback=interrupt_at(2))
    tuned(classes[0], checkpoint=folder / "tuned_checkpoint.npz", callback=interrupt_at(2))
    classes[0].save(folder / "donor.npz")

    by_name = vn.load(folder / "custom.npz")
    regressor, labeller = estimators()
    others = {
        "by_name": by_name,
        "regressor": regressor,
        "classifier": labeller,
        "mlps": [ENCODED[3], CUSTOM, vn.MLP(loss=vn.Quantiles([0.1, 0.9])), by_name[0].mlp],
        "modules": [vn.Network.equinox(equinox_layer), vn.Network.flax(flax_layer)],
        "arguments": [vn.Halving(2, 2), vn.last(0.25)],
        "distribution": ensemble.predict_dist(rows, per),
        "scaling": study[0].scaling,
        "plan": vn.plan(ENCODED, FRAME, Y, device="cpu", threads=1),
        "functions": [vn.train, vn.plan, vn.load, vn.concat, vn.grid, vn.sample, vn.last],
    }
    (folder / "models.pickle").write_bytes(pickle.dumps(models | others, 4))
    (folder / "protocol_0.pickle").write_bytes(pickle.dumps(study[0], 0))

    same_rows = {"per": PER, "sample_weight": WEIGHT, "epochs": 2}
    expected = {
        "versions": versions(),
        "table": plain(study.table()),
        "study": study.predict(rows, per),
        "study_further": study.train_more(FRAME, Y, **same_rows).predict(rows, per),
        "ensemble": ensemble.predict_interval(rows, 0.8, per),
        "net": study[0].predict(rows),
        "tempered": tempered.predict_proba(rows),
        "custom_table": plain(own.table()),
        "custom": own.predict(NUMBERS[:6]),
        "custom_further": own.train_more(NUMBERS, Y, epochs=2).predict(NUMBERS[:6]),
        "namesakes_further": namesakes.train_more(NUMBERS, Y, epochs=2).predict(NUMBERS[:6]),
        "tuned_table": plain(models["tuned"].table()),
        "tuned": models["tuned"].predict_proba(rows),
        "regressor": regressor.predict(rows),
        "classifier": labeller.predict_proba(rows),
        "plan": repr(others["plan"]),
    }
    text = json.dumps(expected, default=np.ndarray.tolist)
    (folder / "expected.json").write_text(text + "\n")
