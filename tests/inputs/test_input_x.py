"""What each kind of X gets, checked against the plain array that it stands for."""

import datetime
import tracemalloc
from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse

import vmapnets as vn
from tests.support import assert_same_members, flat, regression, train

X, Y = regression(48, 3)
WHOLE = np.round(X * 3) + 30  # exact in every numeric dtype
COLOUR = np.array(["red", "green", "blue", "red"] * 12, object)
SMALL = vn.MLP(hidden=4, epochs=2, batch_size=16)


def fit(X, mlps=SMALL, **arguments):
    return train(mlps, X, Y, validation=None, **arguments)


def assert_same_fit(given, plain, tolerance=1e-6):
    study, expected = fit(given), fit(plain)
    assert_same_members(study, expected, tolerance)
    np.testing.assert_allclose(study.predict(given), expected.predict(plain), rtol=1e-5)


def descend(net, x, y, steps, lr):
    """A linear model's weights after full-batch gradient descent on the squared error."""
    ((W, b),) = net.params
    W, b = W[:, 0].astype(float), float(b[0])
    for _ in range(steps):
        slope = 2 * (x @ W + b - y) / len(y)
        W, b = W - lr * x.T @ slope, b - lr * slope.sum()
    return np.append(W, b)


@pytest.mark.always_quick
def test_engines_read_awkward_columns_as_numpy_does(engine):
    held, gaps = np.arange(48) >= 40, np.arange(48) % 5 == 0
    colour = np.where(held & (np.arange(48) % 2 == 0), "violet", COLOUR)
    colour[[3, 47]] = None
    frame = pd.DataFrame(
        {
            "offset": X[:, 0] + 1e9,
            "colour": colour,
            "tiny": X[:, 1] * 1e-9,
            "constant": np.where(held, 7.0, 0.1),
            "gaps": np.where(gaps, np.nan, X[:, 2]),
            "empty": np.nan,
        }
    )

    def scaled(values):
        return np.nan_to_num((values - np.nanmean(values[:40])) / np.nanstd(values[:40]))

    by_hand = {
        "offset": scaled(X[:, 0]),
        "tiny": scaled(X[:, 1]),
        "gaps": scaled(frame["gaps"].to_numpy()),
        "gaps is missing": gaps,
        "colour is missing": pd.isna(colour),
        **{f"colour={level}": colour == level for level in ("red", "green", "blue")},
        **dict.fromkeys(["colour=violet", "constant", "empty", "empty is missing"], np.zeros(48)),
    }
    subsets = [None, ("gaps", "colour", "offset"), (2, 0), ("offset",)]
    fields = {"hidden": (), "optimizer": "sgd", "lr": 0.1, "batch_size": None, "patience": None}
    initial = train(vn.grid(inputs=subsets, epochs=0, **fields), frame, Y, validation=held)
    mlps = vn.grid(inputs=subsets, epochs=5, **fields)
    study = train(mlps, frame, Y, validation=held, engine=engine)

    assert set(study[0].input_names) == set(by_hand)
    assert study[2].input_names == ["tiny", "offset"]
    for i, net in enumerate(study):
        x, y = np.column_stack([by_hand[name] for name in net.input_names]), scaled(Y)
        weights = descend(initial[i], x[:40], y[:40], 5, 0.1)
        outputs = x @ weights[:-1] + weights[-1]
        np.testing.assert_allclose(flat(net), weights, atol=1e-5)
        expected = outputs * Y[:40].std() + Y[:40].mean()
        np.testing.assert_allclose(net.predict(frame), expected, atol=1e-4)
        loss = np.mean((outputs - y)[40:] ** 2)
        assert study.history["val_loss"][i, -1] == pytest.approx(loss, rel=1e-4)


def test_engines_never_read_a_column_that_no_network_sees(engine):
    wide = np.column_stack([X[:, :2], np.full(48, np.inf), np.full(48, np.nan), X[:, 2]])
    mlps = vn.grid(hidden=4, epochs=2, inputs=[(0, 1), (-1, 0)])
    study = fit(wide[::-1].copy()[::-1], mlps, engine=engine)
    for net, columns in zip(study, ([0, 1], [2, 0]), strict=True):
        alone = fit(X[:, columns], vn.MLP(hidden=4, epochs=2))[0]
        np.testing.assert_allclose(flat(net), flat(alone), atol=1e-5)
        np.testing.assert_allclose(net.predict(wide), alone.predict(X[:, columns]), atol=1e-4)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


