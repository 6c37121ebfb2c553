"""Lets a table go to Parquet, which takes one plain type for each column.

A column such as `patience` may hold "auto" beside 5. It keeps those values, so that masks and
lookups work, and becomes text only in the file.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from vmapnets._settings.losses import Quantiles
from vmapnets._util.arrays import Data


class MixedFrame(pd.DataFrame):
    """A DataFrame whose `to_parquet` writes any column of mixed types as text."""

    @property
    def _constructor(self) -> type["MixedFrame"]:
        return MixedFrame

    def to_parquet(self, *arguments: Any, **named: Any) -> Any:
        plain = pd.DataFrame(self).copy()
        for name in [name for name, column in plain.items() if _is_mixed(column.to_numpy())]:
            plain[name] = plain[name].map(str, na_action="ignore")
        return plain.to_parquet(*arguments, **named)

    def __reduce__(self) -> Any:
        return pd.DataFrame, (pd.DataFrame(self),)  # A pickle names no private class.


def writable_frame(columns: Mapping[str, Data]) -> pd.DataFrame:
    return (MixedFrame if any(map(_is_mixed, columns.values())) else pd.DataFrame)(columns)


def _is_mixed(column: Data) -> bool:
    if not isinstance(column, np.ndarray) or column.dtype != object:
        return False
    kinds = set()
    for value in {id(value): value for value in column.tolist()}.values():
        is_tuple = isinstance(value, tuple)
        for item in (item for item in (value if is_tuple else [value]) if item is not None):
            kinds.add((is_tuple, float if isinstance(item, Real) else type(item)))
    return len(kinds) > 1 or (False, Quantiles) in kinds
