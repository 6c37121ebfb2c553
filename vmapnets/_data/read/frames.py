"""Reads X, y, keys and weights from any container as columns of NumPy values and missing masks.

Frames are recognised by their module and read through their own methods, so that reading an array
imports none of pandas, Polars and Arrow.
"""

import datetime
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from types import UnionType
from typing import TYPE_CHECKING, Any

import numpy as np

from vmapnets._data import matrices
from vmapnets._util.arrays import COLUMNS, ROWS, Floats, Ints, Mask, Values
from vmapnets._util.checks import some

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

_COMBINE = "Combine several columns into one, such as a text or a pandas MultiIndex."
_IF_DATASETS = " If it holds several datasets, pass per=vn.EACH."
_PLAIN_KINDS = {"f": "f", "i": "i", "u": "i", "b": "i"}


@dataclass(frozen=True)
class Column:
    """One column of data. Its `kind` is float, integer, bool, text, category, time or nested."""

    values: Values[ROWS]  # arbitrary where missing
    missing: Mask[ROWS]
    kind: str

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("float", "integer", "bool")

    @property
    def holds_numbers(self) -> bool:
        """Whether the values are numbers, even if those stand for categories."""
        return self.is_numeric or self.values.dtype.kind in "fiub"

    def present(self) -> Values[ROWS]:
        return self.values[~self.missing] if self.missing.any() else self.values

    def floats(self) -> Floats[ROWS]:
        result = np.full(len(self.values), np.nan)
        result[~self.missing] = self.present()
        return result


