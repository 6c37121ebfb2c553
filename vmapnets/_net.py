"""Defines `Net`, which is one trained network."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vmapnets._data.encode.scaling import Scaling, take_scaling
from vmapnets._model.architecture import Architecture
from vmapnets._model.fast_pass import FastPass, fast_pass
from vmapnets._model.params import as_matrix
from vmapnets._model.vectors import Vectors
from vmapnets._predictor import Distribution, Predictor
from vmapnets._scoring.evaluation import evaluate_mean
from vmapnets._settings.functions import Function
from vmapnets._settings.mlp import MLP
from vmapnets._settings.options import DataArguments
from vmapnets._util.arrays import PARAMETERS, Data, Floats, Pytree, Values


class Net(Predictor):
    """One trained network, such as `study[0]`. A member that failed predicts NaN.

    An MLP predicts with NumPy alone. The predicting methods take raw rows, as `train` did.

    >>> net = vn.train(vn.MLP(hidden=8, epochs=5), X, y, progress=False)[0]
    >>> net.predict(X[:3]).shape, [W.shape for W, b in net.params]
    ((3,), [(4, 8), (8, 1)])
    """

    _kind = "net"

    @property
    def mlp(self) -> MLP:
        """The settings that the network was trained with. Its seed is the table's `member_seed`."""
        return self._model.roster.mlp(0)

    @property
    def params(self) -> Pytree:
        """A copy of the weights: `(W, b)` for each layer, or the pytree of a `Network`.

        W has the shape (inputs, outputs). The weights act on scaled inputs: see `scaling`.
        """
        return self._architecture.params(self._weights())

    @property
    def scaling(self) -> Scaling:
        """How X becomes the network's inputs, and how its outputs become y."""
        roster = self._model.roster
        split = int(roster.members["split"][0])
        return deepcopy(take_scaling(roster.scaling, split, roster.inputs_used()))

    def predict(self, X: Data) -> Values:
        """Return values or labels for the rows `X`: (rows,), or (rows, targets) if y was 2-D."""
        return self._predict(X, None, "error")

    def predict_proba(self, X: Data) -> Floats:
        """Return the probability of each of `classes` for the rows `X`, as (rows, classes)."""
        return self._predict_proba(X, None, "error")

    def predict_dist(self, X: Data) -> Distribution:
        """Return the mean for the rows `X`, with the noise of a "gaussian" or "poisson" loss."""
        return self._distribution(X, None, "error")

    def predict_quantiles(self, X: Data) -> Floats:
        """Return what `predict` does for `X`, with a last axis for the levels of `vn.Quantiles`."""
        return self._predict_quantiles(X, None, "error")

    def evaluate(
        self,
        X: Data,
        y: Data,
        *,
        sample_weight: Data | None = None,
        metric: str | Function | None = None,
    ) -> dict[str, float]:
        """Return the network's scores on the rows `X`, whose true targets are `y`.

        `sample_weight` weighs the rows, and `metric` adds a scorer of scikit-learn, as in `train`.
        """
        return evaluate_mean(self._model, DataArguments(X, y, None, sample_weight), metric, "error")

    def with_params(self, params: Pytree) -> "Net":
        """Return a new Net with a copy of the weights `params`, which are shaped like its own."""
        if not np.isfinite(flat := as_matrix(self._architecture, params)).all():
            raise ValueError("params must hold real numbers that are finite in float32.")
        return Net(replace(self._model, weights=Vectors.of([flat])))

    def __call__(self, x: ArrayLike) -> Floats:
        """Return values or probabilities for `x`, a numeric row or batch. This checks nothing."""
        prepare, hidden, activate, W, b, finish = self._fast_pass
        values = np.asarray(x, np.float32) if prepare is None else prepare(x)
        for weights, bias in hidden:
            values = values.dot(weights)
            values += bias
            values = activate(values)
        values = values.dot(W) + b
        return values if finish is None else finish(values)

    def to_jax(self) -> Callable[[Any], Any]:
        """Return a pure function of one encoded row or a batch, for `jit`, `grad` and `vmap`.

        It gives what `predict` does for regression, and what `predict_proba` does for classes.
        """
        return self._to_jax(members=False)

    def __repr__(self) -> str:
        return f"<Net {self._architecture.text}, {self._targets.task}: {self.mlp!r}>"

    @property
    def _architecture(self) -> Architecture:
        return self._model.roster.architecture_of(0)

    @cached_property
    def _fast_pass(self) -> FastPass:
        return fast_pass(self._model.roster, self._weights())

    def _weights(self) -> Floats[PARAMETERS]:
        if not len(weights := self._model.weights[0]):
            return np.broadcast_to(np.float32("nan"), self._architecture.size)
        return weights.copy()
