"""Feeds a cuda trainer with rows. The weights stay on the card, and a step is an epoch there."""

from typing import TYPE_CHECKING

import numpy as np

from vmapnets._data.encode.target_means import NO_INNER_FOLD
from vmapnets._engines.contract import Batch
from vmapnets._engines.cuda.card import Buffer
from vmapnets._engines.cuda.data import Units
from vmapnets._rules.stopping import RUNNING
from vmapnets._util import interrupts
from vmapnets._util.arrays import MEMBERS, OUTPUTS, ROWS, Floats, Ints, Records

if TYPE_CHECKING:
    from vmapnets._engines.cuda.trainer import CudaTrainer


class CudaFeed:
    """It launches the general kernel, since one for a shape may lack what other rows need."""

    def __init__(self, trainer: "CudaTrainer") -> None:
        self._trainer, self._card = trainer, trainer.card
        self._everyone = np.arange(len(trainer.recipes))
        self._sent: list[Buffer] = []  # the rows of the call under way
        trainer.training = trainer.judging

    @interrupts.held()
    def step(self, batch: Batch) -> Floats[MEMBERS]:
        trainer, rows = self._trainer, batch.x.shape[-2]
        recipes, progress = trainer.recipes.table, trainer.progress
        trainer.records["training"] = self._row_lists(*batch[:3])
        trainer.records["history_start"] = progress["epoch"] = progress["updates"]
        recipes["rows"] = recipes["batch_size"] = rows
        recipes["mean_weight"], recipes["last_epoch"] = batch.mean_weight, 2**32 - 1
        progress["batch"] = progress["loss_sum"] = progress["weight_sum"] = 0
        trainer.buffers["progress"].write(progress)
        trainer.pause_at(progress["epoch"] + 1)
        while trainer.active.any():
            trainer.advance()
        return np.where(progress["status"] == RUNNING, progress["train_loss"], np.nan)

    def outputs(self, x: Floats) -> Floats[MEMBERS, OUTPUTS, ROWS]:
        trainer, rows = self._trainer, x.shape[-2]
        lists = self._row_lists(x, np.zeros((rows, trainer.data.table.y.shape[1])), None)
        counts = np.full(len(lists), rows)
        outputs = trainer.judge_rows(self._everyone, lists, counts, counts, True).outputs
        assert outputs is not None
        return outputs.flat().reshape(len(lists), -1, rows)

    def _row_lists(self, x: Floats, y: Floats, weight: Floats | None) -> Records[MEMBERS]:
        """Send the rows, and return a ROW_LIST of them for each member."""
        trainer, rows, self._sent = self._trainer, x.shape[-2], []
        data, split = trainer.constants.data, trainer.recipes["split"]
        lists = data.row_lists(split, 0)
        lists["rows"] = self._send(np.arange(rows, dtype=np.int32), 1)
        if trainer.data.inner_folds is not None:
            lists["inner_folds"] = self._send(np.full(rows, NO_INNER_FOLD, np.uint8), 1)
        lists["weights"] = 0 if weight is None else self._send(weight, 1)
        for name, matrix in (("x", x), ("y", y)):
            lists[name]["values"] = self._send(_as_pairs(matrix, data.units[name], split), 3)
        return lists

    def _send(self, array: Floats | Ints, axes: int) -> Ints[MEMBERS] | int:
        """Return each member's address. With more than so many axes, each has its own part."""
        self._sent.append(buffer := self._card.send(array))
        return buffer.at(self._everyone) if array.ndim > axes else buffer.address


@np.errstate(all="ignore")
def _as_pairs(matrix: Floats, units: Units, split: Ints[MEMBERS]) -> Floats:
    """Do on the host what the kernel `to_pairs` does to a float64 matrix, which saves a launch."""
    at = split[:, None] if units.is_by_key else 0
    values = (matrix - units.centre[at]) * units.factor[at]
    high = values.astype(np.float32)
    return np.stack([high, np.where(np.isfinite(high), values - high, 0).astype(np.float32)], -1)