class Frame:
    """One interface to an array, a list or a frame. `what` is the argument's name in errors."""

    # Errors name a row by this, since the rows may be those of several datasets.
    name_row: Callable[[Any], str] = "row {}".format

    def __init__(self, what: str, source: Any) -> None:
        source = readable(what, source)
        self.what, self._source, self._library = what, source, _library(source)
        self.names: list[Hashable] | None = None
        self.array: Values | None = None  # the data, if it is a numeric array
        self.shape: tuple[int, ...] = tuple(source.shape)
        if not self._library and source.dtype.names:
            self._library, self.names = "records", list(source.dtype.names)
            self.shape = (*source.shape, len(self.names))
        if len(self.shape) not in (1, 2):
            advice = (
                f" If each row is an image or a sequence, pass {what}.reshape(len({what}), -1). If "
                "these are several datasets, pass per=vn.EACH."
            )
            raise ValueError(
                f"{what} must have the shape (rows, columns); got {self.shape}."
                + advice * (len(self.shape) > 2 and what in ("X", "y"))
            )
        if 0 in self.shape[1:]:
            raise ValueError(f"{what} must have at least one column; got {self.shape}.")
        if not self._library:
            self._source = source[:, None] if source.ndim == 1 else source
            if source.dtype.kind in "fiub" and not np.ma.isMaskedArray(source):
                self.array = self._source
        elif len(self.shape) == 2:
            names: Any = self.names or source.columns
            self.names = names.tolist() if self._library == "pandas" else list(names)
            if len(set(self.names)) < len(self.names):
                twice = [name for name, count in Counter(self.names).items() if count > 1]
                raise ValueError(f"{what} has duplicate column names: {some(twice)}. Rename them.")

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def width(self) -> int:
        return self.shape[1] if len(self.shape) == 2 else 1

    def take(self, rows: Ints[ROWS]) -> Any:
        """Return some rows, in a form that is read the same way as the whole."""
        return take_rows(self._source, rows)

    def label(self, position: int) -> str:
        if len(self.shape) == 1:
            return self.what
        name = int(position) if self.names is None else self.names[position]
        return f"Column {name!r} of {self.what}"

    def positions(self, names: list[Hashable], wanted: Ints[COLUMNS]) -> Ints[COLUMNS]:
        """Find in this frame the columns `wanted` of an earlier frame that had these `names`."""
        if self.names is None or self.names == names:
            return wanted
        position = {name: j for j, name in enumerate(self.names)}
        chosen = [names[j] for j in wanted.tolist()]
        if absent := [name for name in chosen if name not in position]:
            raise ValueError(f"{self.what} lacks columns that were trained on: {some(absent, 20)}.")
        return np.array([position[name] for name in chosen], np.int64)

    def column(self, position: int) -> Column:
        source, is_table = self._source, len(self.shape) == 2
        if self._library == "pandas":
            column = from_pandas(source.iloc[:, position] if is_table else source)
        elif self._library == "polars":
            column = from_polars(source.to_series(position) if is_table else source)
        elif self.names is not None:
            column = from_array(source[self.names[position]])
        else:
            column = from_array(source[:, position])
        if column.kind == "nested":
            raise TypeError(
                f"{self.label(position)} must hold one number or label per row; got "
                f"{column.present()[0]!r}. Spread its parts over columns of their own."
            )
        return column

    def plain_kinds(self) -> Values[COLUMNS]:
        """Return "f" or "i" for each column that `copy_numbers` can read, and "" for the others."""
        is_frame = self._library in ("pandas", "polars") and len(self.shape) == 2
        if self.array is None and not is_frame:
            return np.full(self.width, "")
        return self._by_dtype(lambda dtype: _PLAIN_KINDS.get(dtype.kind, ""))

    def precisions(self) -> Floats[COLUMNS]:
        """Return the machine epsilon of each column's float type, or else that of float64."""
        return self._by_dtype(lambda d: float(np.finfo(d if d.kind == "f" else np.float64).eps))

    def _by_dtype(self, value_of: Callable[[np.dtype], str | float]) -> Values[COLUMNS]:
        """Return `value_of` each column's dtype, calling it only once for each dtype."""
        source = self._source
        if not self._library:
            return np.full(self.width, value_of(source.dtype))
        if self._library == "records":
            dtypes = [source.dtype[name] for name in source.dtype.names]
        else:  # Polars makes a new dtype object for each column, so go by the class.
            dtypes = list(map(type, source.dtypes) if self._library == "polars" else source.dtypes)
        values = {key: value_of(_numpy_dtype(d)) for key, d in {id(d): d for d in dtypes}.items()}
        return np.array([values[id(dtype)] for dtype in dtypes])

    def copy_numbers(
        self, positions: Ints[COLUMNS], matrix: Floats[ROWS, COLUMNS], into: Ints[COLUMNS]
    ) -> None:
        """Copy columns `into` those of `matrix` together. One by one, wide frames take seconds."""
        if not len(positions):
            return
        source, is_all = self._source, np.array_equal(positions, np.arange(self.width))
        if self._library == "pandas":
            source = (source if is_all else source.iloc[:, positions]).iloc
        elif not is_all:
            source = source[:, positions]
        for rows in matrices.chunks(len(self), min(len(positions), 64)):
            block = source[rows]
            if self._library == "pandas":
                block = block.to_numpy(np.float64, na_value=np.nan)
            matrix[rows, into] = block.to_numpy() if self._library == "polars" else block


def as_frame(what: str, source: object) -> Frame:
    return source if isinstance(source, Frame) else Frame(what, source)


def name_row(source: object, row: int | np.integer) -> str:
    """Name a row of an argument for an error."""
    return (source if isinstance(source, Frame) else Frame).name_row(row)


def one_column(what: str, source: object, rows: int, if_wide: str = _COMBINE) -> Column:
    """Read an argument that has one value for each row. `if_wide` is the advice for a matrix."""
    if isinstance(source, str):
        or_else = ", or vn.EACH or vn.ALL" * (what == "per")
        raise TypeError(
            f"{what} must have one value per row; got {source!r}. Pass the column{or_else}."
        )
    if np.isscalar(source) or isinstance(source, Mapping):
        raise ValueError(f"{what} must have one value per row, {rows}; got only {source!s}.")
    frame = as_frame(what, source)
    if frame.width != 1 or len(frame) != rows:
        raise ValueError(
            f"{what} must have one value per row, {rows}; got shape {frame.shape}."
            + f" {if_wide}" * (frame.width > 1)
        )
    return frame.column(0)


def check_aligned(**named: Any) -> None:
    """Refuse pandas arguments whose indexes differ, because rows are matched by position."""
    indexed = [(n, v.index) for n, v in named.items() if _is_indexed(v)]
    for name, index in indexed[1:]:
        if len(index) == len(indexed[0][1]) and not index.equals(indexed[0][1]):
            raise ValueError(
                f"{indexed[0][0]} and {name} have different pandas indexes, so their rows may be "
                f"misaligned. Pass {name}.loc[{indexed[0][0]}.index] to match rows by label, or "
                f"{name}.to_numpy() if they are in the same order already."
            )


