"""Sends a job's constants to the card, and fills in the records that point each member at them."""

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._data.read.inputs import IS_MISSING, VALUE, is_flag
from vmapnets._data.splits import TRAIN, VALIDATION
from vmapnets._engines.cuda.card import Buffer, Card
from vmapnets._engines.cuda.data import Units, encodes, on_card
from vmapnets._engines.cuda.layout import Layout
from vmapnets._engines.cuda.records import MEMBER, READER
from vmapnets._engines.inputs import MemberInputs, inputs_by_width
from vmapnets._state.recipes import Recipes
from vmapnets._util.arrays import MEMBERS, Ints, Records, Values
from vmapnets._util.grouping import offsets

_LEAST_BETA = 1e-37  # replaces a beta of zero, which has no logarithm


class Constants:
    """A job's MEMBER records, without the state. Their addresses hold while this object lives."""

    def __init__(
        self,
        card: Card,
        recipes: Recipes,
        data: Dataset,
        layouts: list[Layout],
        which: Ints[MEMBERS],
    ) -> None:
        self._card, self._buffers = card, list[Buffer]()
        self.data, everyone = on_card(data, card, layouts[0].block.kernel), np.arange(len(recipes))
        self.records = records = np.zeros(len(recipes), MEMBER)
        self.recipes = self._send(recipes.table)
        records["recipe"] = self.recipes.at(everyone)
        records["limits"] = self._send(recipes.init_limits()).at(everyone)
        records["network"] = self._send_joined([p.network for p in layouts])[which]
        records["layers"] = self._send_joined([p.layers for p in layouts])[which]
        levels = [np.array(a.loss.levels, "f4") for a in recipes.architectures]
        records["levels"] = self._send_joined(levels)[recipes["architecture"]]
        records["training"] = self.data.row_lists(recipes["split"], TRAIN)
        records["judged"] = self.data.row_lists(recipes["split"], VALIDATION)
        records["encodes"] = encodes(recipes, data)
        for beta in ("beta1", "beta2"):
            records[f"log_{beta}"] = np.log(np.maximum(recipes[beta], _LEAST_BETA), dtype=float)
        for members, inputs in inputs_by_width(recipes, data):
            split = np.zeros(len(inputs.source), np.intp)
            split[inputs.row] = recipes["split"][members]
            units = {name: own.of(split) for name, own in self.data.units.items()}
            of_x = _x_readers(inputs, units.get("x"))
            records["x_readers"][members] = self._send(of_x).at(inputs.row)
            of_all_targets = self._send(_y_readers(inputs, units.get("y"))).at(inputs.row)
            skipped = recipes["target"][members].astype(np.int64)
            records["y_readers"][members] = of_all_targets + READER.itemsize * skipped

    def _send(self, array: Values) -> Buffer:
        self._buffers.append(self._card.send(array))
        return self._buffers[-1]

    def _send_joined(self, arrays: list[Values]) -> Ints:
        """Send the arrays end to end, and return the address of each."""
        parts = [array.tobytes() for array in arrays]  # NumPy is slow to join records.
        sent = self._send(np.frombuffer(b"".join(parts), np.uint8))
        return sent.at(offsets(np.array(list(map(len, parts)))))


def _x_readers(inputs: MemberInputs, units: Units | None) -> Records:
    """Return a READER for each input. A flag's gives the unscaled value, which the kernel tests."""
    flags = is_flag(inputs.level)
    mean, factor = np.where(flags, 0, inputs.x_mean), np.where(flags, 1, inputs.x_factor)
    # An is-missing flag tests the value as it is stored, since scaling it could overflow to NaN.
    tests_for_nan = inputs.level == IS_MISSING
    readers = _readers(mean, np.where(tests_for_nan, 0, factor), inputs.source, units)
    readers["factor"][tests_for_nan] = 1
    readers["fill"] = np.where(flags, np.nan, inputs.x_fill)
    readers["flag"] = inputs.x_factor * flags
    readers["level"], readers["means"] = inputs.level, inputs.means
    return readers


def _y_readers(inputs: MemberInputs, units: Units | None) -> Records:
    readers = _readers(inputs.y_mean, inputs.y_factor, np.arange(inputs.y_mean.shape[1]), units)
    readers["fill"], readers["level"] = np.nan, VALUE
    return readers


def _readers(mean: Values, factor: Values, column: Ints, units: Units | None) -> Records:
    """Return READERs that scale columns, which are held as pairs if `units` is given."""
    readers = np.zeros(mean.shape, READER)
    if units:
        # An input with a factor of 0 gets a mean of 0.
        at = np.arange(len(mean))[:, None], column
        mean = np.where(factor != 0, mean - units.centre[at], 0) * units.factor[at]
        factor, column = factor / units.factor[at], 2 * column
    readers["mean_high"], readers["factor"], readers["offset"] = mean, factor, 4 * column
    readers["mean_low"] = mean - readers["mean_high"]
    return readers
