"""Reads `per=vn.EACH` and `per=vn.ALL` as the keys that they stand for.

The datasets of `vn.EACH` are put end to end, in the order of their keys, and each argument becomes
one Frame. From there on they are rows with keys like any others, until a prediction is cut up.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.read import labels
from vmapnets._data.read.frames import Column, Frame, check_aligned, from_array, readable
from vmapnets._data.read.inputs import frame_of
from vmapnets._settings.options import ALL, EACH, DataArguments, Last
from vmapnets._util import checks
from vmapnets._util.arrays import COLUMNS, KEYS, ROWS, Data, Floats, Ints, Predicted, Values
from vmapnets._util.grouping import offsets

_BY_DATASET = ("X", "y", "sample_weight", "groups")  # the arguments that have an axis of datasets
_FORMS = "an array with a leading axis of datasets, or a list or a dict of them"


@dataclass(frozen=True)
class Datasets:
    """Takes the place of `vn.EACH` or `vn.ALL`. The rows of one key follow those of another."""

    keys: Values[KEYS]
    counts: Ints[KEYS]  # the rows of each key
    # This has the datasets of each argument as the user passed them. It is empty under `vn.ALL`,
    # where every key has the same rows, and X holds them only once.
    parts: dict[str, Any] = field(default_factory=dict)
    places: dict[Any, int] | None = None  # the user's keys in their order, if X was a dict

    @classmethod
    def sharing(cls, keys: Values[KEYS], rows: int) -> "Datasets":
        """Return what `vn.ALL` stands for."""
        way_out = "Pass fewer rows at a time, or select some keys."
        checks.require_memory("A prediction by every key", 12.0 * len(keys) * rows, way_out)
        return cls(keys, np.full(len(keys), rows))

    def locate(self, row: int | np.integer) -> tuple[int, int]:
        """Return the position of a row's dataset, and the row's number within that dataset."""
        place = int(np.searchsorted(self.counts.cumsum(), row, "right"))
        return place, int(row - self.counts[:place].sum())

    def name(self, place: int | np.integer) -> str:
        return f"dataset {checks.some([self.keys[place]])}"

    def name_row(self, row: int | np.integer) -> str:
        place, within = self.locate(row)
        return f"row {within} of {self.name(place)}"


RowKeys = Data | Datasets | None  # the argument `per`, once `vn.EACH` or `vn.ALL` has been read


def by_dataset(per: object, values: Values, axis: int = 0) -> Predicted:
    """Cut a result along its axis of rows, into the form in which the datasets came."""
    if not isinstance(per, Datasets):
        return values
    if not isinstance(per.parts.get("X"), list):
        before, after = values.shape[:axis], values.shape[axis + 1 :]
        return values.reshape(*before, len(per.keys), per.counts.max(initial=0), *after)
    pieces = np.split(values, per.counts.cumsum()[:-1], axis)
    return pieces if per.places is None else {key: pieces[i] for key, i in per.places.items()}


def joined(given: DataArguments) -> DataArguments:
    """Put the datasets of `vn.EACH` end to end. Arguments with any other `per` stay as they are."""
    if given.per is ALL:
        raise ValueError(
            "per=vn.ALL is only for predict and evaluate. Pass a key for each row, or vn.EACH with "
            "a dataset for each key."
        )
    if given.per is not EACH:
        return given
    if not isinstance(given.validation, str | Real | Last | None):
        raise ValueError(
            "With per=vn.EACH, validation must be a fraction, vn.last(fraction) or None, which "
            "applies within each dataset. To choose the rows, put them last in their datasets."
        )
    passed = {name: _by_index(name, getattr(given, name)) for name in _BY_DATASET}
    passed = {name: own for name, own in passed.items() if own is not None or name == "X"}
    keys, places = _keys_of(passed["X"])
    parts = {name: _parts(name, own, places) for name, own in passed.items()}
    if keys is None:
        keys = np.arange(len(parts["X"]))
    if not len(keys):
        raise ValueError("With per=vn.EACH, X must have at least one dataset; got none.")
    datasets = Datasets(keys, np.zeros(len(keys), np.int64), parts, places)
    frames, counts = {}, {}
    for name, own in parts.items():
        if len(own) != len(keys):
            lacking = datasets.name(len(own)) if len(own) < len(keys) else f"dataset {len(keys)}"
            raise ValueError(
                f"X has {len(keys):,} datasets and {name} has {len(own):,}, so one of them lacks "
                f"{lacking}. With per=vn.EACH, {name} must be {_FORMS}."
            )
        read: Any = _of_list if isinstance(own, list) else _of_array
        frames[name], counts[name] = read(name, own, datasets)
    datasets = replace(datasets, counts=counts["X"])
    _check_rows(datasets, counts, may_be_empty=given.y is None)
    for frame in frames.values():
        frame.name_row = datasets.name_row
    return given._replace(per=datasets, **frames)  # type: ignore[arg-type]


def _by_index(name: str, source: Any) -> Any:
    """Turn a pandas Series of datasets into a dict, unless its index only numbers them."""
    if not (hasattr(source, "iloc") and source.ndim == 1 and source.dtype == object):
        return source
    if not source.index.is_unique:
        raise ValueError(f"The index of {name} names its datasets, and must have each name once.")
    return list(source) if list(source.index) == list(range(len(source))) else source.to_dict()


def _keys_of(X: object) -> tuple[Values[KEYS] | None, dict[Any, int] | None]:
    """Return the sorted keys of a dict, and the place of each of its keys among them."""
    if not isinstance(X, Mapping):
        return None, None
    keys, places = labels.factorize(from_array(labels.objects(list(X))))
    if len(keys) < len(X):
        raise ValueError(
            f"The datasets of X need distinct names, and none may be missing; got {checks.some(X)}."
        )
    labels.warn_of_lookalikes("The dict X", keys)
    return keys, dict(zip(X, places.tolist(), strict=True))


def _parts(name: str, source: Any, places: dict[Any, int] | None) -> Values | list[Any]:
    """Return an argument's datasets in the order of their keys, as one array or as a list."""
    if isinstance(source, Mapping) != (places is not None):
        raise TypeError(
            f"Datasets are matched by their names, so X and {name} must both be dicts, or neither; "
            f"got a {type(source).__name__} for {name}."
        )
    if places is not None:
        if unshared := [key for key in (*places, *source) if (key in places) != (key in source)]:
            raise ValueError(f"Only one of X and {name} has the datasets {checks.some(unshared)}.")
        return [source[key] for key in sorted(places, key=places.__getitem__)]
    is_array = hasattr(source, "__array__") and not hasattr(source, "columns")
    if hasattr(source, "ngroups"):
        raise TypeError(f"With per=vn.EACH, pass a pandas GroupBy as dict(list({name})).")
    if not is_array and (hasattr(source, "shape") or not isinstance(source, Iterable)):
        raise TypeError(
            f"With per=vn.EACH, {name} must be {_FORMS}; got a {type(source).__name__}. For one "
            "table of all the datasets, pass the column of their keys as per."
        )
    if not is_array:
        return list(source)
    array = source if np.ma.isMaskedArray(source) else readable(name, np.asarray(source))
    if array.dtype == object and array.ndim == 1:
        return list(array)
    axes = array.ndim + bool(array.dtype.names)  # The fields of records are their columns.
    if axes not in ((3,) if name == "X" else (2, 3)):
        shape = "(datasets, rows, columns)" if name == "X" else "(datasets, rows)"
        advice = (
            "For one column, pass X[..., None]. For an X that all keys share, predict with "
            "per=vn.ALL, or train with a column of y for each network and per_target=True."
        )
        raise ValueError(
            f"With per=vn.EACH, {name} must have the shape {shape}; got {array.shape}."
            + f" {advice}" * (name == "X" and axes == 2)
        )
    return array