NUMERIC_FORMS = {
    **{name: lambda a, t=name: a.astype(t) for name in ("i8", "u1", "f2", "f4", ">f8", "g", "O")},
    "Fortran": np.asfortranarray,
    "strided rows": lambda a: a.repeat(2, axis=0)[::2],
    "strided columns": lambda a: a.repeat(2, axis=1)[:, ::2],
    "leading columns": lambda a: np.hstack([a, a * np.nan])[:, :3],
    "reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "unaligned": lambda a: np.frombuffer(b" " + a.tobytes(), offset=1).reshape(a.shape),
    "read-only": read_only,
    "lists": np.ndarray.tolist,
    "list of rows": list,
    "JAX": lambda a: jnp.asarray(a),
    "JAX bfloat16": lambda a: jnp.asarray(a.astype(jnp.bfloat16)),
    "pandas": pd.DataFrame,
    "pandas sparse": lambda a: pd.DataFrame(a).astype(pd.SparseDtype(float, 30.0)),
    "Polars": lambda a: pl.DataFrame(a, orient="row"),
}


@pytest.mark.parametrize("form", NUMERIC_FORMS)
def test_numbers_in_any_container_equal_a_float_array(form):
    given = NUMERIC_FORMS[form](WHOLE)
    assert_same_fit(given, WHOLE)
    np.testing.assert_array_equal(np.asarray(given, float), WHOLE)


def pandas_column(values, dtype):
    if "pyarrow" in str(dtype):
        pytest.importorskip("pyarrow")
    return pd.DataFrame({"a": X[:, 0], "b": pd.Series(values, dtype=dtype)})


BITS = [None if i % 7 == 0 else i % 3 == 0 for i in range(48)]
BITS_AS_FLOATS = np.column_stack([X[:, 0], np.array(BITS, float)])


def bits(convert, missing=None):
    return [missing if bit is None else convert(bit) for bit in BITS]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (bits(bool), "boolean"),
        (bits(bool, np.nan), object),
        (bits(int), "Int64"),
        (bits(int), "UInt8"),
        (bits(int, pd.NA), object),
        (bits(float), "Float32"),
        (bits(Decimal), object),
        (bits(bool), "bool[pyarrow]"),
        (bits(int), "int16[pyarrow]"),
        (bits(float), "double[pyarrow]"),
    ],
)
def test_pandas_numbers_with_gaps_equal_floats_with_nan(values, dtype):
    assert_same_fit(pandas_column(values, dtype), BITS_AS_FLOATS)


@pytest.mark.parametrize(
    "column",
    [
        pl.Series(bits(bool)),
        pl.Series(bits(int), dtype=pl.UInt8),
        pl.Series(bits(int), dtype=pl.Int128),
        pl.Series(bits(float), dtype=pl.Float32),
        pl.Series(bits(float, np.nan)),
        pl.Series(bits(Decimal)),
    ],
    ids=lambda column: str(column.dtype),
)
def test_polars_numbers_with_gaps_equal_floats_with_nan(column):
    assert_same_fit(pl.DataFrame({"a": X[:, 0], "b": column}), BITS_AS_FLOATS)


def test_bools_masks_and_none_in_arrays():
    assert_same_fit(X > 1, (X > 1).astype(float))
    masked = np.ma.array(np.nan_to_num(BITS_AS_FLOATS, nan=9), mask=np.isnan(BITS_AS_FLOATS))
    assert_same_fit(masked, BITS_AS_FLOATS)
    assert_same_fit([list(row) for row in zip(X[:, 0], BITS, strict=True)], BITS_AS_FLOATS)


def test_a_value_first_missing_at_prediction_is_the_training_mean():
    net = fit(X)[0]
    np.testing.assert_allclose(net.predict([[1, None, 2]]), net.predict([[1, X[:, 1].mean(), 2]]))


WORDS = [None if i % 7 == 0 else colour for i, colour in enumerate(COLOUR)]
TEXT_FORMS = {
    **{
        dtype: lambda dtype=dtype: pandas_column(WORDS, dtype)
        for dtype in ("object", "string", "category", "string[pyarrow]")
    },
    "unused category": lambda: pandas_column(
        WORDS, pd.CategoricalDtype(["red", "pink", "green", "blue"], ordered=True)
    ),
    "Polars": lambda: pl.DataFrame({"a": X[:, 0], "b": WORDS}),
    "Polars categories": lambda: TEXT_FORMS["Polars"]().cast({"b": pl.Categorical}),
    "Polars enum": lambda: TEXT_FORMS["Polars"]().cast({"b": pl.Enum(["red", "green", "blue"])}),
    "lists": lambda: [list(row) for row in zip(X[:, 0], WORDS, strict=True)],
}


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_text_in_any_container_is_the_same_one_hot(form):
    given, plain = TEXT_FORMS[form](), pandas_column(WORDS, object)
    assert_same_fit(given, plain, tolerance=0)
    net = fit(plain)[0]
    assert net.input_names == ["a", "b=blue", "b=green", "b=red", "b is missing"]
    np.testing.assert_allclose(net.predict(given[1:3]), net.predict(plain)[1:3], rtol=1e-6)


