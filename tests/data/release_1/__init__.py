"""The calls behind the kept checkpoint and pickles, which release 949a0ea made.

Like the files of `version_1`, whose rows they use, they are never made again.
"""

import json
import pickle
import warnings
from pathlib import Path

import numpy as np

import vmapnets as vn
from tests.data.version_1 import GAUSSIAN, plain, rows
from vmapnets.sklearn import EnsembleClassifier

MLPS = vn.grid(
    hidden=[(4,), (3, 2)],
    activation="tanh",
    lr=[0.003, 0.03],
    dropout=0.1,
    batch_size=8,
    epochs=8,
    patience=3,
)


def search(**more):
    """The call that the checkpoint belongs to."""
    frame, y, per, _ = rows()
    given = {"per": per, "cv": 2, "prune": vn.Halving(2, 2), "progress": False, "device": "cpu"}
    return vn.train(MLPS, frame, y, **given, **more)


def make_checkpoint(path):
    """Cut short in the second rung: it has pruned, waiting and half-trained members."""
    from vmapnets._engines.fused import trainer
    from vmapnets._run.local import Crew

    drain, advance, whole_round = Crew.drain, trainer.FusedTrainer.advance, trainer._ROUND
    rungs, rounds = [], []

    def short_round(self):
        advance(self)
        rounds.append(len(rungs))
        self.signals.stop[0] = rounds.count(2) == 10

    def drain_two(self, *arguments):
        rungs.append(None)
        drain(self, *arguments)
        if len(rungs) == 2:
            raise KeyboardInterrupt

    Crew.drain, trainer.FusedTrainer.advance, trainer._ROUND = drain_two, short_round, 1
    with warnings.catch_warnings(action="ignore"):
        search(checkpoint=path, threads=1)
    Crew.drain, trainer.FusedTrainer.advance, trainer._ROUND = drain, advance, whole_round


def make(folder):
    folder, (frame, y, per, weight) = Path(folder), rows()
    make_checkpoint(folder / "checkpoint.npz")
    study = search()
    things = {
        "study": study,
        "ensemble": study.ensemble(greedy=True),
        "net": vn.train(GAUSSIAN, frame, np.c_[frame["größe"] * 2, weight], progress=False)[0],
        "estimator": EnsembleClassifier(MLPS, cv=2, random_state=0).fit(
            frame.rename(columns=str), y
        ),
    }
    for name, thing in things.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(thing, 4))
    further = study.train_more(frame, y, epochs=2, per=per)
    spread = things["net"].predict_dist(frame[:6])
    expected = {
        "table": plain(study.table()),
        "history": {name: losses.tolist() for name, losses in study.history.items()},
        "study": study.predict_proba(frame[:6], per[:6]).tolist(),
        "study_further": further.predict_proba(frame[:6], per[:6]).tolist(),
        "ensemble": things["ensemble"].predict_proba(frame[:6], per[:6]).tolist(),
        "net": [spread.mean.tolist(), spread.std.tolist()],
        "estimator": things["estimator"].predict_proba(frame[:6].rename(columns=str)).tolist(),
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
