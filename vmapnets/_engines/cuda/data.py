"""The data on a card. It is sent once, and stays for as long as its Dataset lives."""

import threading
import weakref

import numpy as np

from vmapnets._arrays import MEMBERS, Ints, Records
from vmapnets._data.dataset import Dataset, Table
from vmapnets._engines.cuda.card import Buffer, Card
from vmapnets._engines.cuda.records import ROW_LIST


class CardData:
    """It holds no reference to its Dataset."""

    def __init__(self, data: Dataset, card: Card, has_tiny_values: bool) -> None:
        self._widens = has_tiny_values  # the kernel reads a denormal float32 as zero
        self._card, self._starts = card, data.splits.start
        self._buffers: list[Buffer] = []
        self._rows = card.send(data.splits.rows)
        self._lots = self._means = None
        if data.lots is not None:
            self._lots, self._means = card.send(data.lots), card.send(data.scaling.level_means)
        tables = [data.table_of(part) for part in range(self._starts.shape[1])]
        distinct = {id(table): table for table in tables}
        sent = {key: self._send(table) for key, table in distinct.items()}
        self._by_part = [sent[id(table)] for table in tables]

    def row_lists(self, splits: Ints[MEMBERS], part: int) -> Records[MEMBERS]:
        lists = self._by_part[part].repeat(len(splits))
        lists["rows"] = self._rows.at(self._starts[splits, part])
        if self._lots and self._means:
            lists["lots"] = self._lots.at(self._starts[splits, part])
            lists["means"] = self._means.address
        return lists

    def _send(self, table: Table) -> Records:
        """A ROW_LIST that lacks only its rows."""
        record = np.zeros(1, ROW_LIST)
        for name, matrix in (("x", table.x), ("y", table.y)):
            is_double = self._widens or matrix.itemsize == 8
            self._buffers.append(self._card.send(matrix, np.float64 if is_double else np.float32))
            record[name] = self._buffers[-1].address, matrix.shape[1], is_double
        if table.weight is not None:
            self._buffers.append(self._card.send(table.weight))
            record["weights"] = self._buffers[-1].address
        return record


_sent: weakref.WeakKeyDictionary[Dataset, dict[Card, CardData]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def on_card(data: Dataset, card: Card, has_tiny_values: bool) -> CardData:
    with _lock:
        by_card = _sent.setdefault(data, {})
        if card not in by_card:
            by_card[card] = CardData(data, card, has_tiny_values)
        return by_card[card]
