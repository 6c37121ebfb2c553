"""`to_jax` and `to_onnx` against `predict`, and gradients against finite differences."""

import pickle

import jax
import numpy as np
import onnx
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_diabetes

import vmapnets as vn
from tests.data import release_2
from tests.networks import GRU, RESIDUAL
from tests.oracle import ACTIVATIONS
from tests.support import ROOT, classification, onnx_session, regression, run_python, train

X, Y = regression()
QUANTILES = vn.Quantiles([0.1, 0.4, 0.9])


def patients():
    """Real measurements, with text, codes, gaps and a time stamp. The new rows have new levels."""
    frame, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    frame["sex"] = frame["sex"].map({1: "f", 2: "männlich"})
    frame["age"] = (frame["age"] // 4).map("group {:.0f}".format)
    frame["s4"] = frame["s4"].round() * 0.1
    frame["seen"] = 1e9 + frame["s5"]
    frame["site"], frame["is_heavy"] = 7.0, frame["bmi"] > 30
    frame = frame.mask(np.random.default_rng(0).random(frame.shape) < [0.1, 0.1, 0.1, *[0] * 10])
    frame.loc[300::7, ["age", "sex", "s4", "site"]] = "infant", "x", 5.0, 8.0
    frame.loc[301::9, ["s4", "seen", "bp"]] = np.nan
    frame = frame.astype({"s4": "category"})
    return frame[:300], y[:300], frame[300:], y[300:]


OLD, OLD_Y, NEW, NEW_Y = patients()


def fed(session, rows):
    if isinstance(rows, np.ndarray):
        return {"X": rows}
    kinds = {"tensor(string)": object, "tensor(double)": float}
    return {port.name: rows[port.name].to_numpy(kinds[port.type]) for port in session.get_inputs()}


def through_onnx(model, rows, path, level=None):
    model.to_onnx(path, level)
    onnx.checker.check_model(str(path), full_check=True)
    session = onnx_session(path)
    names = [port.name for port in session.get_outputs()]
    assert not any(map(len, session.run(None, fed(session, rows[:0]))))
    return dict(zip(names, session.run(None, fed(session, rows)), strict=True))


def assert_close(found, expected):
    assert np.shape(found) == expected.shape
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5 * expected.std())


def assert_exports_match(model, rows, folder):
    expected = model.predict(rows) if model.classes is None else model.predict_proba(rows)
    assert_close(model.to_jax()(model.encode(rows)), expected)
    found = through_onnx(model, rows, folder / "model.onnx")
    if model.classes is None:
        assert_close(found["prediction"], expected)
    else:
        np.testing.assert_array_equal(found["prediction"], model.predict(rows))
        assert_close(found["probabilities"], expected)
    if "std" in found:
        assert_close(found["std"], model.predict_dist(rows).std)
    if "quantiles" in found:
        assert_close(found["quantiles"], model.predict_quantiles(rows))
    return list(found)


@pytest.mark.parametrize(
    ("loss", "more"),
    [
        (["mse", "mae", "huber"], []),
        ("gaussian", ["std"]),
        (["poisson", "mse"], ["std"]),
        (QUANTILES, ["quantiles"]),
    ],
)
@pytest.mark.parametrize("form", ["flat", "several", "per_target"])
def test_values_of_every_loss_and_encoding(loss, more, form, tmp_path):
    fields = {"numbers": ["standard", "robust", "bins"], "categories": ["one_hot", "target"]}
    y = OLD_Y if form == "flat" else np.c_[OLD_Y, OLD["s1"] / 1000, np.full(300, 2.0)]
    mlps = vn.grid(hidden=5, loss=loss, lr=0.03, epochs=3, **fields)
    study = train(mlps, OLD, y, per_target=form == "per_target")
    assert assert_exports_match(study.ensemble(), NEW, tmp_path) == ["prediction", *more]


def assert_intervals_match(model, rows, level, folder):
    found = through_onnx(model, rows, folder / "model.onnx", level)
    assert list(found)[-2:] == ["low", "high"]
    for name, expected in zip(("low", "high"), model.predict_interval(rows, level), strict=True):
        assert_close(found[name], expected)


