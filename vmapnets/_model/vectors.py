"""Defines a column with a float32 vector of any length for each member."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from vmapnets._data.matrices import chunks
from vmapnets._util.arrays import MEMBERS, Floats, Ints, Mask, N, Values
from vmapnets._util.grouping import groups, offsets, stretches

_NOTHING = np.zeros(0, np.float32)
_FEW = 32  # Up to this many vectors are quicker to copy one by one than to find their neighbours.


@dataclass(frozen=True, eq=False)
class Vectors:
    """Each vector is a stretch of some flat buffer, such as the one that its job trained in.

    There is no Python object for a member, and selecting or replacing members copies no vector.
    A vector is replaced or extended but never changed, so columns may share buffers. A buffer lives
    for as long as any member lies in it. A length of zero means that the member has no vector.
    """

    buffers: Values[MEMBERS]  # Many members refer to the same buffer.
    buffer_ids: Ints[MEMBERS]  # the `id` of each buffer, which NumPy can compare
    starts: Ints[MEMBERS]
    lengths: Ints[MEMBERS]

    @classmethod
    def empty(cls, members: int) -> "Vectors":
        ids, starts, lengths = (np.zeros(members, np.int64) for _ in range(3))
        return cls(filled(members, _NOTHING), ids, starts, lengths)

    @classmethod
    def within(cls, buffer: Floats[N], starts: Ints[MEMBERS], lengths: Ints[MEMBERS]) -> "Vectors":
        """Refer to these stretches of one buffer, without copying them."""
        count = len(lengths)
        if not lengths.any():
            return cls.empty(count)
        ids = np.full(count, id(buffer), np.int64)
        return cls(filled(count, buffer), ids, starts.astype(np.int64), lengths.astype(np.int64))

    @classmethod
    def packed(cls, buffer: Floats[N], lengths: Ints[MEMBERS]) -> "Vectors":
        """Refer to vectors that lie end to end in the buffer."""
        return cls.within(buffer, offsets(lengths), lengths)

    @classmethod
    def of_rows(cls, matrix: Floats[MEMBERS, N]) -> "Vectors":
        return cls.packed(matrix.reshape(-1), np.full(len(matrix), matrix.shape[1]))

    @classmethod
    def of(cls, vectors: Iterable[Floats[N]]) -> "Vectors":
        """Copy separate arrays into one buffer."""
        arrays = list(vectors)
        buffer = np.concatenate([_NOTHING, *arrays], dtype=np.float32)
        return cls.packed(buffer, np.array([len(array) for array in arrays], np.int64))

    @classmethod
    def joined(cls, parts: Iterable["Vectors"]) -> "Vectors":
        return cls(*map(np.concatenate, zip(*(part._columns() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, member: int | np.integer) -> Floats[N]:
        start = self.starts[member]
        return self.buffers[member][start : start + self.lengths[member]]

    def __iter__(self) -> Iterator[Floats[N]]:
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[Callable[..., "Vectors"], tuple[Floats[N], Ints[MEMBERS]]]:
        """Pickle only the members' own stretches of the buffers."""
        return Vectors.packed, (self.flat(), self.lengths)

    def take(self, members: Ints[MEMBERS] | Mask[MEMBERS]) -> "Vectors":
        return Vectors(*[column[members] for column in self._columns()])

    def put(self, members: Ints[MEMBERS] | Mask[MEMBERS], other: "Vectors") -> None:
        for own, given in zip(self._columns(), other._columns(), strict=True):
            own[members] = given

    def drop(self, members: Mask[MEMBERS]) -> None:
        self.put(members, _NONE)

    def where(self, mask: Mask[MEMBERS], other: "Vectors") -> "Vectors":
        """Return these vectors where `mask` is set, and those of `other` elsewhere."""
        pairs = zip(self._columns(), other._columns(), strict=True)
        return Vectors(*(np.where(mask, own, given) for own, given in pairs))

    def lies_at(self, other: "Vectors") -> Mask[MEMBERS]:
        """Return which members have the very same stretch of memory here and in `other`."""
        same_start = (self.buffer_ids == other.buffer_ids) & (self.starts == other.starts)
        return same_start & (self.lengths == other.lengths)

    def flat(self) -> Floats[N]:
        """Copy all the vectors end to end. Neighbours in a buffer are copied as one run."""
        if len(self) <= _FEW:
            return np.concatenate([_NOTHING, *self])
        present = np.flatnonzero(self.lengths)
        ids, starts = self.buffer_ids[present], self.starts[present]
        ends = starts + self.lengths[present]
        opens_run = np.ones(len(present), bool)
        opens_run[1:] = (ids[1:] != ids[:-1]) | (starts[1:] != ends[:-1])
        buffers, is_last = self.buffers[present[opens_run]], np.roll(opens_run, -1)
        runs = zip(buffers, starts[opens_run].tolist(), ends[is_last].tolist(), strict=True)
        return np.concatenate([_NOTHING, *(buffer[start:end] for buffer, start, end in runs)])

    def spread(self, sizes: Ints[MEMBERS], blank: Callable[..., Floats[N]]) -> Floats[N]:
        """Return `flat()`, with a `blank` stretch of its size for each member without a vector."""
        present = self.lengths > 0
        if present.all():
            return self.flat()
        flat = blank(sizes.sum(), np.float32)
        if present.any():
            flat[np.repeat(present, sizes)] = self.flat()
        return flat

    def matrix(self) -> Floats[MEMBERS, N]:
        """Copy vectors of one length into a matrix with a row for each member."""
        if len(self) <= _FEW:
            return self.flat().reshape(len(self), -1)
        result = np.empty((len(self), length := int(self.lengths[0])), np.float32)
        for own in groups(self.buffer_ids):
            for some in (own[at] for at in chunks(len(own), length)):
                result[some] = stretches(self.buffers[own[0]], self.starts[some], length)
        return result

    def padded(self, width: int, fill: float) -> Floats[MEMBERS, N]:
        """Return rows of `width` values, with `fill` after each vector's end."""
        result = np.full((len(self), width), fill, np.float32)
        result[np.arange(width) < self.lengths[:, None]] = self.flat()
        return result

    def copy(self) -> "Vectors":
        """Copy the vectors into a new buffer, so that they keep no other member's memory alive."""
        return Vectors.packed(self.flat(), self.lengths)

    def write(self, at: Ints[MEMBERS], values: "Vectors") -> None:
        """Write each member's `values` into its buffer, from the position `at` of its vector on.

        This is only for a buffer whose owner has left room there: see `_run/history.py`.
        """
        for members in groups(self.buffer_ids):
            own = values.take(members)
            shifts = (self.starts + at)[members] - offsets(own.lengths)
            places = shifts.repeat(own.lengths) + np.arange(own.lengths.sum())
            self.buffers[members[0]][places] = own.flat()

    def _columns(self) -> tuple[Values[MEMBERS], ...]:
        return self.buffers, self.buffer_ids, self.starts, self.lengths


def filled(count: int, value: object) -> Values[N]:
    """Return an array of references to one object, which may itself be an array."""
    column = np.empty(count, object)
    column.fill(value)
    return column


_NONE = Vectors.empty(1)
