"""Feeds a fused trainer with rows, which the kernel reads where they lie."""

from typing import TYPE_CHECKING

import numpy as np

from vmapnets._data.encode.target_means import NO_INNER_FOLD
from vmapnets._engines.contract import Batch
from vmapnets._engines.fused.kernel.records import TABLE
from vmapnets._engines.fused.parts import FEEDING, READERS, Part
from vmapnets._engines.fused.workspace import FORWARD_SHARE, Entry, address, entry_at
from vmapnets._util.arrays import MEMBERS, OUTPUTS, ROWS, Floats

if TYPE_CHECKING:
    from vmapnets._engines.fused.trainer import FusedTrainer

_MOVING_ROWS = 8  # Moving a member into a pack and out again is as much work as so many rows.


class FusedFeed:
    """Whatever can be worked out in advance is, since a small step takes only microseconds."""

    def __init__(self, trainer: "FusedTrainer") -> None:
        self._trainer, self._crew, parts = trainer, trainer.crew, trainer.load(FEEDING)
        self._step = entry_at(parts[Part("step")])
        self._judge = entry_at(trainer.parts[Part("judge")])
        self._readers = {size: parts[part] for size, part in READERS.items()}
        self._members, self._outputs = len(trainer.order), trainer.recipes.architectures[0].outputs
        self._row_work = float(self._crew.row_costs[trainer.shape].sum())
        self._table = np.zeros(TABLE.itemsize // 8, np.int64)
        self._no_targets = np.zeros(trainer.data.table.y.shape[1], np.float32)
        self._no_y = address(self._no_targets), 0, 0, False
        arrays = trainer.recipes.table, trainer.progress, trainer.places, trainer.signals.stop
        addresses = map(address, (*arrays, self._table, self._table))
        self._fields = address(trainer.order), self._members, 0, *addresses
        self._is_weighted, self._most_rows = False, 0

    def step(self, batch: Batch) -> Floats[MEMBERS]:
        x, y, weight, mean_weight = batch
        if weight is not None or self._is_weighted:
            self._trainer.recipes["mean_weight"][:] = mean_weight
            self._is_weighted = weight is not None
        weights = (0, 0) if weight is None else _placed(weight[..., None])[::2]
        losses = np.empty(self._members, np.float32)
        self._run(self._step, x, _placed(y) + weights, losses, 1.0)
        return losses

    def outputs(self, x: Floats) -> Floats[MEMBERS, OUTPUTS, ROWS]:
        outputs = np.empty((self._members, self._outputs, x.shape[-2]), np.float32)
        self._run(self._judge, x, (*self._no_y, 0, 0), outputs, FORWARD_SHARE)
        return outputs

    def _run(
        self, entry: Entry, x: Floats, others: tuple[int, ...], results: Floats, share: float
    ) -> None:
        if (rows := x.shape[-2]) > self._most_rows:
            self._list_rows(2 * rows)
        self._table[:] = *_placed(x), *others, *self._lists, self._readers[x.itemsize]
        threads = self._crew.threads_for(self._row_work * (rows + _MOVING_ROWS) * share)
        self._crew.run(entry, threads, (*self._fields, rows, results.ctypes.data))

    def _list_rows(self, count: int) -> None:
        """Give every member a list that has the first so many rows in order."""
        trainer, self._most_rows = self._trainer, 0
        self._rows = np.arange(count, dtype=np.int32)
        self._inner_folds = np.full(count, NO_INNER_FOLD, np.uint8)
        trainer.places["train_list"] = trainer.places["judged_list"] = address(self._rows)
        means = address(trainer.data.scaling.level_means)
        self._lists = address(self._rows), address(self._inner_folds), means
        self._most_rows = count


def _placed(matrix: Floats) -> tuple[int, int, int, bool]:
    """Return the fields of TABLE for a contiguous matrix, or for one matrix for each member."""
    rows, columns = matrix.shape[-2:]
    stride = columns * matrix.itemsize
    return matrix.ctypes.data, stride, rows * stride * (matrix.ndim == 3), matrix.itemsize == 8