def test_levels_are_matched_by_value_and_a_new_one_is_all_zeros():
    net = fit(pd.DataFrame({"colour": COLOUR}), vn.MLP(hidden=(), epochs=2))[0]
    ((W, b),) = net.params
    expected = (np.array([W[2, 0], 0, W[0, 0]]) + b) * Y.std() + Y.mean()
    new = pd.DataFrame({"colour": pd.Categorical(["red", "pink", "blue"], ["red", "pink", "blue"])})
    np.testing.assert_allclose(net.predict(new), expected, rtol=1e-6)


@pytest.mark.parametrize("twin", [" K\u00f6ln ", "Ko\u0308ln"])
def test_levels_that_look_the_same_get_a_warning(twin):
    with pytest.warns(UserWarning, match="Column 'b' of X has .* a different value from"):
        assert len(fit(repeated("Bonn", "K\u00f6ln", twin))[0].input_names) == 4
    net = fit(repeated("Bonn", "K\u00f6ln"))[0]
    with pytest.warns(UserWarning, match="a different value from 'K\u00f6ln'"):
        predicted = net.predict(repeated(twin))
    np.testing.assert_array_equal(predicted, net.predict(repeated("Ulm")))


def test_the_category_dtype_makes_numbers_and_bins_one_hot(tmp_path):
    frame = pd.DataFrame(
        {
            "zip": pd.Categorical([10115, 80331] * 24),
            "code": pd.Categorical(["01", "02", "02"] * 16),
            "bin": pd.cut(X[:, 0], [-99, 1, 99]),
        }
    )
    net = fit(frame)[0]
    names = ["zip=10115", "zip=80331", "code=01", "code=02", "bin=(-99, 1]", "bin=(1, 99]"]
    assert net.input_names == names
    np.testing.assert_array_equal(net.predict(frame.astype({"zip": float})), net.predict(frame))
    for changed in (frame.astype({"zip": str}), frame.astype({"code": int})):
        with pytest.raises(ValueError, match="in training; got"):
            net.predict(changed)
    net.save(tmp_path / "net.npz")
    np.testing.assert_array_equal(vn.load(tmp_path / "net.npz").predict(frame), net.predict(frame))


def test_an_arrow_dictionary_is_a_category():
    pa = pytest.importorskip("pyarrow")
    codes = pa.array([5, 9, None] * 16).dictionary_encode()
    frame = pd.DataFrame({"a": pd.arrays.ArrowExtensionArray(codes)})
    assert fit(frame)[0].input_names == ["a=5", "a=9", "a is missing"]


def test_an_arrow_table_keeps_its_column_names():
    table = pytest.importorskip("pyarrow").table({"a": X[:, 0], "b": X[:, 1]})
    predicted = fit(table).predict(table.select(["b", "a"]))
    np.testing.assert_array_equal(predicted, fit(X[:, :2]).predict(X[:, :2]))


def repeated(*values):
    return pd.DataFrame({"a": X[:, 0], "b": [values[i % len(values)] for i in range(48)]})


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["1,5", "2,5"], "numbers, with values such as '1,5'"),
        ([" 3", " 4"], "numbers, with values such as ' 3'"),
        (["1", "2", "3", "?"], r"numbers, with values such as '\?'"),
        ([1.5, 2.5, "?"], r"numbers, with values such as '\?'"),
        (["0", "1", "?", "-", " ", "n.a."], "numbers"),
        (["1,200.50", "$30", "5%", "(4)"], "numbers"),
        (['="007"', '="008"'], "numbers"),
        (["'7", "'8"], "numbers"),
        ([b"1.5", b"2.5"], "numbers"),
        ([f"{kilos} kg" for kilos in range(60, 80)], "numbers, with values such as '60 kg'"),
        (["2024-01-05", "2024-01-06"], "dates"),
        (["05/01/2024 10:30", "06/01/2024 11:00"], "dates"),
        (["5 Jan 2024", "January 6, 2024"], "dates"),
        (["Fri, 05 Jan 2024", "Saturday, January 6, 2024"], "dates"),
        (["2024-01", "2024-02"], "dates"),
        (["Jan-24", "Feb-24"], "dates"),
        ([datetime.date(2024, 1, 5), None], "dates"),
        (pd.date_range("2024", periods=2), "dates"),
        (pd.date_range("2024", periods=2, tz="UTC"), "dates"),
        (pd.period_range("2024", periods=2, freq="Q"), "dates"),
        (pd.to_timedelta([1, 2], "D"), "dates or times"),
        ([f"user-{i}" for i in range(48)], "an ID per row"),
        ([[1, 2], [3]], "one number or label per row"),
    ],
)
def test_what_only_looks_like_categories_is_refused(values, cause):
    with pytest.raises((ValueError, TypeError), match=f"Column 'b' of X .*{cause}"):
        fit(repeated(*values))
    assert fit(repeated(*values), vn.MLP(hidden=4, epochs=0, inputs="a"))[0].input_names == ["a"]


