"""Describes the shape of a network and the layout of its parameters.

`Architecture` is what the rest of the package knows about a kind of network. `DenseArchitecture`
implements it for an MLP, and `CustomArchitecture` for a `Network`.
"""

import math
import reprlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, TypeVar

import numpy as np

from vmapnets._data.dataset import Schema
from vmapnets._rules.activations import ACTIVATIONS, ActivationName
from vmapnets._rules.language import Real, Xp
from vmapnets._rules.losses import LossSpec, OwnOutputs
from vmapnets._settings.functions import Function, SavedLoss, SavedNetwork
from vmapnets._settings.losses import LossSetting, has_own_outputs, loss_of
from vmapnets._settings.mlp_table import Settings
from vmapnets._settings.network import Network
from vmapnets._util import checks
from vmapnets._util.arrays import Floats, Ints, N, Pytree, Values
from vmapnets._util.grouping import combinations, distinct

if TYPE_CHECKING:
    from vmapnets._model.custom.tracing import TracedNetwork

Array = TypeVar("Array", bound=Any)  # an array of NumPy or JAX
Optimizer = Literal["adam", "sgd"] | Function
Shape = tuple[int, ...]


class Block(NamedTuple):
    """One array of a network, stored in row order within the vector of all its parameters."""

    name: str  # "W" or "b" in an MLP, and the array's path in a Network's pytree
    layer: int
    shape: Shape
    start: int
    decays: bool  # whether weight decay applies

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape)

    def view(self, parameters: Array) -> Array:
        """Return this block of (..., parameters), with the shape (..., *shape)."""
        return parameters[..., self.start : self.end].reshape(parameters.shape[:-1] + self.shape)


class Architecture(ABC):
    """Everything about a network that an engine cannot take as a number. It is hashable."""

    is_dense: ClassVar[bool]  # An MLP has layers that can be padded, widened and folded together.
    widths: tuple[int, ...]  # the sizes of the inputs, any hidden layers and the outputs
    loss: LossSpec
    optimizer: Optimizer

    @property
    @abstractmethod
    def blocks(self) -> tuple[Block, ...]: ...

    @property
    @abstractmethod
    def text(self) -> str:
        """A short description, such as "4-16-1"."""

    @property
    @abstractmethod
    def widest(self) -> int:
        """About how many values one row needs in memory at once."""

    @abstractmethod
    def params(self, parameters: Array, with_constants: bool = True) -> Pytree:
        """Return views of the vector as `net.params` shows them. An optimizer gets no constants."""

    @abstractmethod
    def checked_arrays(self, params: Pytree, lead: Shape) -> list[Values]:
        """Return an array for each block, from a user's `params` with these leading axes."""

    @abstractmethod
    def forward(self, weights: Floats, x: Real, xp: Xp) -> Real:
        """Map (..., rows, inputs) to (..., rows, outputs), with a backend of `prediction.py`.

        `weights` is (..., parameters), and the leading axes of `x` broadcast to its.
        """

    @property
    def functions(self) -> dict[str, Any]:
        """The custom functions, by the field of `MLP` that holds each. Only JAX can run them."""
        found = {"loss": self.loss.function, "optimizer": self.optimizer}
        return {field: value for field, value in found.items() if callable(value)}

    @property
    def matrices(self) -> list[Block]:
        """The W of each dense layer."""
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

    def views(self, parameters: Array) -> list[Array]:
        """Return a view of each block of (..., parameters)."""
        return [block.view(parameters) for block in self.blocks]

    def changed(self, **fields: object) -> Self:
        return type(self)(**vars(self) | fields)


@dataclass(frozen=True)
class DenseArchitecture(Architecture):
    """An MLP."""

    is_dense = True
    widths: tuple[int, ...]
    activation: ActivationName
    loss: LossSpec
    optimizer: Optimizer

    @property
    def blocks(self) -> tuple[Block, ...]:
        return _dense_blocks(self.widths)

    @property
    def text(self) -> str:
        return "-".join(map(str, self.widths))

    @property
    def widest(self) -> int:
        return max(self.widths)

    def params(self, parameters: Array, with_constants: bool = True) -> list[tuple[Array, Array]]:
        views = self.views(parameters)
        return list(zip(views[::2], views[1::2], strict=True))

    def checked_arrays(self, params: Pytree, lead: Shape) -> list[Values]:
        layers: list[Any] = checks.items("params", params)
        for layer in layers:
            if not isinstance(layer, tuple | list) or len(layer) != 2:
                raise TypeError(
                    "params must be a list of (W, b), one for each layer; "
                    f"got {reprlib.repr(layer)} in it."
                )
        pairs = [(np.asarray(W), np.asarray(b)) for W, b in layers]
        shapes = [(W.shape, b.shape) for W, b in pairs]
        if shapes != (expected := [(lead + W.shape, lead + W.shape[1:]) for W in self.matrices]):
            raise ValueError(
                f"params must hold (W, b) for each layer, of the shapes {expected}; got {shapes}."
            )
        return [array for pair in pairs for array in pair]

    def forward(self, weights: Floats, x: Real, xp: Xp) -> Real:
        (W, b), *later = self.params(weights)
        x = xp.matmul(x, W)
        x += b[..., None, :]
        return self.onward(x, later, xp)

    def onward(self, sums: Real, layers: list[tuple[Floats, Floats]], xp: Xp) -> Real:
        """Activate the sums of one layer, perhaps in place, and run the `layers` after it."""
        for W, b in layers:
            sums = xp.matmul(xp.activate(ACTIVATIONS[self.activation], sums), W)
            sums += b[..., None, :]
        return sums


