"""The data on a card. It is sent once, and stays for as long as its Dataset lives."""

import contextlib
import threading
import weakref

import numpy as np

from vmapnets._arrays import MEMBERS, Ints, Records
from vmapnets._data.dataset import Dataset, Table
from vmapnets._engines.cuda.card import Buffer, Card
from vmapnets._engines.cuda.records import ROW_LIST
from vmapnets._engines.trainer import Unusable


class CardData:
    """It holds no reference to its Dataset."""

    def __init__(self, data: Dataset, card: Card) -> None:
        self._card, self._starts = card, data.splits.start
        self._buffers: list[Buffer] = []
        self._rows = card.send(data.splits.rows)
        tables = [data.table_of(part) for part in range(self._starts.shape[1])]
        distinct = {id(table): table for table in tables}
        sent = {key: self._send(table) for key, table in distinct.items()}
        self._by_part = [sent[id(table)] for table in tables]

    def row_lists(self, splits: Ints[MEMBERS], part: int) -> Records[MEMBERS]:
        lists = self._by_part[part].repeat(len(splits))
        lists["rows"] = self._rows.at(self._starts[splits, part])
        return lists

    def _send(self, table: Table) -> Records:
        """A ROW_LIST that lacks only its rows."""
        record = np.zeros(1, ROW_LIST)
        for name, matrix in (("x", table.x), ("y", table.y)):
            self._buffers.append(self._card.send(matrix))
            record[name] = self._buffers[-1].address, matrix.shape[1], matrix.itemsize == 8
        if table.weight is not None:
            self._buffers.append(self._card.send(table.weight))
            record["weights"] = self._buffers[-1].address
        return record


_sent: weakref.WeakKeyDictionary[Dataset, dict[Card, CardData]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def on_card(data: Dataset, card: Card) -> CardData:
    with _lock:
        if data not in _sent:
            _sent[data] = {}
            weakref.finalize(data, _release, _sent[data]).atexit = False  # type: ignore[misc]
        if card not in _sent[data]:
            _sent[data][card] = CardData(data, card)
        return _sent[data][card]


def _release(by_card: dict[Card, CardData]) -> None:
    cards = list(by_card)
    by_card.clear()
    for card in cards:
        with contextlib.suppress(Unusable):  # the run has reported a card that failed
            card.give_back_memory()
