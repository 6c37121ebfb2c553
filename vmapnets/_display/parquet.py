"""Lets a table go to Parquet, which takes one plain type for each column.

A column such as `patience` may hold "auto" beside 5. It keeps those values, so that masks and
lookups work, and becomes text only in the file.
"""

import operator
from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from vmapnets._settings.losses import Quantiles


class MixedFrame(pd.DataFrame):
    """A DataFrame whose `to_parquet` writes any column of mixed types as text."""

    @property
    def _constructor(self) -> Any:
        return writable_frame

    def to_parquet(self, *arguments: Any, **named: Any) -> Any:
        plain = self._plain()
        for j in _mixed_columns(plain):
            plain.isetitem(j, plain.iloc[:, j].map(str, na_action="ignore"))
        return plain.to_parquet(*arguments, **named)

    def __reduce__(self) -> Any:
        return operator.getitem, ([self._plain()], 0)  # A pickle names no private class.

    def _plain(self) -> pd.DataFrame:
        plain = pd.DataFrame(self).copy()
        plain.attrs = self.attrs
        return plain


def writable_frame(*arguments: Any, **named: Any) -> pd.DataFrame:
    """Make a DataFrame, which is a plain one unless it has a column of mixed types."""
    frame = pd.DataFrame(*arguments, **named)
    return MixedFrame(frame) if _mixed_columns(frame) else frame


def _mixed_columns(frame: pd.DataFrame) -> list[int]:
    candidates = (j for j, dtype in enumerate(frame.dtypes) if dtype == np.dtype(object))
    return [j for j in candidates if is_mixed(frame.iloc[:, j].tolist())]


def is_mixed(column: Collection[Any]) -> bool:
    if getattr(column, "dtype", object) != np.dtype(object):
        return False
    kinds = set(map(type, column)) - {type(None)}
    if kinds == {tuple}:  # Parquet takes these as lists.
        kinds = {type(item) for value in column for item in value or ()}
    return Quantiles in kinds or len({Real if issubclass(k, Real) else k for k in kinds}) > 1