@pytest.mark.parametrize(
    "values",
    [
        ["18-25", "26-35", "65+"],
        ["1st", "2nd", "3rd"],
        ["16 GB", "32 GB"],
        ["A1", "B2", "?"],
        ["Jan", "Feb", "May"],
        ["-", "+"],
    ],
)
def test_categories_with_digits_or_signs_are_still_categories(values):
    assert fit(repeated(*values))[0].input_names[1:] == [f"b={v}" for v in sorted(values)]


@pytest.mark.parametrize("value", [np.inf, -np.inf, 1e300])
def test_infinity_is_refused_with_its_column_and_row(value):
    bad, names = X.copy(), ["a", "b", "c"]
    bad[7, 1] = value
    with pytest.raises(ValueError, match="Column 1 of X has .* in row 7"):
        fit(bad)
    with pytest.raises(ValueError, match="Column 'b' of X has .* in row 7"):
        fit(pl.DataFrame(bad, names, orient="row"))
    with pytest.raises(ValueError, match="Column 'b' of X has .* in row 7"):
        fit(pd.DataFrame(X, columns=names)).predict(pd.DataFrame(bad, columns=names)[[*"bca"]])


def test_columns_are_matched_by_name_at_prediction():
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    study = fit(frame)
    expected = study.predict(X)
    for form in (
        frame[["c", "a", "b"]],
        frame.assign(when=pd.Timestamp("2024"), more=np.inf)[["when", "b", "more", "c", "a"]],
        pl.DataFrame({name: frame[name].to_numpy() for name in "cba"}),
    ):
        np.testing.assert_array_equal(study.predict(form), expected)
    assert study.predict(frame[:0]).shape == (1, 0)
    with pytest.raises(ValueError, match="lacks columns that were trained on: 'a', 'c'"):
        study.predict(frame[["b"]])
    with pytest.raises(ValueError, match=r"must have 3 columns.*\(48, 2\)"):
        study.predict(X[:, :2])
    with pytest.raises(ValueError, match="Column 'b' of X was numeric in training; got '1,5'"):
        study.predict(frame.assign(b="1,5"))


