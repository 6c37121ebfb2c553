"""Several trained networks that predict as one."""

from collections.abc import Hashable
from functools import cached_property

import numpy as np

from vmapnets._arrays import MEMBERS, Data, Floats, Ints, Values
from vmapnets._data import labels
from vmapnets._members.record import Roster
from vmapnets._members.vectors import Vectors
from vmapnets._results import views
from vmapnets._results.net import Net
from vmapnets._results.predictor import Distribution, Predictor
from vmapnets._settings.options import Unknown
from vmapnets._settings.table import combinations


class Ensemble(Predictor):
    """A weighted mean of values or probabilities, in NumPy alone.

    If it was trained with `per`, each row goes to the networks of its own key, and
    `unknown="nan"` lets new keys through.
    """

    _kind = "ensemble"

    @classmethod
    def _of(
        cls, roster: Roster, weights: Vectors, members: Ints[MEMBERS], shares: Floats[MEMBERS]
    ) -> "Ensemble":
        problem = combinations(roster.problem[members])[1]
        copies = weights.take(members).copy()
        return cls(roster.detach(members), copies, shares / np.bincount(problem, shares)[problem])

    @cached_property
    def nets(self) -> list[Net]:
        return [Net._of(self._roster, self._weights, member) for member in range(len(self))]

    @property
    def weights(self) -> Floats[MEMBERS]:
        """One for each of `nets`. They sum to one within each key and target."""
        return self._shares.copy()

    def predict(self, X: Data, per: Data | None = None, unknown: Unknown = "error") -> Values:
        """Values or labels: (rows,), or (rows, targets) if y was 2-D."""
        return self._predict(X, per, unknown)

    def predict_proba(self, X: Data, per: Data | None = None, unknown: Unknown = "error") -> Floats:
        """(rows, classes)."""
        return self._predict_proba(X, per, unknown)

    def predict_dist(
        self, X: Data, per: Data | None = None, unknown: Unknown = "error"
    ) -> Distribution:
        """`mean`, `std`, `model_std` and `noise_std`, each shaped like `predict`."""
        return self._predict_dist(X, per, unknown)

    def predict_quantiles(
        self, X: Data, per: Data | None = None, unknown: Unknown = "error"
    ) -> Floats:
        """Shaped like `predict`, with a last axis of levels. Each is the mean of the networks'."""
        return self._predict_quantiles(X, per, unknown)

    def __len__(self) -> int:
        return len(self._roster)

    __iter__ = None  # indexing is by key, so Python's fallback would mislead; iterate over `nets`

    def __getitem__(self, key: Hashable) -> "Ensemble":
        """The ensemble of one key, which predicts without `per`."""
        keys = self._roster.schema.keys
        if keys is None:
            raise TypeError(
                "Only an ensemble trained with per has keys. For a member, use nets[i]."
            )
        members = np.flatnonzero(self._roster.members["key"] == labels.positions(keys, [key])[0])
        if not len(members):
            pair = labels.retyped(keys, [key])
            hint = f" It has {pair[1]}, which is of another type." if pair else ""
            raise KeyError(f"The ensemble has no network for the key {key!r}.{hint}")
        roster = self._roster.detach(members).without_keys()
        return Ensemble(roster, self._weights.take(members), self._shares[members])

    def __repr__(self) -> str:
        return views.as_text(*views.of_ensemble(self._roster, self._shares))

    def _repr_html_(self) -> str:
        return views.as_html(*views.of_ensemble(self._roster, self._shares))
