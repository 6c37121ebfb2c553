"""Finds and looks up the levels, or distinct values, of classes, keys, groups and categories."""

import datetime
import re
import unicodedata
from collections.abc import Collection, Hashable, Iterable, Sequence
from decimal import Decimal, InvalidOperation
from numbers import Real

import numpy as np

from vmapnets._data.read.frames import Column
from vmapnets._util.arrays import LEVELS, ROWS, Ints, N, Values
from vmapnets._util.checks import some, warn
from vmapnets._util.grouping import distinct

MISSING, UNKNOWN = -1, -2
_MIDNIGHT = re.compile(r"[T ]00:00(:00(\.0+)?)?$")


def factorize(column: Column) -> tuple[Values[LEVELS], Ints[ROWS]]:
    """Return the sorted distinct values, and each row's index among them or MISSING."""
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


def lookup(levels: Values[LEVELS], column: Column) -> Ints[ROWS]:
    """Return each row's index in `levels`, or MISSING, or UNKNOWN."""
    values, codes = factorize(column)
    return np.append(positions(levels, values), np.int32(MISSING))[codes]


def positions(levels: Values[LEVELS], values: Iterable[object]) -> Ints[N]:
    known = {comparable(level): i for i, level in enumerate(levels)}
    return np.array([known.get(comparable(value), UNKNOWN) for value in values], np.int32)


def united(label: str, lists: Sequence[Values[LEVELS]]) -> Values[LEVELS]:
    """Return the sorted union of several lists of levels."""
    found = lists[0]
    for levels in lists[1:]:
        if not len(new := levels[positions(found, levels) < 0]):
            continue
        if pair := retyped(found, new):
            raise ValueError(f"{label} has {pair[1]} in one, and {pair[0]} in another")
        if new.dtype.kind == found.dtype.kind:
            both = np.concatenate([found, new])
        else:
            both = objects([*_listed(found), *_listed(new)])
        found = factorize(Column(both, np.zeros(len(both), bool), "category"))[0]
    return found


def retyped(levels: Values[LEVELS], unknown: Iterable[object]) -> tuple[str, str] | None:
    """Find a value that is a known level in another type, such as 7 for "7". Return both reprs."""
    values = list(dict.fromkeys(unknown))
    kinds = set(map(_family, set(map(type, levels))))
    if len(kinds.union(map(_family, set(map(type, values))))) < 2:
        return None
    by_spelling = {(_spelling(level), _family(type(level))): level for level in levels}
    for value in values:
        for kind in kinds - {_family(type(value))}:
            if (level := by_spelling.get((_spelling(value), kind))) is not None:
                return some([value]), some([level])
    return None


def require_same_type(
    label: str, noun: str, levels: Values[LEVELS], unknown: Iterable[object]
) -> None:
    if pair := retyped(levels, unknown):
        raise ValueError(
            f"{label} has the {noun} {pair[0]}, which was {pair[1]} in training. Convert it "
            "to the type that it had then."
        )


def warn_of_lookalikes(
    label: str, values: Iterable[object], known: Iterable[object] | None = None
) -> None:
    """Warn of two values that differ only in type, spaces, case or the like.

    The pair is sought among `values`, or between them and the `known` levels if those are given.
    """
    if isinstance(values, np.ndarray) and values.dtype != object:
        return
    values = list(values)
    if known is None and (pair := retyped(objects(values), values)):
        warn(
            f"{label} has both {pair[0]} and {pair[1]}, which count as different values. If they "
            "are the same, give the column one type, as with .astype(str)."
        )
        return
    texts = [value for value in values if isinstance(value, str)]
    levels = texts if known is None else [level for level in known if isinstance(level, str)]
    by_normalised = {_normalised(level): level for level in levels}
    for text in texts:
        if (twin := by_normalised.get(_normalised(text), text)) != text:
            warn(
                f"{label} has {text!r}, which counts as a different value from {twin!r}. If they "
                "are the same, clean the column, as with "
                ".str.normalize('NFKC').str.strip().str.rstrip('.').str.casefold(), and "
                ".str.lstrip('0') for codes."
            )
            return


def decode(levels: Values[LEVELS], codes: Ints) -> Values:
    """Return the labels of `codes`. If any is MISSING, return objects, with None for those."""
    if (codes >= 0).all():
        return levels[codes]
    return objects([*_listed(levels), None])[codes]


def objects(items: Collection[object]) -> Values[N]:
    """Return a 1-D array of objects, even if the items are sequences."""
    return np.fromiter(items, object, len(items))


def _listed(levels: Values[LEVELS]) -> list[object]:
    return list(levels) if levels.dtype.kind in "Mm" else levels.tolist()


def _normalised(text: str) -> str:
    """Remove what makes lookalikes differ. Short codes, such as "Aa" and "aa", keep their case."""
    text = unicodedata.normalize("NFKC", text).strip().rstrip(".\0")
    return text.lstrip("0") if text.isdigit() else text.casefold() if len(text) > 2 else text


def _family(kind: type) -> str:
    """Name the family of a type. Within one family, equal values compare equal."""
    if issubclass(kind, str | bytes):
        return "text"
    if issubclass(kind, np.float32 | np.float16):
        return "short number"
    return "number" if issubclass(kind, Real | np.bool_) else kind.__name__


def _spelling(value: object) -> Hashable:
    """Return a key that a value shares with what a file reader might turn it into."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    try:
        number = Decimal(text)
    except InvalidOperation:
        return _MIDNIGHT.sub("", text.strip()).casefold()
    return number if number.is_finite() else text


def comparable(value: Hashable) -> Hashable:
    """Return a key that is equal for equal text and bytes, and for equal times of any library."""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, datetime.date) and getattr(value, "tzinfo", None) is None:
        value = value.to_datetime64() if hasattr(value, "to_datetime64") else np.datetime64(value)
    if isinstance(value, np.datetime64):
        seconds = value.astype("datetime64[s]")
        return "moment", seconds.astype(np.int64), (value - seconds) / np.timedelta64(1, "ns")
    return value
