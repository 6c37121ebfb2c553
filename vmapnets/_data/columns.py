"""Arrays, lists, pandas and Polars objects read as plain NumPy columns.

Frames are recognised by their module and read through their own methods, so that neither
library is imported here.
"""

import datetime
import os
import re
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from vmapnets._settings.checks import some

_DIGITS = r"[-+−]?[.,]?\d[\d\s.,'’_]*"
_NUMBER = re.compile(rf"""=?["']?[-+−(]?[$€£¥]?\s?{_DIGITS}([eE][-+]?\d+)?\s?[%$€£)-]?"?""")
_WITH_UNIT = re.compile(rf"[$€£¥]?{_DIGITS}(?P<unit>[^\d\s.,]\D{{0,7}})")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?|\d\d?:\d\d(:\d\d)?"
    r"|(19|20)\d\d[-/](0[1-9]|1[0-2])|\d{8}T\d{4,6}Z?|\d\d?\.?[- ][a-z]{3,9}\.?[- ,]+\d{2,4}"
    rf"|[a-z]{{3,9}}\.? \d\d?(st|nd|rd|th)?,? \d{{4}}|{_MONTH}[- ](\d\d)?\d\d|\d\d?[- ]{_MONTH})"
    r"([T ,].*)?",
    re.IGNORECASE,
)
# What people and spreadsheets write for an unknown number, and readers leave as text.
_PLACEHOLDER = re.compile(r"\W*|#.*|n[./]?a\.?|nan|null|none|missing|unknown", re.IGNORECASE)
_FEW_SIZES = 12  # "16 GB" and "32 GB" may well be categories; dozens of such values are not


@dataclass(frozen=True)
class Column:
    """One column. `kind` is float, integer, bool, text, category, time or nested."""

    values: np.ndarray  # (rows,); arbitrary where missing
    missing: np.ndarray  # (rows,) bool
    kind: str

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("float", "integer", "bool")

    def present(self) -> np.ndarray:
        return self.values[~self.missing] if self.missing.any() else self.values

    def floats(self) -> np.ndarray:
        result = np.full(len(self.values), np.nan)
        result[~self.missing] = self.present()
        return result


class Frame:
    """The columns of X or y, whatever they came in."""

    def __init__(self, what: str, source: Any) -> None:
        self.what = what
        self.names: list[Any] | None = None
        self.array: np.ndarray | None = None
        if hasattr(source, "toarray"):
            raise TypeError(
                f"{what} must be dense; got a sparse matrix of shape {source.shape}. "
                f"Pass {what}.toarray()."
            )
        if _library(source) == "polars" and hasattr(source, "collect"):
            raise TypeError(f"{what} must hold data; got a LazyFrame. Pass {what}.collect().")
        if isinstance(source, Mapping | str | os.PathLike):
            raise TypeError(
                f"{what} must be an array or a frame; got a {type(source).__name__}. Make a frame "
                "of it first, with pandas.DataFrame or pandas.read_csv."
            )
        if type(source).__module__.startswith("pyarrow") and hasattr(source, "column_names"):
            source = source.to_pandas()  # as an array it would lose its column names
        if not _library(source):
            source = as_array(what, source)
        self.shape: tuple[int, ...] = tuple(source.shape)
        if len(self.shape) not in (1, 2):
            raise ValueError(f"{what} must have the shape (rows, columns); got {self.shape}.")
        if 0 in self.shape[1:]:
            raise ValueError(f"{what} must have at least one column; got {self.shape}.")
        self._source = source
        if not _library(source):
            self._source = source[:, None] if source.ndim == 1 else source
            self.array = self._source if source.dtype.kind in "fiub" else None
        elif len(self.shape) == 2:
            self.names = list(source.columns)
            if twice := [name for name, count in Counter(self.names).items() if count > 1]:
                raise ValueError(f"{what} has duplicate column names: {some(twice)}. Rename them.")

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def width(self) -> int:
        return self.shape[1] if len(self.shape) == 2 else 1

    def label(self, position: int) -> str:
        if len(self.shape) == 1:
            return self.what
        name = int(position) if self.names is None else self.names[position]
        return f"Column {name!r} of {self.what}"

    def column(self, position: int) -> Column:
        source, library = self._source, _library(self._source)
        if not library:
            column = _from_array(source[:, position])
        elif library == "pandas":
            column = _from_pandas(source.iloc[:, position] if source.ndim == 2 else source)
        else:
            column = _from_polars(source.to_series(position) if len(self.shape) == 2 else source)
        if column.kind == "nested":
            raise TypeError(
                f"{self.label(position)} must hold one number or label per row; got "
                f"{column.present()[0]!r}. Spread its parts over columns of their own."
            )
        return column


def one_column(what: str, source: Any, rows: int) -> Column:
    if isinstance(source, str):
        raise TypeError(f"{what} must have one value per row; got {source!r}. Pass the column.")
    if np.isscalar(source):
        raise ValueError(f"{what} must have one value per row, {rows}; got only {source!s}.")
    frame = Frame(what, source)
    if frame.width != 1 or len(frame) != rows:
        advice = " Combine several columns into one, such as a text." * (frame.width > 1)
        raise ValueError(
            f"{what} must have one value per row, {rows}; got shape {frame.shape}.{advice}"
        )
    return frame.column(0)


def check_aligned(**named: Any) -> None:
    """Rows are matched by position, which pandas users do not expect when indexes differ."""
    indexed = [(n, v.index) for n, v in named.items() if _library(v) == "pandas" and _indexed(v)]
    for name, index in indexed[1:]:
        if len(index) == len(indexed[0][1]) and not index.equals(indexed[0][1]):
            raise ValueError(
                f"{indexed[0][0]} and {name} have different pandas indexes, so their rows may be "
                f"misaligned. Pass {name}.loc[{indexed[0][0]}.index] to match rows by label, or "
                f"{name}.to_numpy() if they are in the same order already."
            )