@pytest.mark.parametrize(
    "loss",
    [
        "mse",
        "mae",
        "huber",
        "gaussian",
        "poisson",
        QUANTILES,
        vn.Quantiles(0.3),
        ["gaussian", "mse"],
    ],
    ids=str,
)
@pytest.mark.parametrize("form", ["flat", "several", "per_target"])
def test_the_intervals_of_every_loss(loss, form, tmp_path):
    def targets(rows, y):  # Some bounds of the second are below zero, and the third is constant.
        return y if form == "flat" else np.c_[y, (rows["s1"] / 200) ** 6, np.full(len(y), 2.0)]

    mlps = vn.grid(hidden=5, loss=loss, lr=0.03, epochs=5, seed=range(2))
    study = train(mlps, OLD, targets(OLD, OLD_Y), per_target=form == "per_target")
    for level in (0.2, 0.9):  # The first narrows a band of quantiles.
        model = study.ensemble().calibrate(NEW, targets(NEW, NEW_Y))
        assert_intervals_match(model, NEW, level, tmp_path)


def test_the_intervals_of_one_key_and_of_an_earlier_release(tmp_path):
    model = vn.load(ROOT / "tests/data/release_2/ensemble.npz")
    for key in model.keys:
        assert_intervals_match(model[key], release_2.FRAME, 0.7, tmp_path)


