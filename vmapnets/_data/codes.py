"""One column of X as numbers: its values, or the number of each row's level."""

import numpy as np

from vmapnets._arrays import LEVELS, ROWS, Floats, Values
from vmapnets._data import labels
from vmapnets._data.columns import Column
from vmapnets._data.disguises import disguise, odd_one


def fit_column(column: Column, label: str) -> tuple[Values[LEVELS] | None, Floats[ROWS]]:
    if column.is_numeric or column.missing.all():
        return None, encode_column(column, None, label)
    levels, codes = labels.factorize(column)
    cause = disguise(levels.tolist()) if column.kind == "text" else None
    if column.kind == "time" or (cause and cause[0] == "dates"):
        raise ValueError(
            f"{label} holds dates or times, such as {str(levels[0])!r}. Turn them into numbers "
            "(days since a start, month, weekday), or drop the column."
        )
    if cause:
        raise ValueError(
            f"{label} is text that looks like numbers, with values such as {cause[1]!r}. Have "
            "read_csv parse it (decimal=, thousands=, na_values=), or mend it with .str.replace "
            "before pandas.to_numeric. If these are codes, give it the category dtype, in a frame."
        )
    rows = int((codes >= 0).sum())
    if rows >= 10 and len(levels) > 0.9 * rows:
        raise ValueError(
            f"{label} has {len(levels)} different values in {rows} rows, so it looks like an ID "
            "per row, from which nothing can be learned. Drop the column."
        )
    labels.warn_of_twins(label, levels)
    return levels, np.where(codes == labels.MISSING, np.nan, codes)


def encode_column(column: Column, levels: Values[LEVELS] | None, label: str) -> Floats[ROWS]:
    if column.missing.all():
        return np.full(len(column.values), np.nan)
    if levels is not None:
        if column.holds_numbers and all(isinstance(level, str) for level in levels):
            raise ValueError(
                f"{label} was text in training; got numbers. Pass the same levels: read_csv keeps "
                "them as text with dtype={name: str}."
            )
        if not column.holds_numbers and levels.dtype.kind in "fiub":
            raise ValueError(
                f"{label} had numbers as its categories in training; got "
                f"{column.present()[0]!r}. Pass the same levels."
            )
        codes = labels.lookup(levels, column)
        if (new := column.values[codes == labels.UNKNOWN]).size:
            labels.require_same_type(label, "level", levels, new)
            labels.warn_of_twins(label, dict.fromkeys(new), levels)
        return np.where(codes == labels.MISSING, np.nan, np.where(codes < 0, len(levels), codes))
    if not column.holds_numbers:
        example = odd_one(column.present().tolist())
        raise ValueError(f"{label} was numeric in training; got {example!r}. Convert it.")
    return column.floats()