def disguise(texts: list[Any]) -> tuple[str, str] | None:
    """If most of these distinct texts are "dates" or "numbers": which, and the oddest one."""
    texts = [t.decode(errors="replace") if isinstance(t, bytes) else str(t) for t in texts]
    sample = texts[:: max(1, len(texts) // 2000)]
    sample = [text for text in sample if not _PLACEHOLDER.fullmatch(text.strip())]
    for kind, pattern in (("dates", _DATE), ("numbers", _NUMBER)):
        alike = [text for text in sample if pattern.fullmatch(text.strip())]
        if alike and 2 * len(alike) >= len(sample):
            strays = (text for text in texts if not pattern.fullmatch(text.strip()))
            untidy = (text for text in alike if not re.fullmatch(r"-?\d+\.?\d*", text))
            return kind, next(strays, next(untidy, alike[0]))
    measured = [found for text in sample if (found := _WITH_UNIT.fullmatch(text.strip()))]
    for unit, count in Counter(found["unit"] for found in measured).most_common(1):
        if count > _FEW_SIZES and 2 * count > len(sample) and unit != "th":
            return "numbers", next(found[0] for found in measured if found["unit"] == unit)
    return None


def as_array(what: str, source: Any) -> np.ndarray:
    if isinstance(source, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(source), np.array(None), source.data)
    try:
        array = np.asarray(source)
    except ValueError as error:
        raise ValueError(f"{what} must have rows of equal length: {error}") from None
    if array.dtype.kind == "c":
        raise ValueError(f"{what} must hold real numbers; got {array.dtype}.")
    if array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32):  # JAX's bfloat16
        return array.astype(np.float32)
    if array.dtype.kind in "US" and not isinstance(source, np.ndarray):
        return np.asarray(source, object)  # NumPy turns the numbers in a mixed list into text
    return array


def _library(source: Any) -> str | None:
    for kind in type(source).__mro__:
        if (name := kind.__module__.partition(".")[0]) in ("pandas", "polars"):
            return name
    return None


def _indexed(source: Any) -> bool:
    return hasattr(source, "iloc")


def _from_pandas(series: Any) -> Column:
    missing, dtype = np.asarray(series.isna()), series.dtype
    if dtype.name == "category":
        coded = getattr(series, "cat", series)
        if not len(coded.categories):
            return Column(np.zeros(len(missing)), missing, "float")
        levels = _from_pandas(coded.categories).values
        return Column(levels[np.asarray(coded.codes)], missing, "category")
    if str(dtype).startswith("dictionary<"):  # Arrow's categories
        return _from_pandas(series.astype(object).astype("category"))
    if isinstance(dtype, np.dtype):
        return _from_array(series.to_numpy(), missing)
    if dtype.kind in "fiub" and hasattr(dtype, "numpy_dtype"):
        zero = dtype.numpy_dtype.type(0)
        return _from_array(series.to_numpy(dtype.numpy_dtype, na_value=zero), missing)
    return _from_array(series.to_numpy(object), missing)


def _from_polars(series: Any) -> Column:
    missing, dtype = series.is_null().to_numpy(), series.dtype
    if (dtype.is_integer() and "128" not in str(dtype)) or str(dtype) == "Boolean":
        return _from_array(series.fill_null(strategy="zero").to_numpy(), missing)
    if dtype.is_float():
        return _from_array(series.to_numpy(), missing)
    values = np.fromiter(series.to_list(), object, len(series))
    if str(dtype).startswith(("Categorical", "Enum")):
        return Column(values, missing, "category")
    return _from_array(values, missing)


def _from_array(values: np.ndarray, missing: np.ndarray | None = None) -> Column:
    code = values.dtype.kind
    if code == "c":
        raise ValueError(f"Columns must hold real numbers; got {values.dtype}.")
    if code in "OT":
        return _from_objects(values.astype(object, copy=False), missing)
    if missing is None:
        missing = np.zeros(len(values), bool)
    if code in "fMm":
        missing = missing | np.isnan(values)
    kinds = {"f": "float", "i": "integer", "u": "integer", "b": "bool", "M": "time", "m": "time"}
    return Column(values, missing, kinds.get(code, "text"))


def _from_objects(values: np.ndarray, missing: np.ndarray | None) -> Column:
    if missing is None:
        missing = np.fromiter(map(_is_missing, values), bool, len(values))
    present = values[~missing]
    types = set(map(type, present))
    numeric: list[tuple[Any, Any]] = [
        (bool | np.bool_, bool),
        (Integral, np.int64),
        (Real | Decimal | np.bool_, np.float64),
    ]
    for accepted, dtype in numeric:
        if all(issubclass(kind, accepted) for kind in types):
            numbers = np.zeros(len(values), dtype)
            try:
                numbers[~missing] = present
            except OverflowError:
                return Column(values, missing, "integer")
            return _from_array(numbers, missing)
    if not all(issubclass(kind, Hashable) for kind in types):
        return Column(values, missing, "nested")
    times = datetime.date | datetime.time | datetime.timedelta | np.datetime64
    is_time = all(issubclass(kind, times) or kind.__name__ == "Period" for kind in types)
    return Column(values, missing, "time" if is_time else "text")


def _is_missing(value: Any) -> bool:
    if isinstance(value, float | np.floating | np.datetime64):
        return bool(np.isnan(value))
    return value is None or type(value).__name__ in ("NAType", "NaTType")