def test_inputs_are_chosen_by_name_or_position_and_only_they_are_needed():
    frame = pd.DataFrame(X, columns=["age", "height", "weight"])
    study = fit(frame, vn.grid(hidden=4, epochs=2, inputs=[("weight", "age"), (2, 0), (-1, "age")]))
    alone = fit(X[:, [2, 0]], vn.MLP(hidden=4, epochs=2))
    for predicted in study.predict(frame[["age", "weight"]]):
        np.testing.assert_allclose(predicted, alone.predict(X[:, [2, 0]])[0], rtol=1e-6)
    for form, inputs, message in [
        (frame, "hieght", "Did you mean 'height'"),
        (frame, ("age", 0), "each column once"),
        (X, "age", "Use positions"),
        (X, 3, "position 3, but X has 3 columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(form, vn.MLP(inputs=inputs))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (X[:0], r"at least one row; got shape \(0, 3\)"),
        (X[:, :0], r"got \(48, 0\)"),
        (X[:47], r"same number of rows.*\(47, 3\) and \(48"),
        (X[:, 0], r"got \(48,\). Reshape"),
        (X[:, :, None], r"got \(48, 3, 1\)"),
        ([[1, 2], [3]], "rows of equal length"),
        ({"a": X[:, 0]}, "got a dict. Make a frame"),
        ("homes.csv", "pandas.read_csv"),
        (X + 1j, "real numbers"),
        (pd.DataFrame(X, columns=["a", "b", "a"]), "duplicate column names: 'a'"),
        (sparse.csr_array(X), r"sparse matrix of shape \(48, 3\)"),
        (pl.LazyFrame({"a": X[:, 0]}), r"X.collect\(\)"),
        (pl.DataFrame({"a": [[1.0, 2.0]] * 48}), "Column 'a' of X must hold one number"),
        (pl.DataFrame({"a": [datetime.date(2024, 1, 5)] * 48}), "Column 'a' of X holds dates"),
    ],
)
def test_a_wrong_shape_or_container_is_refused(given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(given)


def memmap(path, array, order="C"):
    np.save(path / "x.npy", np.asarray(array, order=order))
    return np.load(path / "x.npy", mmap_mode="r")


@pytest.mark.parametrize(("dtype", "order"), [("f4", "C"), ("f8", "F"), ("i2", "C")])
def test_a_memmap_and_its_views_equal_the_array(tmp_path, dtype, order):
    mapped = memmap(tmp_path, WHOLE.repeat(2, 0).repeat(2, 1).astype(dtype), order)
    assert_same_fit(mapped[:48], WHOLE.repeat(2, 0).repeat(2, 1)[:48])
    assert_same_fit(mapped[::2, ::2], WHOLE)
    assert_same_fit(mapped[1::2, 1:4], WHOLE[:, [0, 1, 1]])


@pytest.mark.parametrize(("dtype", "order"), [("f4", "C"), ("f4", "F"), ("u1", "C")])
def test_a_large_memmap_is_never_loaded_whole(tmp_path, dtype, order):
    rows = 70_000
    mapped = np.memmap(tmp_path / "x", dtype, "w+", shape=(rows, 256), order=order)
    mapped[:, 0] = np.arange(rows) % 7
    y = np.asarray(mapped[:, 0], float)
    fit(X.astype("f4"))  # so that loading the kernel is not counted
    tracemalloc.start()
    try:
        study = train(vn.MLP(hidden=(), epochs=1, lr=0.02), mapped, y, threads=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < rows * 256 * 4 / 3
    assert study.table()["val_r2"][0] > 0.99


@settings(max_examples=25)
@given(arrays(float, (12, 3), elements=st.integers(-50, 50) | st.just(np.nan)), st.integers(-9, 9))
def test_scaling_is_numpys_mean_and_spread_at_any_scale(values, power):
    values = values * 10.0**power
    net = train(vn.MLP(hidden=(), epochs=0), values, Y[:12])[0]
    for j, column in enumerate(values.T):
        known = column[~np.isnan(column)]
        assert (f"x{j} is missing" in net.input_names) == (len(known) < 12)
        spread = known.std() if len(set(known)) > 1 else np.inf
        assert net.scaling.x_scale[j] == pytest.approx(spread, rel=1e-9, abs=0)
        if len(known):
            assert net.scaling.x_mean[j] == pytest.approx(known.mean(), abs=10.0 ** (power - 9))
    assert np.isfinite(net.predict(values)).all()


@settings(max_examples=15)
@given(st.permutations(["a", "b", "c", "extra"]), st.lists(st.integers(0, 47), max_size=5))
def test_a_rows_prediction_ignores_column_order_and_other_rows(order, rows):
    frame = pd.DataFrame({"a": BITS_AS_FLOATS[:, 1], "b": WORDS, "c": X[:, 0]})
    net = fit(frame)[0]
    shuffled = frame.assign(extra="?").iloc[rows][order]
    np.testing.assert_allclose(net.predict(shuffled), net.predict(frame)[rows], rtol=1e-6)


def test_one_error_names_every_unusable_column():
    rows = range(30)
    frame = pd.DataFrame({"id": [f"row {i}" for i in rows], "price": [f"{i},5" for i in rows]})
    with pytest.raises(ValueError, match=r"'id' .* an ID .*\n.*'price' .* like numbers"):
        train(vn.MLP(), frame, np.arange(30.0))


def test_a_row_as_a_series_is_not_sent_to_lose_its_names():
    frame = pd.DataFrame({"a": np.arange(30.0), "zip": pd.Categorical(["01067", "10115"] * 15)})
    net = train(vn.MLP(hidden=2, epochs=1), frame, frame["a"])[0]
    with pytest.raises(ValueError, match=r"frame\.iloc\[\[i\]\]"):
        net.predict(frame.iloc[0])
    with pytest.raises(ValueError, match=r"pandas\.DataFrame\(X\)"):
        net.predict(frame.to_dict("records"))
    with pytest.warns(UserWarning, match="'1067', which counts as a different value from '01067'"):
        net.predict(frame.assign(zip="1067"))
