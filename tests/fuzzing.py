"""Edits the numbers in well-formed files, and uses what loads. It runs in a process of its own."""

import json
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

import vmapnets as vn
from tests.support import classification, contents, regression, rewrite, train

NUMBERS, Y = regression(40, 3)
X = pd.DataFrame(NUMBERS).assign(shop=[f"shop {i % 11}" for i in range(40)])
LABELS, KEYS = classification(40, 3)[1], np.arange(40) % 2
MLPS = vn.grid(hidden=[(3,), (20,)], epochs=3, batch_size=8, bootstrap=[False, True], patience=2)
MLPS += vn.grid(hidden=3, epochs=3, numbers=["robust", "bins"], bins=3, categories="target")
CALLS = [
    (Y, {"validation": (X[:9], Y[:9])}, {}),
    (LABELS, {"cv": 2, "prune": vn.Halving(1, 2)}, {"per": KEYS, "sample_weight": 1.0 + KEYS}),
    (np.c_[Y, -Y], {"per_target": True, "metric": "neg_max_error"}, {}),
]
WHOLE = [0, 1, 2, 3, 5, 39, 40, 41, 2**16 + 1, 2**31 - 1, 2**31, 2**32 - 1, 2**32 + 1, -1, -(2**31)]
REAL = [0.0, -1.0, 0.5, 1e-320, 1e38, 1e300, np.inf, -np.inf, np.nan]


def _numbers_in(node):
    """Each number of the header, as its container and its key."""
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(value, dict | list):
            yield from _numbers_in(value)
        elif isinstance(value, int | float):
            yield node, key


def _edit(rng, header, arrays):
    if rng.random() < 0.2:
        places = list(_numbers_in(header))
        node, key = places[rng.integers(len(places))]
        node[key] = (WHOLE + REAL)[rng.integers(len(WHOLE + REAL))]
        return f"{key}={node[key]}"
    name = rng.choice([name for name, array in arrays.items() if array.size])
    array, at = arrays[name].copy(), rng.integers(arrays[name].size)
    value = rng.choice(REAL if array.dtype.kind == "f" else WHOLE)
    if rng.random() < 0.3:  # and in a type that holds it
        array = array.astype(value.dtype)
    with np.errstate(all="ignore"):
        array.reshape(-1)[at if rng.random() < 0.7 else slice(None)] = value.astype(array.dtype)
    arrays[name] = array
    return f"{name}[{at}]={value}"


def _use(path, y, arguments, rows, engine):
    """The outcome. Any error but a ValueError or a MemoryError gets out."""
    try:
        loaded = vn.load(path)
    except ValueError as error:
        assert path.name in str(error)
        return "refused"
    per = rows.get("per")
    uses = [lambda: loaded.predict(X, per), lambda: repr(loaded)]
    if isinstance(loaded, vn.Study):
        uses += [
            loaded.summary,
            lambda: loaded.predict_held_out(X),
            lambda: loaded.ensemble(greedy=True).predict(X, per),
            lambda: loaded.train_more(X, y, epochs=1, progress=False, **rows).table(),
            lambda: loaded.train_more(X[1:], y[1:], epochs=1, progress=False).table(),
            lambda: train(MLPS, X, y, checkpoint=path, engine=engine, **arguments, **rows),
        ]
    for use in uses:
        with suppress(ValueError, MemoryError):
            use()
    return "used"


def fuzz(folder, seed, count, engine="fused"):
    """Prints each edit before it is tried, and at last how often each outcome came."""
    warnings.simplefilter("ignore")
    folder, rng, outcomes, files = Path(folder), np.random.default_rng(int(seed)), Counter(), []
    for number, (y, arguments, rows) in enumerate(CALLS):
        paths = [folder / f"{kind}{number}.npz" for kind in ("checkpoint", "ensemble")]
        train(MLPS, X, y, checkpoint=paths[0], **arguments, **rows).ensemble().save(paths[1])
        files += [(path, CALLS[number]) for path in (*[paths[0]] * 3, paths[1])]
    for _ in range(int(count)):
        original, call = files[rng.integers(len(files))]
        path, (header, arrays) = folder / "edited.npz", contents(original)
        if "checkpoint" in header and rng.random() < 0.5:  # as if it had been cut short
            arrays["progress.status"][:], header["checkpoint"]["rung"] = 0, 0
            arrays["progress.stale"][:] = 0
        print(
            original.name,
            _edit(rng, header, arrays),
            flush=True,
        )
        rewrite(path, header, arrays)
        outcomes[_use(path, *call, engine)] += 1
    print(json.dumps(outcomes))
