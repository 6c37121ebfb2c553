"""A pickle holds what a file does, so that it outlives the names inside the package."""

import enum
import pickle
import pickletools

import numpy as np
import optax
import pandas as pd
import pytest

import vmapnets as vn
from tests.data import release_2
from tests.support import ROOT, assert_same_members, regression, run_python, train

X, Y = regression(60)
MLPS = vn.grid(hidden=4, loss=vn.Quantiles([0.2, 0.8]), epochs=2, warmup=[0, 0.5])


class Colour(enum.Enum):
    RED, BLUE = 1, 2


def absolute(outputs, targets):
    return abs(outputs - targets).sum()


def copied(value):
    return pickle.loads(pickle.dumps(value))


def named_modules(value):
    found = [text for op, text, _ in pickletools.genops(pickle.dumps(value, 2)) if op.code == "c"]
    return {text.split()[0] for text in found if text.startswith("vmapnets")}


def test_a_pickle_names_only_public_paths():
    """The kept pickle has one of everything that a user can hold."""
    things = pickle.loads((ROOT / "tests/data/release_2/models.pickle").read_bytes())
    things["net"](things["net"].encode(release_2.FRAME))  # which caches its fast pass
    things["ensemble"].nets[0].predict(release_2.FRAME)
    for name, thing in things.items():
        assert {"vmapnets"} <= named_modules(thing) <= {"vmapnets", "vmapnets.sklearn"}, name


def test_a_new_process_finds_the_paths_of_older_pickles():
    code = "import pickle, sys; print(type(pickle.load(open(sys.argv[1], 'rb'))))"
    for path in ("release_1/study.pickle", "release_2/protocol_0.pickle"):
        assert run_python(code, ROOT / "tests/data" / path).stdout.startswith("<class 'vmapnets.")


def test_a_pickle_of_a_newer_format_says_so():
    net = train(MLPS, X, Y)[0]
    header, arrays = net.__getstate__()
    with pytest.raises(ValueError, match="The pickle has format version 99.*upgrade vmapnets"):
        net.__setstate__((header | {"version": 99}, arrays))


def test_labels_that_no_file_takes_are_pickled():
    per = [Colour.RED, Colour.BLUE] * 30
    study = train(MLPS, X, Y, per=per)
    for model in (study, study.best()):
        np.testing.assert_array_equal(copied(model).predict(X, per), model.predict(X, per))


def test_a_study_keeps_its_functions_and_how_it_ran():
    study = train(vn.MLP(hidden=4, loss=absolute, optimizer=optax.lion, epochs=1), X, Y)
    assert_same_members(*(s.train_more(X, Y, epochs=1) for s in (study, copied(study))))
    study = train(MLPS, X, Y, engine="stacked")
    assert set(copied(study).train_more(X, Y, epochs=1).table()["engine"]) == {"stacked"}


def test_parts_of_a_study_are_pickled_as_they_are():
    study = train(MLPS, X, Y, cv=2)
    for part in (study[:0], study[::-1], study[[1, 1, 2]]):
        pd.testing.assert_frame_equal(copied(part).table(), part.table())
        np.testing.assert_array_equal(copied(part).predict_quantiles(X), part.predict_quantiles(X))
