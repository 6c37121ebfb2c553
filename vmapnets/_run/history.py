"""Extends the members' losses by epoch, at a cost that does not grow with the epochs before."""

from dataclasses import replace

import numpy as np

from vmapnets._model.vectors import Vectors
from vmapnets._util.arrays import MEMBERS, Ints


class History:
    """Extends a column of the State in place, in buffers that double whenever they are full.

    Only this run writes to those buffers, and only past the end of a vector. So a Study that a
    callback has kept does not change.
    """

    def __init__(self, column: Vectors, last_epoch: Ints[MEMBERS]) -> None:
        self._column, self._last_epoch = column, last_epoch
        self._room = np.zeros(len(column), np.int64)  # the epochs that each member's buffer holds

    def release(self, members: Ints[MEMBERS]) -> None:
        """Note that these members' vectors now lie in a buffer without room to spare."""
        self._room[members] = 0

    def extend(self, members: Ints[MEMBERS], losses: Vectors, epoch: Ints[MEMBERS]) -> None:
        """Add the losses of the epochs up to `epoch`. Earlier epochs that lack one get NaN."""
        column, is_whole = self._column, losses.lengths == epoch
        if not losses.lengths.any():
            return
        if is_whole.all():  # This is the usual case, of members that have had only one job.
            column.put(members, losses)
            return self.release(members)
        # A job that hands in more than once repeats the losses that it has handed in before.
        known = np.clip(column.lengths[members] - (epoch - losses.lengths), 0, losses.lengths)
        losses = replace(losses, starts=losses.starts + known, lengths=losses.lengths - known)
        some = np.flatnonzero(losses.lengths)
        members, losses, epoch = members[some], losses.take(some), epoch[some].astype(np.int64)
        if (is_full := epoch > self._room[members]).any():
            moving = members[is_full]
            self._room[moving] = room = np.minimum(2 * epoch[is_full], self._last_epoch[moving])
            larger = Vectors.packed(np.full(room.sum(), np.nan, np.float32), room)
            larger.write(np.zeros_like(room), column.take(moving))
            column.put(moving, larger)
        if len(members):
            column.take(members).write(epoch - losses.lengths, losses)
            column.lengths[members] = epoch
