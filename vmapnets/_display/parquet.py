"""Lets a table go to Parquet, which takes one plain type for each column.

A column such as `patience` may hold "auto" beside 5. It keeps those values, so that masks and
lookups work, and becomes text only in the file.
"""

import operator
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
    return [j for j in candidates if _is_mixed(frame.iloc[:, j].tolist())]


def _is_mixed(column: list[object]) -> bool:
    kinds = set()
    for value in {id(value): value for value in column}.values():
        is_tuple, items = (True, value) if isinstance(value, tuple) else (False, (value,))
        for item in (item for item in items if item is not None):
            kinds.add((is_tuple, float if isinstance(item, Real) else type(item)))
    return len(kinds) > 1 or (False, Quantiles) in kinds