def take_rows(source: Any, rows: Ints[ROWS]) -> Any:
    """Return some rows of what the user passed, in the same form."""
    if _is_indexed(source):
        return source.iloc[rows]
    if _library(source) == "pyarrow":
        return source.take(rows)
    return [source[i] for i in rows] if isinstance(source, list | tuple | range) else source[rows]


def without_masks(what: str, source: Any) -> Any:
    """Convert for scikit-learn, which drops masks, refuses records and misreads mixed lists."""
    is_records = isinstance(source, np.ndarray) and source.dtype.names
    is_special = is_records or np.ma.isMaskedArray(source)
    if not (is_special or isinstance(source, list | tuple) or _library(source) == "pyarrow"):
        return source
    source = readable(what, source)
    if isinstance(source, np.ndarray) and source.dtype.names:
        import pandas as pd

        frame = Frame(what, source)
        found = [frame.column(j) for j in range(frame.width)]
        masked = [pd.Series(c.values).mask(c.missing) for c in found]
        return pd.DataFrame(dict(zip(source.dtype.names, masked, strict=True)))
    if np.ma.isMaskedArray(source):
        return np.where(np.ma.getmaskarray(source), np.array(None), source.data)
    return source


def from_pandas(series: "pd.Series | pd.Index") -> Column:
    if hasattr(type(series), "levels"):  # A MultiIndex gives a tuple for each row.
        index: Any = series
        return Column(index.to_numpy(), np.array(index.codes).min(axis=0) < 0, "category")
    missing, dtype = np.asarray(series.isna()), series.dtype
    if dtype.name == "category":
        coded = getattr(series, "cat", series)
        if not len(coded.categories):
            return Column(np.zeros(len(missing)), missing, "float")
        levels = from_pandas(coded.categories).values
        return Column(levels[np.asarray(coded.codes)], missing, "category")
    if str(dtype).startswith("dictionary<"):  # Arrow's categories
        return from_pandas(series.astype(object).astype("category"))
    if isinstance(dtype, np.dtype):
        return from_array(series.to_numpy(), missing)
    if dtype.kind in "fiub" and hasattr(dtype, "numpy_dtype"):
        zero = dtype.numpy_dtype.type(0)
        return from_array(series.to_numpy(dtype.numpy_dtype, na_value=zero), missing)
    return from_array(series.to_numpy(object), missing)


def from_polars(series: "pl.Series") -> Column:
    missing, dtype = series.is_null().to_numpy(), series.dtype
    if (dtype.is_integer() and "128" not in str(dtype)) or str(dtype) == "Boolean":
        return from_array(series.fill_null(strategy="zero").to_numpy(), missing)
    if dtype.is_float():
        return from_array(series.to_numpy(), missing)
    values = np.fromiter(series.to_list(), object, len(series))
    if str(dtype).startswith(("Categorical", "Enum")):
        return Column(values, missing, "category")
    return from_array(values, missing)


def from_array(values: Values[ROWS], missing: Mask[ROWS] | None = None) -> Column:
    if isinstance(values, np.ma.MaskedArray):
        values, missing = values.data, np.ma.getmaskarray(values)
        if values.dtype == object:
            values, missing = np.where(missing, np.array(None), values), None
    code = values.dtype.kind
    if code == "c":
        raise ValueError(f"Columns must hold real numbers; got {values.dtype}.")
    if code in "OT":
        return _from_objects(values.astype(object, copy=False), missing)
    if missing is None:
        missing = np.zeros(len(values), bool)
    if values.ndim > 1 or code == "V":  # a field of a record array that has parts
        return Column(values, np.zeros(len(values), bool), "nested")
    if code in "fMm":
        missing = missing | np.isnan(values)
    kinds = {"f": "float", "i": "integer", "u": "integer", "b": "bool", "M": "time", "m": "time"}
    return Column(values, missing, kinds.get(code, "text"))


