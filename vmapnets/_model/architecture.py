"""The shape of a network, and the layout of its parameters."""

import math
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeVar

import numpy as np

from vmapnets._data.dataset import Schema
from vmapnets._model.selections import selections_of
from vmapnets._rules.activations import ActivationName
from vmapnets._rules.losses import DEFAULT_LOSSES, LOSSES, Loss
from vmapnets._settings.functions import Function
from vmapnets._settings.losses import loss_of
from vmapnets._settings.network import Arrays, Network, SavedNetwork, Traces
from vmapnets._settings.table import Settings
from vmapnets._util.arrays import MLPS, Ints, N, Pytree
from vmapnets._util.grouping import combinations, distinct

if TYPE_CHECKING:
    from vmapnets._model.custom.tracing import TracedNetwork

Array = TypeVar("Array", bound=Any)  # of NumPy or JAX


class Block(NamedTuple):
    """One array of a network, in row order, within the vector of all its parameters."""

    name: str  # "W" or "b"; in a user's Network, its path
    layer: int
    shape: tuple[int, ...]
    start: int
    decays: bool

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape)

    def view(self, parameters: Array) -> Array:
        """Of (..., parameters), as (..., *shape)."""
        return parameters[..., self.start : self.end].reshape(parameters.shape[:-1] + self.shape)


@lru_cache(maxsize=2**16)
def _blocks(widths: tuple[int, ...]) -> tuple[Block, ...]:
    """Files hold parameters in this order, and the fused kernel reads b as the last row of W."""
    blocks: list[Block] = []
    for layer, (inputs, outputs) in enumerate(pairwise(widths)):
        W = Block("W", layer, (inputs, outputs), blocks[-1].end if blocks else 0, decays=True)
        blocks += [W, Block("b", layer, (outputs,), W.end, decays=False)]
    return tuple(blocks)


@lru_cache(maxsize=1024)
def _own_blocks(arrays: Arrays) -> tuple[Block, ...]:
    blocks: list[Block] = []
    for path, shape in zip(*arrays, strict=True):
        blocks.append(Block(path, 0, shape, blocks[-1].end if blocks else 0, len(shape) >= 2))
    return tuple(blocks)


class Architecture(NamedTuple):
    """What about a network is not a number that an engine can take as data."""

    widths: tuple[int, ...]  # inputs, hidden layers, outputs
    activation: ActivationName
    loss: Loss
    optimizer: Literal["adam", "sgd"] | Function
    network: Network | SavedNetwork | None = None  # with one, there are no hidden widths

    @property
    def blocks(self) -> tuple[Block, ...]:
        if self.network is None:
            return _blocks(self.widths)
        if isinstance(self.network, Network):
            return _own_blocks(self.own.arrays)
        layout = self.network.layouts.get(self.widths)
        return _own_blocks(layout.arrays) if layout else ()

    @property
    def own(self) -> "TracedNetwork":
        """The user's Network, which needs JAX."""
        if isinstance(self.network, SavedNetwork):
            raise ValueError(f"The network {self.network.lack()}")
        from vmapnets._model.custom.tracing import own_network

        assert self.network is not None
        return own_network(self.network, self.inputs, self.outputs)

    @property
    def digests(self) -> Traces:
        """Of a user's Network, live or saved."""
        if isinstance(self.network, SavedNetwork):
            return self.network.layouts[self.widths].digests
        return self.own.digests

    @property
    def widest(self) -> int:
        """About how many values a row needs at once."""
        return self.own.values if self.network else max(self.widths)

    @property
    def text(self) -> str:
        middle = [self.network.name] if self.network else self.widths[1:-1]
        return "-".join(map(str, (self.inputs, *middle, self.outputs)))

    @property
    def matrices(self) -> list[Block]:
        """Each layer's W."""
        return [block for block in self.blocks if block.name == "W"]

    @property
    def size(self) -> int:
        return blocks[-1].end if (blocks := self.blocks) else 0

    @property
    def inputs(self) -> int:
        return self.widths[0]

    @property
    def outputs(self) -> int:
        return self.widths[-1]

    @property
    def targets(self) -> int:
        """How many columns of y the network learns."""
        return self.loss.targets(self.outputs)

    @property
    def is_custom(self) -> bool:
        return bool(self.loss.function or callable(self.optimizer) or self.network)

    def bare(self) -> "Architecture":
        """Without what only training depends on."""
        return self._replace(loss=LOSSES[DEFAULT_LOSSES["regression"]], optimizer="adam")

    def views(self, parameters: Array) -> list[Array]:
        """Of each block, into (..., parameters)."""
        return [block.view(parameters) for block in self.blocks]

    def trainable(self, parameters: Array) -> Pytree:
        """As an optimizer gets them."""
        if self.network:
            return self.own.params(self.views(parameters), with_constants=False)
        return self.layers(parameters)

    def layers(self, parameters: Array) -> list[tuple[Array, Array]]:
        """An MLP's views, as (W, b)."""
        views = self.views(parameters)
        return list(zip(views[::2], views[1::2], strict=True))


def architectures_of(
    settings: Settings, schema: Schema, rows: Ints[N], inputs: Ints[N]
) -> tuple[list[Architecture], Ints[N]]:
    """The distinct architectures of these rows of `settings` with so many inputs, and which."""
    targets = 1 if schema.per_target else schema.targets.width
    classes = len(schema.targets.levels[0]) if schema.targets.levels else 0
    names = ["hidden", "activation", "loss", "optimizer", "network"]
    first, code = combinations(settings.combinations(names)[1][rows], inputs)
    found = []
    for row, width in zip(rows[first], inputs[first].tolist(), strict=True):
        hidden, activation, setting, optimizer, network = (settings.value(n, row) for n in names)
        loss = loss_of(setting, schema.targets.task)
        widths = width, *(() if network else hidden), loss.outputs(targets, classes)
        rule: Any = "adam" if optimizer == "adamw" else optimizer
        found.append(Architecture(widths, activation, loss, rule, network))
    architectures, which = distinct(found)
    return architectures, which[code]


def widest_architectures(
    settings: Settings, schema: Schema
) -> tuple[list[Architecture], Ints[MLPS]]:
    """Before any rows are seen, and so with every bin."""
    selections, which = selections_of(settings, schema)
    inputs = np.array(list(map(len, selections)))[which]
    return architectures_of(settings, schema, np.arange(len(settings)), inputs)


class Blueprints:
    """Pickles of the first release name this class. `Roster.__setstate__` drops it."""

    def __new__(cls, *parts: object) -> Self:
        return super().__new__(cls)