def test_a_level_that_predict_interval_refuses_writes_no_file(tmp_path):
    study, (x, labels) = train(vn.MLP(hidden=(), epochs=1), X, Y), classification()
    few = study.best().calibrate(*regression(12, seed=1))
    classes = train(vn.MLP(hidden=(), epochs=1), x, labels).best().calibrate(x + 1, labels)
    for model, level, message in [
        (study[0], 0.9, "needs a calibrated Ensemble"),
        (study.best(), 0.9, "needs a calibrated Ensemble"),
        (few, 0.95, "needs at least 19 rows to calibrate on, and there were as few as 12"),
        (few, 90, "such as 0.9 for 90%"),
        (classes, 0.9, "For classes, use predict_proba"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.to_onnx(tmp_path / "model.onnx", level=level)
    assert not list(tmp_path.iterdir())
    assert list(through_onnx(few, X, tmp_path / "model.onnx")) == ["prediction"]


def test_every_activation_and_depth_on_an_array_with_folds_and_shares(tmp_path):
    mlps = vn.grid(hidden=[(), (4, 3)], activation=list(ACTIVATIONS), lr=0.03, epochs=3)
    study = train(mlps, X, Y + 1e3, cv=2)
    for model in (study.ensemble(), study.ensemble(greedy=True), study[-1]):
        assert_exports_match(model, X, tmp_path)


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("form", ["text", "booleans", "labels", "per_target"])
def test_classes_with_and_without_a_temperature(form, calibrated, tmp_path):
    def labels(y):
        several = np.c_[y > 100, y > 200].astype(int)
        grade = np.array(["low", "mid", "high"])[several.sum(axis=1)]
        return {"text": grade, "booleans": y > 150}.get(form, several)

    mlps = vn.grid(hidden=5, categories=["one_hot", "target"], lr=0.1, epochs=9, patience=None)
    model = train(mlps, OLD, labels(OLD_Y), per_target=form == "per_target").ensemble()
    if calibrated:
        plain, model = model, model.calibrate(NEW, labels(NEW_Y))
        assert np.abs(model.predict_proba(NEW) - plain.predict_proba(NEW)).max() > 0.01
    assert_exports_match(model, NEW, tmp_path)


def test_a_temperature_brings_back_probabilities_that_float32_cannot_hold(tmp_path):
    x, labels = classification()
    wild = train(vn.MLP(hidden=(), epochs=0, init_scale=100), x, labels).ensemble()
    assert wild.predict_proba(x).min() < 1e-60
    assert_exports_match(wild.calibrate(x + 0.01, labels), x, tmp_path)


@settings(max_examples=6)
@given(
    st.lists(st.sampled_from(list(OLD)), min_size=1, max_size=4, unique=True),
    st.sampled_from(["standard", "robust", "bins"]),
    st.booleans(),
)
def test_any_columns_of_one_key(tmp_path_factory, inputs, numbers, standardize):
    mlp = vn.MLP(hidden=3, activation="tanh", epochs=1, inputs=inputs, numbers=numbers)
    per = np.arange(300) % 2
    model = train(mlp, OLD, OLD_Y, per=per, standardize=standardize).best()[1]
    assert_exports_match(model, NEW[inputs[::-1]], tmp_path_factory.mktemp("onnx"))


def test_onnx_runtime_needs_nothing_of_the_package(tmp_path):
    model = train(vn.grid(hidden=8, epochs=9, categories="target", seed=[0, 1]), OLD, OLD_Y).best()
    model.to_onnx(path := tmp_path / "model.onnx")
    feed = fed(onnx_session(path), NEW)
    feed["sex"] = np.where(NEW["sex"].isna(), "", feed["sex"])
    (tmp_path / "case").write_bytes(pickle.dumps((feed, model.predict(NEW))))
    code = """
import pickle, sys, numpy, onnxruntime
sys.modules["vmapnets"] = None
feed, expected = pickle.load(open(sys.argv[2], "rb"))
found = onnxruntime.InferenceSession(sys.argv[1]).run(None, feed)[0]
print(numpy.abs(found / expected - 1).max())
"""
    assert float(run_python(code, path, tmp_path / "case").stdout) < 1e-5


def test_awkward_names_and_levels(tmp_path):
    frame = pd.DataFrame({"prediction": X[:, 0], "t_1": X[:, 1], "t__2": X[:, 2]})
    frame["id"] = pd.Categorical(2**60 + np.arange(120) % 3)
    frame["veneer"] = pd.Series(["None", "brick", np.nan] * 40, dtype=object)
    model = train(vn.MLP(hidden=3, epochs=2), frame, Y)[0]
    assert_close(through_onnx(model, frame, tmp_path / "m")["prediction_"], model.predict(frame))


@pytest.mark.parametrize(
    "mlps",
    [
        vn.grid(hidden=(5, 4), activation="gelu", numbers=["standard", "robust"], epochs=3),
        pytest.param(
            vn.grid(network=[RESIDUAL, GRU], loss="poisson", epochs=1), marks=pytest.mark.slow
        ),
    ],
    ids=["mlps", "networks"],
)
def test_gradients_are_those_of_finite_differences_in_float64(mlps):
    model = train(mlps, OLD, OLD_Y).ensemble()
    f, rows = model.to_jax(), model.encode(NEW)[:9]
    numeric = [j for j, name in enumerate(NEW) if NEW[name].dtype == float]
    with jax.enable_x64():
        f_of_rows = jax.jit(jax.vmap(f))
        assert_close(f_of_rows(rows), model.predict(NEW[:9]))
        slopes = np.asarray(jax.jit(jax.vmap(jax.grad(f)))(rows))
        for j in numeric:
            step = 2.0**-14 * np.eye(rows.shape[1])[j]
            expected = (f_of_rows(rows + step) - f_of_rows(rows - step)) * 2.0**13
            np.testing.assert_allclose(slopes[:, j], expected, rtol=1e-5, atol=1e-7)
    assert np.isfinite(slopes).all() and slopes[:, numeric].any()


def test_float32_is_enough_but_for_a_column_that_it_cannot_resolve():
    net = train(vn.MLP(hidden=3, epochs=2), X, Y)[0]
    assert_close(jax.jit(net.to_jax())(X), net.predict(X))
    assert net.to_jax()(X[0].tolist()).shape == ()
    coarse = train(vn.MLP(hidden=3, epochs=2), OLD, OLD_Y)[0]
    with pytest.warns(UserWarning, match="float32 is too coarse for the columns 'seen'"):
        jax.jit(coarse.to_jax())(coarse.encode(NEW))


def test_encode_is_x_itself_for_numbers_in_the_order_of_training():
    frame = pd.DataFrame(X, columns=list("abcd")).mask(X > 4)
    net = train(vn.MLP(hidden=3, epochs=1, inputs=("c", "a")), frame, Y)[0]
    np.testing.assert_array_equal(net.encode(frame[list("dcba")]), frame.to_numpy())
    assert not np.shares_memory(net.encode(X), X)


def test_what_cannot_be_exported_is_explained_and_writes_nothing(tmp_path):
    path, mlp = tmp_path / "model.onnx", vn.MLP(hidden=3, epochs=1)
    keyed = train(mlp, X, Y, per=np.arange(120) % 2).best()
    with pytest.raises(ValueError, match=r"ensemble\[key\].to_jax"):
        keyed.to_jax()
    with pytest.raises(ValueError, match=r"ensemble\[key\].to_onnx"):
        keyed.to_onnx(path)
    with pytest.raises(ValueError, match="MLPs only, and 'gru' is a custom Network"):
        train(vn.MLP(network=GRU, epochs=0), X, Y)[0].to_onnx(path)
    with pytest.raises(ValueError, match="rows of 4 columns"):
        keyed[0].to_jax()(X[:, :3])
    with pytest.raises(TypeError, match=r"encode\(X\)"):
        keyed[0].to_jax()(pd.DataFrame(X))
    assert not path.exists()


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_dates_as_levels_are_known_however_pandas_writes_them(unit, tmp_path):
    days = pd.Series(pd.to_datetime(["2020-01-01", "2020-02-01", None] * 20).as_unit(unit))
    frame = pd.DataFrame({"day": days.astype("category")})
    net = train(vn.MLP(hidden=(), epochs=2), frame, np.arange(60.0) % 3)[0]
    net.to_onnx(tmp_path / "model.onnx")
    for texts in (days.astype(object), days.astype(str)):
        (found,) = onnx_session(tmp_path / "model.onnx").run(None, {"day": texts.to_numpy(object)})
        assert_close(found, net.predict(frame))


@pytest.mark.parametrize(("x", "y"), [(X, Y + 1e8), (X * 1e-40, Y)])
def test_what_float32_cannot_hold_is_a_warning_and_right_in_float64(x, y):
    net = train(vn.MLP(hidden=3, epochs=1), x, y)[0]
    with pytest.warns(UserWarning, match="float32 cannot hold"):
        net.to_jax()(x)
    with jax.enable_x64():
        assert_close(net.to_jax()(x) - y.mean(), net.predict(x) - y.mean())


def test_the_net_of_one_label_has_the_shape_of_its_probabilities():
    net = train(vn.MLP(hidden=3, epochs=1), X, X[:, :2] > 1, per_target=True)[0]
    assert_close(net.to_jax()(X), net.predict_proba(X))


def test_without_onnx_the_error_says_how_to_install_it():
    code = """
import sys, pytest, vmapnets as vn
sys.modules["onnx"] = None
with pytest.raises(ImportError, match="pip install onnx") as error:
    vn.load("tests/data/version_2/net.npz").to_onnx("unwritten.onnx")
print(error.value)
""".replace("tests/", f"{ROOT.as_posix()}/tests/")
    assert "the extra `onnx`" in run_python(code).stdout


@pytest.mark.parametrize("categories", ["one_hot", "target"])
@pytest.mark.parametrize(
    "levels",
    [
        np.array([f"soil {n}".encode() for n in range(13)], object),
        np.arange(13) * 1e-3 - 0.004,
        np.arange(16) * 7 + 2**40,
        np.arange(13) + 2**60,
        np.arange(13).astype("timedelta64[D]").astype(str),
    ],
    ids=["bytes", "floats", "integers", "integers beyond float64", "text"],
)
def test_both_exports_read_every_kind_of_level_as_predict_does(levels, categories, tmp_path):
    code = np.arange(260) % (len(levels) - 1) + 1  # The first level is new at prediction.
    mlp = vn.MLP(hidden=4, epochs=5, lr=0.05, categories=categories)
    net = train(mlp, pd.DataFrame({"kind": pd.Categorical(levels[code])}), code % 4 * 1.0)[0]
    new = pd.DataFrame({"kind": pd.Categorical(levels)})
    expected = net.predict(new)
    net.to_onnx(tmp_path / "net.onnx")
    session = onnx_session(tmp_path / "net.onnx")
    given = levels.astype(str).astype(object)
    if session.get_inputs()[0].type == "tensor(double)":
        given = levels.astype(float)
    np.testing.assert_allclose(session.run(None, {"kind": given})[0], expected, atol=1e-5)
    no_levels = np.array([[-1.0], [-7.0], [0.5], [1e12]])
    np.testing.assert_allclose(net.to_jax()(no_levels), expected[0], atol=1e-5)
    np.testing.assert_allclose(net(no_levels), expected[0], atol=1e-5)


@pytest.mark.parametrize(
    ("labels", "written"),
    [
        (np.array([b"no", b"yes"]), ["no", "yes"]),
        (np.array([3, 2**64 - 1], np.uint64), [3, 2**64 - 1]),
        (np.array([-1, 2**70], object), ["-1", str(2**70)]),
        (np.array([1, 2], "timedelta64[ns]"), ["1 nanoseconds", "2 nanoseconds"]),
    ],
    ids=["bytes", "uint64", "beyond 64 bits", "durations"],
)
def test_onnx_gives_every_kind_of_label_exactly(labels, written, tmp_path):
    x = np.array([[0.0], [1.0]] * 20)
    mlp = vn.MLP(hidden=(), lr=0.3, epochs=30)
    train(mlp, x, np.tile(labels, 20), task="classification")[0].to_onnx(tmp_path / "net.onnx")
    session = onnx_session(tmp_path / "net.onnx")
    assert session.run(["prediction"], {"X": x[:2]})[0].tolist() == written


def test_onnx_finds_numeric_levels_without_a_value_for_each_row_and_level(tmp_path):
    code = np.arange(3000) % 1000
    mlp = vn.MLP(hidden=2, epochs=0, categories="target")
    train(mlp, pd.DataFrame({"a": pd.Categorical(code)}), 1.0 * code)[0].to_onnx(
        tmp_path / "a.onnx"
    )
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "a.onnx")).graph
    sizes = [
        axis.dim_value for each in graph.value_info for axis in each.type.tensor_type.shape.dim
    ]
    assert 0 < max(sizes) < 10
