"""Sends a job's constants to the card, and tells each member's block where its own lie."""

import itertools

import numpy as np

from vmapnets._arrays import MEMBERS, Ints, Records, Values
from vmapnets._data.dataset import Dataset
from vmapnets._data.inputs import VALUE
from vmapnets._data.splits import TRAIN, VALIDATION
from vmapnets._engines.cuda.card import Buffer, Card
from vmapnets._engines.cuda.data import on_card
from vmapnets._engines.cuda.layout import Layout
from vmapnets._engines.cuda.records import LAYER, MEMBER, NETWORK, READER
from vmapnets._engines.inputs import MemberInputs, inputs_by_width
from vmapnets._members.recipes import Recipes
from vmapnets._members.vectors import offsets

_LEAST_BETA = 1e-37  # stands for zero, which has no logarithm


class Constants:
    """`records` has a MEMBER for each, without its state. They hold while this object lives."""

    def __init__(
        self,
        card: Card,
        recipes: Recipes,
        data: Dataset,
        layouts: list[Layout],
        which: Ints[MEMBERS],
    ) -> None:
        self._card, self._buffers = card, list[Buffer]()
        self.data, everyone = on_card(data, card, recipes.has_tiny_values), np.arange(len(recipes))
        self.records = records = np.zeros(len(recipes), MEMBER)
        records["recipe"] = self._send(recipes.table).at(everyone)
        records["limits"] = self._send(recipes.init_limits()).at(everyone)
        records["network"] = self._send(np.array([p.network for p in layouts], NETWORK)).at(which)
        records["layers"] = self._lists([p.layers for p in layouts], LAYER)[which]
        levels = [list(a.loss.levels) for a in recipes.architectures]
        records["levels"] = self._lists(levels, np.dtype("f4"))[recipes["architecture"]]
        records["training"] = self.data.row_lists(recipes["split"], TRAIN)
        records["judged"] = self.data.row_lists(recipes["split"], VALIDATION)
        for beta in ("beta1", "beta2"):
            records[f"log_{beta}"] = np.log(np.maximum(recipes[beta], _LEAST_BETA), dtype=float)
        for members, inputs in inputs_by_width(recipes, data):
            records["x_readers"][members] = self._send(_x_readers(inputs)).at(inputs.row)
            of_all_targets = self._send(_y_readers(inputs)).at(inputs.row)
            skipped = recipes["target"][members].astype(np.int64)
            records["y_readers"][members] = of_all_targets + READER.itemsize * skipped

    def _send(self, array: Values) -> Buffer:
        self._buffers.append(self._card.send(array))
        return self._buffers[-1]

    def _lists(self, lists: list[list], dtype: np.dtype) -> Ints:
        """Sends them end to end, and returns the address of each."""
        sent = self._send(np.array(list(itertools.chain(*lists)), dtype))
        return sent.at(offsets(np.array(list(map(len, lists)))))


def _x_readers(inputs: MemberInputs) -> Records:
    return _readers(
        inputs.x_mean, inputs.x_factor, inputs.x_fill, inputs.source, inputs.level, inputs.means
    )


def _y_readers(inputs: MemberInputs) -> Records:
    columns = np.arange(inputs.y_mean.shape[1])
    return _readers(inputs.y_mean, inputs.y_factor, np.nan, columns, VALUE, 0)


def _readers(mean: Values, *others: Values | float) -> Records:
    readers = np.zeros(mean.shape, READER)
    for name, values in zip(READER.names or (), (mean, *others), strict=True):
        readers[name] = values
    return readers