def _from_objects(values: Values[ROWS], missing: Mask[ROWS] | None) -> Column:
    if missing is None:
        missing = np.fromiter(map(_is_missing, values), bool, len(values))
    present = values[~missing]
    types = set(map(type, present))
    numeric: list[tuple[type | UnionType, type]] = [
        (bool | np.bool_, bool),
        (Integral, np.int64),
        (Real | Decimal | np.bool_, np.float64),
    ]
    for accepted, dtype in numeric:
        if all(issubclass(kind, accepted) for kind in types):
            numbers: Values[ROWS] = np.zeros(len(values), dtype)
            try:
                numbers[~missing] = present
            except OverflowError:
                return Column(values, missing, "integer")
            return from_array(numbers, missing)
    if not all(issubclass(kind, Hashable) for kind in types):
        return Column(values, missing, "nested")
    times = datetime.date | datetime.time | datetime.timedelta | np.datetime64
    is_time = all(issubclass(kind, times) or kind.__name__ == "Period" for kind in types)
    return Column(values, missing, "time" if is_time else "text")


def _is_missing(value: object) -> bool:
    if isinstance(value, float | np.floating | np.datetime64):
        return bool(np.isnan(value))
    return value is None or type(value).__name__ in ("NAType", "NaTType", "MaskedConstant")


def readable(what: str, source: Any) -> Any:
    """Return the data as an object of pandas or Polars, or else as a NumPy array."""
    library = _library(source)
    if hasattr(type(source), "toarray"):
        raise TypeError(
            f"{what} must be dense; got a sparse matrix of shape {source.shape}. "
            f"Pass {what}.toarray()."
        )
    if library == "polars" and hasattr(source, "collect"):
        raise TypeError(f"{what} must hold data; got a LazyFrame. Pass {what}.collect().")
    if isinstance(source, Mapping | str | os.PathLike):
        raise TypeError(
            f"{what} must be an array or a frame; got a {type(source).__name__}. Make a frame "
            "of it first, with pandas.DataFrame or pandas.read_csv."
            + _IF_DATASETS
            * (isinstance(source, Mapping) and what in ("X", "y"))
        )
    if library == "pyarrow" and hasattr(source, "to_pandas"):
        return source.to_pandas(integer_object_nulls=True)  # Floats would merge large integers.
    return source if library in ("pandas", "polars") else _as_array(what, source)


def _as_array(what: str, source: Any) -> Values:
    """Convert to a NumPy array, which keeps a mask only if NaN cannot mark its missing values."""
    if isinstance(source, list | tuple) and source and np.ma.isMaskedArray(source[0]):
        source = np.ma.array(source)
    if np.ma.isMaskedArray(source):
        if source.dtype.kind == "f":
            source = source.filled(np.nan)
        elif source.dtype.names or np.ma.is_masked(source):
            return source
    try:
        array = np.asarray(source)
    except ValueError as error:
        advice = _IF_DATASETS * (what in ("X", "y"))
        raise ValueError(f"{what} must have rows of equal length: {error}{advice}") from None
    if array.dtype.kind == "c":
        raise ValueError(f"{what} must hold real numbers; got {array.dtype}.")
    if array.dtype.kind == "V" and not array.dtype.names and np.can_cast(array.dtype, np.float32):
        return array.astype(np.float32)  # JAX's bfloat16
    if array.dtype.kind in "US" and not isinstance(source, np.ndarray):
        return np.asarray(source, object)  # NumPy would turn the numbers of a mixed list into text.
    return array


def _library(source: object) -> str | None:
    for kind in type(source).__mro__:
        if (name := kind.__module__.partition(".")[0]) in ("pandas", "polars", "pyarrow"):
            return name
    return None


def _is_indexed(source: object) -> bool:
    return _library(source) == "pandas" and hasattr(source, "iloc")


def _numpy_dtype(dtype: Any) -> np.dtype:
    """Return the NumPy dtype for a numeric type of pandas or Polars, and `object` for the rest."""
    if isinstance(dtype, type):
        name = dtype.__name__.lower()
        return np.dtype(name if re.fullmatch(r"(float|u?int)(8|16|32|64)", name) else object)
    if isinstance(dtype, np.dtype):
        return dtype
    is_number = dtype.kind in "fiub" and hasattr(dtype, "numpy_dtype")
    return dtype.numpy_dtype if is_number else np.dtype(object)