def _of_array(name: str, array: Values, datasets: Datasets) -> tuple[Frame, Ints[KEYS]]:
    """Merge the first two axes. That copies nothing if one dataset begins where another ends."""
    count, rows = array.shape[:2]
    is_joined = min(count, rows) <= 1 or array.strides[0] == rows * array.strides[1]
    if not is_joined and not np.ma.isMaskedArray(array):
        array = matrices.contiguous(array, array.dtype)
    return Frame(name, array.reshape(count * rows, *array.shape[2:])), np.full(count, rows)


def _of_list(name: str, sources: list[Any], datasets: Datasets) -> tuple[Frame, Ints[KEYS]]:
    frames: list[Frame] = []
    try:
        for source, X in zip(sources, datasets.parts["X"], strict=True):
            if name != "X":
                check_aligned(X=X, **{name: source})
            is_table = name == "X" and (not isinstance(source, Sequence) or len(source))
            frames.append(frame_of(source) if is_table else Frame(name, source))
    except (TypeError, ValueError) as error:
        raise type(error)(f"In {datasets.name(len(frames))}: {error}") from None
    counts = np.array(list(map(len, frames)))
    places = np.flatnonzero(counts).tolist() or [0]
    first = frames[places[0]]
    for place in places:
        if difference := _other_columns(frames[place], first):
            raise ValueError(
                f"All datasets must have the same columns, and {name} of {datasets.name(place)} "
                f"differs from that of {datasets.name(places[0])}: {difference}."
            )
    arrays: list[Any] = [frames[place].array for place in places]
    if any(array is None for array in arrays):
        return JoinedFrame({place: frames[place] for place in places}, datasets), counts
    dtype = np.result_type(*{array.dtype for array in arrays})
    matrices.require_memory_for((int(counts.sum()), first.width), dtype)
    return Frame(name, np.concatenate(arrays).reshape(counts.sum(), *first.shape[1:])), counts


