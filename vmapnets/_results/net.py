"""One trained network."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from vmapnets._data.inputs import VALUE, Inputs
from vmapnets._data.scaling import Scaling, standardised, take_scaling
from vmapnets._members import outputs as meaning
from vmapnets._members.architecture import Architecture
from vmapnets._members.record import Roster
from vmapnets._members.vectors import Vectors
from vmapnets._results.forward import ACTIVATIONS
from vmapnets._results.predictor import Distribution, Predictor
from vmapnets._settings.mlp import MLP

# A mean of up to this many standard deviations can go into the weights at no cost in accuracy.
_FOLDABLE = 16


class Net(Predictor):
    """One trained network, in NumPy alone. A member that failed predicts NaN."""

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
    def params(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Copies of each layer's `(W, b)`, W being (inputs, outputs). They act on scaled inputs."""
        weights, size = self._weights[0], self._architecture.size
        if not len(weights):
            return list(self._architecture.layers(np.broadcast_to(np.float32("nan"), size)))
        return list(self._architecture.layers(weights.copy()))

    @property
    def scaling(self) -> Scaling:
        """`x_mean`, `x_scale`, `x_fill`, `x_spread`, `y_mean`, `y_scale` and `y_spread`."""
        split = int(self._roster.members["split"][0])
        return deepcopy(take_scaling(self._roster.scaling, split, self._roster.inputs_used()))

    def predict(self, X: Any) -> np.ndarray:
        """Values or labels for raw rows: (rows,), or (rows, targets) if y was 2-D."""
        return self._predict(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """(rows, classes)."""
        return self._predict_proba(X)

    def predict_dist(self, X: Any) -> Distribution:
        """The mean and, with the loss "gaussian", the noise around it."""
        return self._predict_dist(X)

    def __call__(self, x: Any) -> Any:
        """Values or probabilities for a numeric row or batch. Fast, and nothing is checked."""
        prepare, hidden, activate, W, b, finish = self._fast_pass
        x = np.asarray(x, np.float32) if prepare is None else prepare(x)
        for weights, bias in hidden:
            x = x.dot(weights)
            x += bias
            x = activate(x)
        x = x.dot(W) + b
        return x if finish is None else finish(x)

    def __repr__(self) -> str:
        widths = "-".join(map(str, self._architecture.widths))
        return f"<Net {widths}, {self._roster.schema.targets.task}: {self.mlp!r}>"

    @property
    def _architecture(self) -> Architecture:
        blueprints = self._roster.blueprints
        return blueprints.architectures[
            blueprints.architecture[self._roster.members["settings"][0]]
        ]

    @cached_property
    def _fast_pass(self) -> tuple[Any, ...]:
        """The layers with the scaling folded in, and what must still be done before and after."""
        schema, scaling, loss = self._roster.schema, self.scaling, self._architecture.loss
        layers = [(W.astype(np.float64), b.astype(np.float64)) for W, b in self.params]
        used, inputs = self._roster.inputs_used(), schema.inputs
        is_plain = np.array_equal(inputs.source[used], np.arange(len(inputs.levels)))
        prepare: Callable[..., Any] | None = None
        finish: Callable[..., Any] | None = None
        shift = scaling.x_mean / scaling.x_scale
        if is_plain and (inputs.level[used] == VALUE).all() and np.abs(shift).max() <= _FOLDABLE:
            W, b = layers[0]
            layers[0] = W / scaling.x_scale[:, None], b - shift @ W
        else:
            prepare = partial(_as_inputs, inputs, used, scaling)
        W, b = layers.pop()
        if schema.targets.task == "regression":
            count = self._architecture.targets
            W, b = W[:, :count] * scaling.y_scale, b[:count] * scaling.y_scale + scaling.y_mean
            if (np.abs(scaling.y_mean) <= _FOLDABLE * scaling.y_scale).all():
                b = b.astype(np.float32)
            W, b = (W[:, 0], b[0]) if schema.targets.flat else (W, b)
        else:
            b = b.astype(np.float32)
            finish = lambda logits: meaning.predictions(logits, loss, 0, 1)  # noqa: E731
        hidden = [(W.astype(np.float32), b.astype(np.float32)) for W, b in layers]
        return (
            prepare,
            hidden,
            ACTIVATIONS[self._architecture.activation],
            W.astype(np.float32),
            b,
            finish,
        )


def _as_inputs(inputs: Inputs, used: np.ndarray, scaling: Scaling, x: Any) -> np.ndarray:
    return standardised(inputs.expand(np.asarray(x), used), scaling).astype(np.float32)
