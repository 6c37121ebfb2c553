"""Classes, keys, groups and categories: distinct values, and lookups by value."""

import datetime
import unicodedata
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from vmapnets._data.columns import Column
from vmapnets._settings.checks import warn
from vmapnets._settings.table import distinct

MISSING, UNKNOWN = -1, -2


def factorize(column: Column) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct values, and each row's position among them or MISSING."""
    present = column.present()
    if present.dtype == object:
        values, found = distinct(present.tolist())
        try:
            order = sorted(range(len(values)), key=values.__getitem__)
        except TypeError:
            order = sorted(range(len(values)), key=lambda i: repr(values[i]))
        levels = objects([values[i] for i in order])
        found = np.argsort(np.array(order, np.int64))[found]
    else:
        levels, found = np.unique(present, return_inverse=True)
        if levels.dtype.kind in "US":
            levels = levels.astype(object)
    codes = np.full(len(column.values), MISSING, np.int32)
    codes[~column.missing] = found
    return levels, codes


def lookup(levels: np.ndarray, column: Column) -> np.ndarray:
    """Each row's position in `levels`, or MISSING, or UNKNOWN."""
    values, codes = factorize(column)
    return np.append(positions(levels, values), np.int32(MISSING))[codes]


def positions(levels: np.ndarray, values: Any) -> np.ndarray:
    known = {_comparable(level): i for i, level in enumerate(levels)}
    return np.array([known.get(_comparable(value), UNKNOWN) for value in values], np.int32)


def warn_of_twins(label: str, values: Iterable[Any], known: Iterable[Any] | None = None) -> None:
    """Texts that differ only in spaces, case and the like are rarely meant to differ.

    Twins are sought among `values`, or else between them and the `known` levels.
    """
    texts = [value for value in values if isinstance(value, str)]
    levels = texts if known is None else [level for level in known if isinstance(level, str)]
    by_look = {_look(level): level for level in levels}
    for text in texts:
        if (twin := by_look.get(_look(text), text)) != text:
            warn(
                f"{label} has {text!r}, which counts as a different value from {twin!r}. If they "
                "are the same, clean the column, as with .str.strip().str.normalize('NFKC')."
            )
            return


def decode(levels: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The labels for `codes` in their own dtype, or as objects with None where MISSING."""
    if (codes >= 0).all():
        return levels[codes]
    listed = list(levels) if levels.dtype.kind in "Mm" else levels.tolist()
    return objects([*listed, None])[codes]


def objects(items: Any) -> np.ndarray:
    """A 1-D array of objects, even if they are sequences."""
    return np.fromiter(items, object, len(items))


def _look(text: str) -> str:
    """Case is left to tell short codes apart, such as the genotypes "Aa" and "aa"."""
    text = unicodedata.normalize("NFKC", text).strip().rstrip(".\0")
    return text.lstrip("0") if text.isdigit() else text.casefold() if len(text) > 2 else text


def _comparable(value: Any) -> Hashable:
    """One spelling for a moment, be it from NumPy, pandas or the standard library."""
    if isinstance(value, datetime.date) and getattr(value, "tzinfo", None) is None:
        value = value.to_datetime64() if hasattr(value, "to_datetime64") else np.datetime64(value)
    if isinstance(value, np.datetime64):
        seconds = value.astype("datetime64[s]")
        return "moment", seconds.astype(np.int64), (value - seconds) / np.timedelta64(1, "ns")
    return value
