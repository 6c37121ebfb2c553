"""Whatever is saved comes back whole, and whatever else is opened gives a clear error."""

import datetime
import decimal
import enum
import errno
import io
import os
import pickle
import tracemalloc
import uuid
import zipfile
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

import vmapnets as vn
from tests.support import (
    assert_same_members,
    classification,
    contents,
    regression,
    rewrite,
    run_python,
    train,
)

X, Y = regression(60, 3)
LABELS = classification(60, 3)[1]
TWO = regression(60, 3, targets=2)[1]
KEYS = np.array(["a", "b", "c"])[np.arange(60) % 3]
MLPS = vn.grid(hidden=[(), (5, 3)], lr=0.02, epochs=4, seed=[0, 1])
BAD_FILE = "cut short or corrupt|not a vmapnets file"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.npz"


@pytest.fixture(scope="module")
def study():
    return train(MLPS, X, Y, validation=(X[:9], Y[:9]))


def reloaded(thing, path):
    thing.save(path)
    return vn.load(path)


CALLS = {
    "plain": (MLPS, Y, {}),
    "classes": (MLPS, LABELS, {"metric": "f1_macro"}),
    "multilabel": (MLPS, TWO > 5, {}),
    "cv": (MLPS, TWO, {"cv": 3, "sample_weight": np.arange(60.0)}),
    "per": (MLPS, Y, {"per": KEYS}),
    "paired": (dict(zip("abc", MLPS, strict=False)), Y, {"per": KEYS}),
    "per_target": (MLPS, TWO, {"per_target": True, "standardize": False}),
    "pruned": (MLPS, Y, {"prune": vn.Halving(1, 2)}),
    "weights only": (MLPS, Y, {"keep": "weights"}),
    "gaussian": (vn.grid(hidden=4, loss="gaussian", epochs=[0, 3], inputs=(2, 0)), Y, {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_study_its_ensemble_and_its_nets_come_back_whole(name, path):
    mlps, y, arguments = CALLS[name]
    saved, per = train(mlps, X, y, **arguments), arguments.get("per")
    loaded = reloaded(saved, path)
    assert type(loaded) is vn.Study and repr(loaded) == repr(saved)
    assert_same_members(loaded, saved)
    pd.testing.assert_frame_equal(loaded.table(), saved.table(), check_exact=True)
    pd.testing.assert_frame_equal(loaded.summary(), saved.summary(), check_exact=True)
    np.testing.assert_array_equal(loaded.predict(X, per), saved.predict(X, per), strict=True)
    assert [net.mlp for net in loaded] == [net.mlp for net in saved]

    greedy = saved.ensemble(greedy=True)
    for ensemble in (loaded.ensemble(greedy=True), reloaded(greedy, path)):
        assert type(ensemble) is vn.Ensemble
        np.testing.assert_array_equal(ensemble.weights, greedy.weights)
        np.testing.assert_array_equal(ensemble.predict(X, per), greedy.predict(X, per), strict=True)

    net = reloaded(saved[-1], path)
    assert type(net) is vn.Net and net.mlp == saved[-1].mlp
    assert net.input_names == saved[-1].input_names
    np.testing.assert_array_equal(net.predict(X), saved[-1].predict(X), strict=True)
    np.testing.assert_array_equal(net(X[0]), saved[-1](X[0]))


def test_held_out_predictions_and_refit_need_only_the_file(path):
    saved = train(MLPS, X, Y, cv=3)
    loaded = reloaded(saved, path)
    np.testing.assert_array_equal(loaded.predict_held_out(X), saved.predict_held_out(X))
    np.testing.assert_array_equal(loaded.refit(X, Y).predict(X), saved.refit(X, Y).predict(X))


@pytest.mark.parametrize("members", [slice(0), slice(1, 3), [3, 0, 0]])
def test_part_of_a_study_comes_back(study, path, members):
    pd.testing.assert_frame_equal(reloaded(study[members], path).table(), study[members].table())


def test_scores_alone_and_failed_members_come_back(path):
    mlps = vn.grid(hidden=4, optimizer="sgd", lr=[0.01, 1e30], epochs=3)
    with pytest.warns(UserWarning, match="diverged"):
        saved = train(mlps, X, Y)
    assert np.isnan(reloaded(saved, path).predict(X)).all(axis=1).tolist() == [False, True]
    assert np.isnan(reloaded(saved[1], path).predict(X)).all()
    scores = train(MLPS, X, Y, keep="scores")
    pd.testing.assert_frame_equal(reloaded(scores, path).table(), scores.table())
    with pytest.raises(ValueError, match="keep='scores'"):
        vn.load(path).predict(X)


BERLIN = ZoneInfo("Europe/Berlin")
PAIRS = {
    "scripts": pd.Index(["日本語 🙂", "ελληνικά עברית"]),
    "awkward text": pd.Index(["", 'a"\\\n\x00<b>'], object),
    "integers": pd.Index([-1, 7]),
    "large integers": pd.Index(np.array([2**63 + 1, 2**63 + 2], np.uint64)),
    "small integers": pd.Index(np.array([1, 5], np.int8)),
    "floats": pd.Index([0.1, 2.0]),
    "booleans": pd.Index([False, True]),
    "mixed": pd.Index([1, "1"], object),
    "bytes": pd.Index([b"\x00\xff", b"b"]),
    "tuples": pd.Index([("a", 1), ("b", (2.5, None))], tupleize_cols=False),
    "timestamps": pd.to_datetime(["2020-01-01 00:00:00.000000001", "2021-06-01 00:00:00.0"]),
    "zoned timestamps": pd.to_datetime(["2020-01-01", "2021-06-01"]).tz_localize(BERLIN),
    "timedeltas": pd.to_timedelta([1, 36], unit="h"),
    "periods": pd.period_range("2020-01", periods=2, freq="M"),
    "intervals": pd.interval_range(0.0, 1.0, 2),
    "dates": pd.Index([datetime.date(1, 1, 1), datetime.date(2024, 2, 29)]),
    "datetimes": pd.Index([datetime.datetime(2020, m, 1, tzinfo=BERLIN) for m in (1, 7)], object),
    "times": pd.Index([datetime.time(1, 2), datetime.time(23, 59, 1, 5)]),
    "durations": pd.Index([datetime.timedelta(-1, 5), datetime.timedelta(0, 0, 1)], object),
    "decimals": pd.Index([decimal.Decimal("0.10"), decimal.Decimal("2")]),
    "uuids": pd.Index([uuid.UUID(int=1), uuid.UUID(int=2)]),
}


def spelled(values):
    return [repr(value) for value in values]


@pytest.mark.filterwarnings("ignore:.* has both '1' and 1")
@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.filterwarnings("ignore:Dtype inference on a pandas object")  # in this test, pandas 2
def test_labels_keys_names_and_categories_keep_their_types(name, path):
    pair, row = PAIRS[name], np.arange(60)
    frame = pd.DataFrame({0: X[:, 0], 1: pd.Categorical.from_codes(row // 4 % 2, pair)})
    frame.columns = pair
    y, per = pd.Series(pair[row % 2]), pd.Series(pair[row // 2 % 2])
    saved = train(vn.MLP(hidden=3, epochs=2), frame, y, per=per, task="classification")
    loaded = reloaded(saved, path)
    assert loaded.classes.dtype == saved.classes.dtype
    assert spelled(loaded.classes) == spelled(saved.classes)
    assert spelled(loaded.table()["key"]) == spelled(saved.table()["key"])
    assert spelled(loaded[0].input_names) == spelled(saved[0].input_names)
    reordered = frame.iloc[:, ::-1]
    expected = saved.predict_proba(frame, per)
    np.testing.assert_array_equal(loaded.predict_proba(reordered, per), expected)
    best = reloaded(saved.best(), path)
    assert spelled(best.predict(reordered, per)) == spelled(saved.best().predict(frame, per))


def test_target_names_come_back(path):
    y = pd.DataFrame(TWO, columns=["höhe", 7])
    loaded = reloaded(train(MLPS[0], X, y, per_target=True), path)
    assert loaded.table()["target"].tolist() == ["höhe", 7]


@pytest.mark.parametrize("labels", [list(enum.Enum("Colour", "RED BLUE")), [int, str]])
def test_labels_that_a_file_cannot_hold_are_refused(labels, path):
    net = train(MLPS[0], X, np.array(labels * 30, object))[0]
    with pytest.raises(TypeError, match="ordinary types"):
        net.save(path)
    assert not list(path.parent.iterdir())


def quartic(outputs, targets):
    return ((outputs - targets) ** 4).sum()


def test_a_users_function_is_saved_by_name(path):
    mlps = vn.grid(hidden=(), loss=[quartic, "mse"], epochs=2, patience=None)
    saved = train(mlps, X, Y)
    loaded = reloaded(reloaded(saved, path), path)
    np.testing.assert_array_equal(loaded.predict(X), saved.predict(X))
    assert "quartic" in repr(loaded[0].mlp)
    with pytest.raises(ValueError, match="'quartic' was saved by name"):
        loaded.train_more(X, Y, epochs=1)
    more = [s[1:].train_more(X, Y, epochs=1, progress=False) for s in (loaded, saved)]
    assert_same_members(*more)


def test_seeded_damage_gives_an_error_or_the_right_contents(study, path):
    study.save(path)
    whole, (header, arrays) = path.read_bytes(), contents(path)
    directory, rng, refused = whole.index(b"PK\x01\x02"), np.random.default_rng(0), 0
    for trial in range(300):
        damaged = bytearray(whole)
        at = int(rng.integers(directory * (trial % 2), len(whole)))
        match trial % 5:
            case 0:
                del damaged[at:]
            case 1:
                del damaged[at : at + 7]
            case 2:
                damaged[at : at + 32] = rng.bytes(32)
            case _:
                damaged[at] ^= 1 << int(rng.integers(8))
        path.write_bytes(damaged)
        try:
            loaded = vn.load(path)
        except ValueError as error:
            assert error.args[0].startswith(repr(str(path)))
            refused += 1
        else:
            loaded.save(path)
            np.testing.assert_equal(contents(path), (header, arrays))
    assert refused > 150


def test_no_array_may_be_absent(study, path):
    study.save(path)
    header, arrays = contents(path)
    for absent in arrays:
        rewrite(path, header, {name: a for name, a in arrays.items() if name != absent})
        with pytest.raises(ValueError, match="corrupt"):
            vn.load(path)


@pytest.mark.parametrize(
    "name",
    [
        "weights.lengths",
        "moments.lengths",
        "members.split",
        "members.settings",
        "progress.epoch",
        "progress.status",
        "splits.count",
        "inputs.source",
        "inputs.level",
        "settings.hidden",
    ],
)
def test_numbers_that_do_not_fit_together_are_refused(study, path, name):
    study.save(path)
    header, arrays = contents(path)
    arrays[name].reshape(-1)[-1] = 2**31 - 1
    rewrite(path, header, arrays)
    with pytest.raises(ValueError, match="not consistent"):
        vn.load(path)


def test_splits_that_name_other_rows_never_reach_an_engine(study, path):
    study.save(path)
    header, arrays = contents(path)
    arrays["splits.rows"][0] = 10**9
    rewrite(path, header, arrays)
    with pytest.raises(ValueError, match="rows that the data does not have"):
        vn.load(path).train_more(X, Y, epochs=1)


@pytest.mark.parametrize("claim", ["shape", "entry", "compressed", "hidden", "targets"])
def test_absurd_sizes_are_refused_before_allocating(study, path, claim):
    study.save(path)
    header, arrays = contents(path)
    if claim == "hidden":
        header["settings"]["hidden"][1] = ["tuple", 10**6, 10**6]
    if claim == "targets":
        header["target_count"] = 10**12
    if claim in ("hidden", "targets"):
        rewrite(path, header, arrays)
    else:
        del arrays["weights"]
        rewrite(path, header, arrays)
        start = io.BytesIO()
        count = 2**22 if claim == "compressed" else 2**38
        np.lib.format.write_array_header_1_0(
            start, {"descr": "<f4", "fortran_order": False, "shape": (count,)}
        )
        with zipfile.ZipFile(path, "a") as archive:
            if claim == "compressed":
                content = start.getvalue() + bytes(4 * count)
                archive.writestr("weights.npy", content, zipfile.ZIP_DEFLATED)
            else:
                archive.writestr("weights.npy", start.getvalue())
            if claim == "entry":
                archive.getinfo("weights.npy").file_size += 4 * count
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="corrupt"):
            vn.load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_foreign_files_are_named_as_such(path):
    for content in (b"", b"a,b\n1,2\n", pickle.dumps([1])):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a vmapnets file"):
            vn.load(path)
    np.savez(path, weights=np.zeros(3))
    with pytest.raises(ValueError, match="not a vmapnets file"):
        vn.load(path)
    rewrite(path, {"format": "other", "version": 1}, {})
    with pytest.raises(ValueError, match="not a vmapnets file"):
        vn.load(path)
    with pytest.raises(FileNotFoundError):
        vn.load(path.with_name("absent.npz"))


def test_a_newer_file_asks_for_an_upgrade(study, path):
    study.save(path)
    header, arrays = contents(path)
    rewrite(path, header | {"version": 99}, arrays)
    with pytest.raises(ValueError, match="version 99.*upgrade"):
        vn.load(path)


class MakesFolder:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


@pytest.mark.parametrize("name", ["header", "weights", "extra"])
def test_pickled_content_is_never_run(study, path, name):
    study.save(path)
    with np.load(path) as file:
        arrays = dict(file)
    np.savez(path, **arrays | {name: np.array([MakesFolder(path.parent / "ran")])})
    with pytest.raises(ValueError, match=BAD_FILE):
        vn.load(path)
    assert not (path.parent / "ran").exists()


@pytest.mark.parametrize("room", [0, 100, 5000, 15_000])
# NumPy 2.0 leaves its archive open after an error, to complain when it is collected.
@pytest.mark.filterwarnings("ignore:Exception ignored in.*ZipFile")
@pytest.mark.posix
def test_a_full_disk_leaves_the_earlier_file(study, path, room):
    import resource

    study[0].save(path)
    before = path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            study.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["no suffix", "[a].npz", "長" * 83 + ".npz"])
def test_the_file_has_exactly_the_name_given(study, tmp_path, name):
    assert len(reloaded(study, str(tmp_path / name))) == len(study)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.posix
def test_saving_follows_a_link_and_keeps_permissions(study, path):
    study[0].save(path)
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    study.save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert type(vn.load(path)) is vn.Study


def test_only_a_file_in_a_folder_that_exists_is_written(study, tmp_path):
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        study.save(tmp_path / "absent" / "saved.npz")
    with pytest.raises(OSError, match="not a file"):
        study.save(tmp_path)


@pytest.mark.posix
def test_a_pipe_is_not_replaced(study, path):
    os.mkfifo(path)
    with pytest.raises(OSError, match="not a file"):
        study.save(path)


def test_loading_and_predicting_import_neither_jax_nor_numba(study, tmp_path):
    for name, thing in (("study", study), ("ensemble", study.best()), ("net", study[3])):
        thing.save(tmp_path / name)
    code = """
import os, sys
import numpy as np
import vmapnets as vn

os.chdir(sys.argv[1])
study, ensemble, net = map(vn.load, ("study", "ensemble", "net"))
X = np.ones((2, 3))
study.predict(X), study.best().predict(X), ensemble.predict_dist(X), net.predict(X), net(X[0])
study.table(), study.summary()
print(sorted({"jax", "jaxlib", "numba", "optax"} & set(sys.modules)))
"""
    assert run_python(code, tmp_path).stdout.strip() == "[]"