def _other_columns(frame: Frame, first: Frame) -> str | None:
    """Say how a dataset's columns differ from the first one's. A single target needs no name."""
    if frame.names != first.names and (frame.what == "X" or first.width > 1):
        if frame.names is None or first.names is None:
            return "only one of them is a frame with column names"
        if absent := [name for name in first.names if name not in frame.names]:
            return f"it lacks {checks.some(absent)}"
        if extra := [name for name in frame.names if name not in first.names]:
            return f"it also has {checks.some(extra)}"
    if frame.shape[1:] != first.shape[1:]:
        return f"its shape is {frame.shape}, against {first.shape}"
    return None


def _check_rows(datasets: Datasets, counts: dict[str, Ints[KEYS]], may_be_empty: bool) -> None:
    for name, own in counts.items():
        for place in np.flatnonzero(own != datasets.counts)[:1]:
            raise ValueError(
                f"In {datasets.name(place)}, X has {datasets.counts[place]:,} rows and {name} has "
                f"{own[place]:,}. They must have as many."
            )
    if not may_be_empty and len(empty := np.flatnonzero(datasets.counts == 0)):
        raise ValueError(
            f"Every dataset needs a row, and {datasets.name(empty[0])} has none"
            + f", nor have {len(empty) - 1:,} more" * (len(empty) > 1)
            + ". Leave it out. In a dict, the others keep their keys."
        )


class JoinedFrame(Frame):
    """The frames of several datasets, read as one. Their columns are matched by name.

    Each is read by itself, since joining them in their library would lose the types of categories.
    """

    def __init__(self, frames: dict[int, Frame], datasets: Datasets) -> None:
        """`frames` has the datasets by their positions among the keys."""
        self._frames, self._datasets, first = frames, datasets, next(iter(frames.values()))
        self.what, self.names, self.array = first.what, first.names, None
        sizes = np.array([len(frame) for frame in frames.values()])
        self.shape = (int(sizes.sum()), *first.shape[1:])
        self._rows = list(map(slice, offsets(sizes).tolist(), sizes.cumsum().tolist()))
        columns, names = np.arange(first.width), first.names if first.width > 1 else None
        self._columns = [
            (frame, frame.positions(names, columns) if names else columns)
            for frame in frames.values()
        ]
        self._kinds = np.array([frame.plain_kinds()[own] for frame, own in self._columns])

    def take(self, rows: Ints[ROWS]) -> "JoinedFrame":
        """Return some rows, whose numbers must rise."""
        taken: dict[int, Frame] = {}
        for (place, frame), own in zip(self._frames.items(), self._rows, strict=True):
            start, end = np.searchsorted(rows, [own.start, own.stop])
            if start < end or not taken:  # The first frame stays, for the order of its columns.
                taken[place] = Frame(self.what, frame.take(rows[start:end] - own.start))
        return JoinedFrame(taken, self._datasets)

    def column(self, position: int) -> Column:
        columns = [frame.column(own[position]) for frame, own in self._columns]
        missing = np.concatenate([column.missing for column in columns])
        known = [i for i, column in enumerate(columns) if not column.missing.all()] or [0]
        first = columns[known[0]]
        for column, i in ((columns[i], i) for i in known):
            if _content(column) != _content(first):
                one, other = (self._datasets.name(list(self._frames)[at]) for at in (known[0], i))
                raise ValueError(
                    f"{self.label(position)} holds {_content(first)} in {one}, but "
                    f"{_content(column)} in {other}, such as {checks.some(column.present()[:1])}. "
                    "Give it one type in all datasets."
                )
        dtypes, kinds = {columns[i].values.dtype for i in known}, {columns[i].kind for i in known}
        is_uniform = len({"f" if dtype.kind in "iub" else dtype.kind for dtype in dtypes}) == 1
        values = np.zeros(len(self), np.result_type(*dtypes) if is_uniform else object)
        for i in known:
            values[self._rows[i]] = columns[i].values
        kind = next((k for k in ("float", "integer", "category") if k in kinds), first.kind)
        return Column(values, missing, kind)

    def plain_kinds(self) -> Values[COLUMNS]:
        kinds = np.where((self._kinds == "f").any(axis=0), "f", "i")
        return np.where((self._kinds == "").any(axis=0), "", kinds)

    def precisions(self) -> Floats[COLUMNS]:
        return np.min([frame.precisions()[own] for frame, own in self._columns], axis=0)

    def copy_numbers(
        self, positions: Ints[COLUMNS], matrix: Floats[ROWS, COLUMNS], into: Ints[COLUMNS]
    ) -> None:
        for (frame, own), rows in zip(self._columns, self._rows, strict=True):
            frame.copy_numbers(own[positions], matrix[rows], into)


def _content(column: Column) -> str:
    if column.is_numeric:
        return "numbers"
    if column.holds_numbers:
        return "numbered categories"
    return "times" if column.kind == "time" else "text"
