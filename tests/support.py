"""Small data sets, and helpers that many tests share."""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import vmapnets as vn
from vmapnets._engines.contract import Request
from vmapnets._engines.table import ENGINES

ROOT = Path(__file__).parents[1]


def train(mlps, X, y, **arguments):
    return vn.train(mlps, X, y, **({"progress": False, "device": "cpu"} | arguments))


def has_gpu(*engines):
    request = Request("gpu", math.inf, by_name=True)
    return any(ENGINES[name].devices(request).devices for name in engines or ENGINES)


def regression(rows=120, columns=4, targets=None, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns))
    y = np.sin(X @ rng.normal(size=(columns, targets or 1)) / np.sqrt(columns)) * 3 + 5
    y += 0.1 * rng.normal(size=y.shape)
    return X * 2 + 1, y if targets else y[:, 0]


def classification(rows=120, columns=4, classes=3, seed=0):
    X, scores = regression(rows, columns, classes, seed)
    return X, np.array([f"class {c}" for c in scores.argmax(axis=1)])


def flat(net):
    if net.mlp.network:
        from jax.flatten_util import ravel_pytree

        return np.asarray(ravel_pytree(net.params)[0])
    return np.concatenate([part.ravel() for layer in net.params for part in layer])


def assert_same_members(a, b, tolerance=0.0):
    """The same weights, histories and ends; bit for bit unless a tolerance is given."""
    close = {"rtol": tolerance, "atol": tolerance}
    assert len(a) == len(b)
    for column in ("status", "epochs_run", "best_epoch"):
        assert a.table()[column].tolist() == b.table()[column].tolist()
    for one, other in zip(a, b, strict=True):
        np.testing.assert_allclose(flat(one), flat(other), **close)
    for name in a.history:
        epochs = a.table()["epochs_run"].max()
        np.testing.assert_allclose(
            a.history[name][:, :epochs], b.history[name][:, :epochs], **close
        )


def run_python(code, *arguments, through=(), **environment):
    """Run `code` in a new process that can import this checkout, and return what it did."""
    result = subprocess.run(
        [*through, sys.executable, "-c", code, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def onnx_session(path):
    """Open an ONNX file, or skip the test: ONNX Runtime comes late for a new Python."""
    import pytest

    return pytest.importorskip("onnxruntime").InferenceSession(path)


def contents(path):
    with np.load(path, allow_pickle=False) as file:
        arrays = dict(file)
    return json.loads(arrays.pop("header").tobytes()), arrays


def stored(study):
    """The arrays of a study's file, which show what it holds under names that do not change."""
    with tempfile.TemporaryDirectory() as folder:
        study.save(path := Path(folder) / "study.npz")
        return contents(path)[1]


def name_of(value):
    """Name a test's case without a function's address, which differs between workers."""
    return getattr(value, "__name__", str(value))


@contextmanager
def heard():
    """Yield a list that has the texts of the warnings, once the block has ended."""
    texts = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield texts
    texts += [str(each.message) for each in caught]


@contextmanager
def jax_programs():
    """Yield a list that grows with each program that JAX lowers, even one that its cache holds."""
    import jax

    def note(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            programs.append(details)

    programs = []
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield programs
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def rewrite(path, header, arrays):
    np.savez(path, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)


def examples(markdown):
    """Return each block of Python, with the output that is shown after it or else ""."""
    return re.findall(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", markdown, re.S | re.M)


def follow_the_manual(folder, *files):
    """Apply the changes that docs/extending.md shows to these files, in a copy of the package."""
    page = (ROOT / "docs" / "extending.md").read_text("utf-8")
    changes = dict(re.findall(r"^```diff\n--- (\S+)\n(.*?)^```", page, re.S | re.M))
    for name in files:
        path = folder / "vmapnets" / name
        for hunk in changes[name].split("@@\n")[1:]:
            lines, text = hunk.splitlines(keepends=True), path.read_text("utf-8")
            old, new = ("".join(n[1:] or n for n in lines if n[0] != sign) for sign in "+-")
            assert text.count(old) == 1
            path.write_text(text.replace(old, new), "utf-8")
