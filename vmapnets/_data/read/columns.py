"""One column of an array, of pandas or of Polars as plain NumPy values and their gaps."""

import datetime
from collections.abc import Hashable
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from types import UnionType
from typing import TYPE_CHECKING

import numpy as np

from vmapnets._util.arrays import ROWS, Floats, Mask, Values

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl


@dataclass(frozen=True)
class Column:
    """One column. `kind` is float, integer, bool, text, category, time or nested."""

    values: Values[ROWS]  # arbitrary where missing
    missing: Mask[ROWS]
    kind: str

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("float", "integer", "bool")

    @property
    def holds_numbers(self) -> bool:
        """Also as its categories."""
        return self.is_numeric or self.values.dtype.kind in "fiub"

    def present(self) -> Values[ROWS]:
        return self.values[~self.missing] if self.missing.any() else self.values

    def floats(self) -> Floats[ROWS]:
        result = np.full(len(self.values), np.nan)
        result[~self.missing] = self.present()
        return result


def from_pandas(series: "pd.Series | pd.Index") -> Column:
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
