"""Stores many MLPs as a table, with a row for each MLP and a column for each field."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vmapnets._settings.mlp import FIELDS, MLP, from_checked
from vmapnets._util.arrays import MLPS, Ints, N, Values
from vmapnets._util.grouping import combinations, distinct, renumbered

_SHARED = [name for name in FIELDS if name != "seed"]  # the fields that make a configuration
# This reads those fields from a list of MLPs. It is made with `eval` because Python reads a slot
# that the code names in a third of the time that `attrgetter` takes.
_read_shared = eval(f"lambda mlps: [(mlp.{', mlp.'.join(_SHARED)}) for mlp in mlps]")


def as_mlp(item: object) -> MLP:
    if isinstance(item, MLP):
        return item
    if isinstance(item, Mapping):
        return MLP(**item)
    raise TypeError(f"mlps must hold MLPs or dicts of their fields; got {item!r}.")


@dataclass(frozen=True)
class Settings:
    """A table of MLPs: each field's distinct `values`, and each row's index into them."""

    values: dict[str, list[Any]]
    codes: dict[str, Ints[MLPS]]

    @classmethod
    def of(cls, mlps: Iterable[object]) -> "Settings":
        rows = [item if type(item) is MLP else as_mlp(item) for item in mlps]
        if not rows:
            raise ValueError("mlps must hold at least one MLP; got none.")
        shared = _read_shared(rows)
        # Often only the seeds differ, which is quicker to count than to hash.
        is_one = shared[0] == shared[-1] and shared.count(shared[0]) == len(rows)
        kinds, which = (shared[:1], np.zeros(len(rows), np.intp)) if is_one else distinct(shared)
        found = {"seed": distinct([mlp.seed for mlp in rows])}
        for name, column in zip(_SHARED, zip(*kinds, strict=True), strict=True):
            values, codes = distinct(column)
            found[name] = values, codes.take(which)
        return cls({n: found[n][0] for n in FIELDS}, {n: found[n][1] for n in FIELDS})

    @classmethod
    def joined(cls, parts: Sequence["Settings"]) -> "Settings":
        """Concatenate the rows of several tables."""
        values, codes = {}, {}
        for name in FIELDS:
            lists = [part.values[name] for part in parts]
            starts = np.cumsum([0, *map(len, lists)])
            values[name], which = distinct([value for listed in lists for value in listed])
            each = zip(parts, starts, strict=False)
            codes[name] = np.concatenate([which[start + part.codes[name]] for part, start in each])
        return cls(values, codes)

    def __len__(self) -> int:
        return len(self.codes["seed"])

    def value(self, name: str, row: int | np.integer) -> Any:
        return self.values[name][self.codes[name][row]]

    def mlp(self, row: int | np.integer) -> MLP:
        return from_checked(self.value(name, row) for name in FIELDS)

    def column(self, name: str, convert: Callable[[Any], object] | None = None) -> Values:
        """Return a field as an array. `convert` is called once for each distinct value."""
        values = self.values[name]
        return np.array(list(map(convert, values)) if convert else values).take(self.codes[name], 0)

    def configurations(self) -> Ints[MLPS]:
        """Number the rows so that those that differ only in their seed share a number."""
        return self.combinations(_SHARED)[1]

    def combinations(self, names: list[str]) -> tuple[Ints[N], Ints[MLPS]]:
        """Group the rows by these fields. Return each group's first row, and each row's group."""
        varying = [name for name in names if len(self.values[name]) > 1]
        return combinations(*(self.codes[name] for name in varying or names[:1]))

    def with_values(self, name: str, convert: Callable[[Any], object]) -> "Settings":
        """Convert a field's values. Those that become equal stay apart, as do configurations."""
        return Settings(self.values | {name: list(map(convert, self.values[name]))}, self.codes)

    def converted(self, name: str, convert: Callable[[Any], Hashable]) -> "Settings":
        """Convert a field's values, and merge those that become equal."""
        values, which = distinct(list(map(convert, self.values[name])))
        return Settings(self.values | {name: values}, self.codes | {name: which[self.codes[name]]})

    def take(self, rows: Ints[MLPS]) -> "Settings":
        codes: dict[str, Ints[MLPS]]
        values, codes = {}, {}
        for name in FIELDS:
            used, codes[name] = renumbered(self.codes[name].take(rows))
            values[name] = [self.values[name][code] for code in used.tolist()]
        return Settings(values, codes)
