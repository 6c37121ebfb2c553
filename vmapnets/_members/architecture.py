"""The shape of a network, and the layout of its weights."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from vmapnets._data.dataset import Schema
from vmapnets._data.targets import DEFAULT_LOSS
from vmapnets._settings.mlp import Function
from vmapnets._settings.table import Settings, distinct


class Architecture(NamedTuple):
    """What about a network is not a number that an engine can take as data."""

    widths: tuple[int, ...]  # inputs, hidden layers, outputs
    activation: str
    loss: str | Function
    optimizer: str | Function  # "adam", "sgd" or the user's

    @property
    def size(self) -> int:
        return sum((inputs + 1) * outputs for inputs, outputs in pairwise(self.widths))

    @property
    def targets(self) -> int:
        """How many columns of y the network learns."""
        outputs = self.widths[-1]
        return {"cross_entropy": 1, "gaussian": outputs // 2}.get(str(self.loss), outputs)

    @property
    def is_custom(self) -> bool:
        return callable(self.loss) or callable(self.optimizer)

    def layers(self, weights: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Views (W, b) into weights of shape (..., size)."""
        start = 0
        for inputs, outputs in pairwise(self.widths):
            block = weights[..., start : (start := start + (inputs + 1) * outputs)]
            block = block.reshape(*weights.shape[:-1], inputs + 1, outputs)
            yield block[..., :-1, :], block[..., -1, :]


class Blueprints(NamedTuple):
    """The distinct architectures and selections of inputs, and which each MLP has."""

    architectures: list[Architecture]
    architecture: np.ndarray
    selections: list[np.ndarray]
    selection: np.ndarray

    @classmethod
    def of(cls, settings: Settings, schema: Schema) -> "Blueprints":
        selections = [schema.inputs.select(columns) for columns in settings.values["inputs"]]
        names = ["hidden", "activation", "loss", "optimizer", "inputs"]
        first, code = settings.combinations(names)
        found = []
        for row in first:
            hidden, activation, loss, optimizer, _ = (settings.value(n, row) for n in names)
            loss = DEFAULT_LOSS[schema.targets.task] if loss == "auto" else loss
            outputs = 1 if schema.per_target else schema.targets.width
            if loss == "cross_entropy":
                outputs = len(schema.targets.levels[0])
            inputs = len(selections[settings.codes["inputs"][row]])
            widths = (inputs, *hidden, 2 * outputs if loss == "gaussian" else outputs)
            family = "adam" if optimizer == "adamw" else optimizer
            found.append(Architecture(widths, activation, loss, family))
        architectures, which = distinct(found)
        return cls(architectures, which[code], selections, settings.codes["inputs"])