@dataclass(frozen=True)
class CustomArchitecture(Architecture):
    """A Network with its numbers of inputs and outputs. It needs JAX, unless it is a saved name."""

    is_dense = False
    widths: tuple[int, ...]
    network: Network | SavedNetwork
    loss: LossSpec
    optimizer: Optimizer

    @property
    def traced(self) -> "TracedNetwork":
        if isinstance(self.network, SavedNetwork):
            raise ValueError(f"The network {self.network.why_missing()}")
        from vmapnets._model.custom.tracing import traced_network

        return traced_network(self.network, self.inputs, self.outputs)

    @property
    def blocks(self) -> tuple[Block, ...]:
        network = self.network
        found = self.traced if isinstance(network, Network) else network.traced_for(self.widths)
        return _custom_blocks(found.paths, found.array_shapes) if found else ()

    @property
    def text(self) -> str:
        return f"{self.inputs}-{self.network.name}-{self.outputs}"

    @property
    def widest(self) -> int:
        return self.traced.values

    @property
    def functions(self) -> dict[str, Any]:
        return {"network": self.network} | super().functions

    def params(self, parameters: Array, with_constants: bool = True) -> Pytree:
        return self.traced.params(self.views(parameters), with_constants)

    def checked_arrays(self, params: Pytree, lead: Shape) -> list[Values]:
        return self.traced.checked_arrays(params, lead)

    def forward(self, weights: Floats, x: Real, xp: Xp) -> Real:
        members, (rows, inputs) = weights.shape[:-1], x.shape[-2:]
        if math.prod(x.shape[:-2]) == 1:
            x = x.reshape(rows, inputs)
        else:
            x = xp.broadcast_to(x, (*members, rows, inputs)).reshape(
                math.prod(members), rows, inputs
            )
        found = xp.custom_network(self, weights.reshape(-1, weights.shape[-1]), x)
        return found.reshape(*members, rows, self.outputs)


def sized_loss(setting: LossSetting, schema: Schema) -> LossSpec:
    """Return what the field `loss` stands for on this data. A Loss's `predict` is traced here."""
    loss, targets = loss_of(setting, schema.targets.task), schema.member_targets
    if not has_own_outputs(setting):
        return loss
    outputs = setting.outputs or targets
    shape: Shape = (outputs,)
    if isinstance(setting, SavedLoss):
        shape = shape if setting.shape is None else setting.shape
    elif setting.predict:
        from vmapnets._model.custom.tracing import prediction_shape

        shape = prediction_shape(setting, outputs)
    return loss._replace(own=OwnOutputs(outputs, targets, shape))


def architectures_of(
    settings: Settings, schema: Schema, rows: Ints[N], inputs: Ints[N]
) -> tuple[list[Architecture], Ints[N]]:
    """Return the distinct architectures of these rows of `settings`, and which each row has."""
    names = ["hidden", "activation", "loss", "optimizer", "network"]
    first, code = combinations(settings.combinations(names)[1][rows], inputs)
    found: list[Architecture] = []
    sized = cache(lambda code: sized_loss(settings.values["loss"][code], schema))
    for row, width in zip(rows[first], inputs[first].tolist(), strict=True):
        hidden, activation, _, optimizer, network = (settings.value(n, row) for n in names)
        loss = sized(settings.codes["loss"][row])
        outputs = loss.outputs(schema.member_targets, schema.targets.class_count)
        rule: Any = "adam" if optimizer == "adamw" else optimizer
        found.append(
            CustomArchitecture((width, outputs), network, loss, rule)
            if network
            else DenseArchitecture((width, *hidden, outputs), activation, loss, rule)
        )
    architectures, which = distinct(found)
    return architectures, which[code]


@lru_cache(maxsize=2**16)
def _dense_blocks(widths: tuple[int, ...]) -> tuple[Block, ...]:
    """Lay out an MLP. Files rely on this order, and the fused kernel reads b as W's last row."""
    blocks: list[Block] = []
    for layer, (inputs, outputs) in enumerate(pairwise(widths)):
        W = Block("W", layer, (inputs, outputs), blocks[-1].end if blocks else 0, decays=True)
        blocks += [W, Block("b", layer, (outputs,), W.end, decays=False)]
    return tuple(blocks)


@lru_cache(maxsize=1024)
def _custom_blocks(paths: tuple[str, ...], shapes: tuple[Shape, ...]) -> tuple[Block, ...]:
    blocks: list[Block] = []
    for path, shape in zip(paths, shapes, strict=True):
        blocks.append(Block(path, 0, shape, blocks[-1].end if blocks else 0, len(shape) >= 2))
    return tuple(blocks)
