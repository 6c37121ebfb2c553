"""One trained network."""

import reprlib
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from vmapnets._data.encode.scaling import Scaling, take_scaling
from vmapnets._model.architecture import Architecture
from vmapnets._model.fast_pass import FastPass, fast_pass
from vmapnets._model.roster import Roster
from vmapnets._model.vectors import Vectors
from vmapnets._predictor import Distribution, Predictor
from vmapnets._settings.functions import Function
from vmapnets._settings.mlp import MLP
from vmapnets._util import checks
from vmapnets._util.arrays import PARAMETERS, Data, Floats, Pytree, Values


class Net(Predictor):
    """One trained network. An MLP needs NumPy alone. A member that failed predicts NaN."""

    _kind = "net"

    @classmethod
    def _of(cls, roster: Roster, weights: Vectors, member: int) -> "Net":
        roster = roster.detach(np.array([member])).without_keys()
        schema, target = roster.schema, roster.members["target"][0]
        if schema.per_target and schema.targets.width > 1:
            column = slice(target, target + 1)
            targets = replace(
                schema.targets,
                names=schema.targets.labels[column].tolist(),
                width=1,
                flat=True,
                levels=schema.targets.levels[column],
            )
            scaling = take_scaling(roster.scaling, np.array([0]), targets=column)
            roster.members["target"] = 0
            roster = replace(roster, schema=replace(schema, targets=targets), scaling=scaling)
        return cls(roster, Vectors.of([weights[member]]), np.ones(1))

    @property
    def mlp(self) -> MLP:
        return self._roster.settings.mlp(self._roster.members["settings"][0])

    @property
    def params(self) -> Pytree:
        """Copies of each layer's `(W, b)`, W being (inputs, outputs). They act on scaled inputs.

        For a Network, its pytree.
        """
        architecture, weights = self._architecture, self._own_weights()
        if architecture.network:
            return architecture.own.params(architecture.views(weights))
        return architecture.layers(weights)

    @property
    def scaling(self) -> Scaling:
        """How X becomes the network's inputs, and its outputs become y."""
        split = int(self._roster.members["split"][0])
        return deepcopy(take_scaling(self._roster.scaling, split, self._roster.inputs_used()))

    def predict(self, X: Data) -> Values:
        """Values or labels for raw rows: (rows,), or (rows, targets) if y was 2-D."""
        return self._predict(X)

    def predict_proba(self, X: Data) -> Floats:
        """(rows, classes)."""
        return self._predict_proba(X)

    def predict_dist(self, X: Data) -> Distribution:
        """The mean and, with the loss "gaussian" or "poisson", the noise around it."""
        return self._predict_dist(X)

    def predict_quantiles(self, X: Data) -> Floats:
        """Shaped like `predict`, with a last axis of the levels of `vn.Quantiles`."""
        return self._predict_quantiles(X)

    def evaluate(
        self,
        X: Data,
        y: Data,
        *,
        sample_weight: Data | None = None,
        metric: str | Function | None = None,
    ) -> dict[str, float]:
        """Its scores on these rows, as in `Study.evaluate`."""
        return self._evaluate(X, y, None, sample_weight, metric)

    def with_params(self, params: Pytree) -> "Net":
        """A new Net with copies of these weights, which are shaped like `params`."""
        arrays = (_own_arrays if self._architecture.network else _layer_arrays)(
            self._architecture, params
        )
        flat = np.concatenate([array.reshape(-1) for array in arrays])
        if flat.dtype.kind not in "fiub" or not (np.abs(flat) <= np.finfo(np.float32).max).all():
            raise ValueError("params must hold real numbers that are finite in float32.")
        return Net(self._roster, Vectors.of([flat]), self._shares)

    def __call__(self, x: ArrayLike) -> Floats:
        """Values or probabilities for a numeric row or batch. Fast, and nothing is checked."""
        prepare, hidden, activate, W, b, finish = self._fast_pass
        values = np.asarray(x, np.float32) if prepare is None else prepare(x)
        for weights, bias in hidden:
            values = values.dot(weights)
            values += bias
            values = activate(values)
        values = values.dot(W) + b
        return values if finish is None else finish(values)

    def __repr__(self) -> str:
        return f"<Net {self._architecture.text}, {self._roster.schema.targets.task}: {self.mlp!r}>"

    @property
    def _architecture(self) -> Architecture:
        return self._roster.architecture_of(0)

    @cached_property
    def _fast_pass(self) -> FastPass:
        return fast_pass(self._roster, self._own_weights(), self.scaling)

    def _own_weights(self) -> Floats[PARAMETERS]:
        if not len(self._weights[0]):
            return np.broadcast_to(np.float32("nan"), self._architecture.size)
        return self._weights[0].copy()


def _layer_arrays(architecture: Architecture, params: Pytree) -> list[Values]:
    arrays = [np.asarray(part) for layer in checks.items("params", params) for part in _pair(layer)]
    shapes, expected = [a.shape for a in arrays], [block.shape for block in architecture.blocks]
    if shapes != expected:
        raise ValueError(
            f"params must hold (W, b) for each layer, of the shapes {_by_layer(expected)}; "
            f"got {_by_layer(shapes)}."
        )
    return arrays


def _own_arrays(architecture: Architecture, params: Pytree) -> list[Values]:
    from vmapnets._model.custom.tracing import constants_in, weights_in

    own = architecture.own
    weights, constants = weights_in(own.network, params), constants_in(own.network, params)
    example = own.params([np.zeros(1)] * len(own.arrays.paths))
    for path, constant in constants_in(own.network, example).items():
        if not np.array_equal(constants.get(path, constant), constant):
            raise ValueError(f"params{path} is a constant of the Network, and cannot be changed.")
    shapes = {path: np.shape(array) for path, array in weights}
    if list(shapes.items()) != (expected := [(b.name, b.shape) for b in architecture.blocks]):
        raise ValueError(
            f"params must be a pytree like net.params, with floats of the shapes {dict(expected)}; "
            f"got {shapes}."
        )
    return [np.asarray(array) for _, array in weights]


def _pair(layer: object) -> Sequence[ArrayLike]:
    if not isinstance(layer, tuple | list) or len(layer) != 2:
        raise TypeError(
            f"params must be a list of (W, b), one for each layer; got {reprlib.repr(layer)} in it."
        )
    return layer


def _by_layer(shapes: list[tuple[int, ...]]) -> list[tuple[tuple[int, ...], ...]]:
    return list(zip(shapes[::2], shapes[1::2], strict=True))
