"""Several trained networks that predict as one."""

from collections.abc import Hashable
from functools import cached_property

import numpy as np

from vmapnets._analysis import intervals
from vmapnets._data.read import labels
from vmapnets._data.seen_rows import SeenRows
from vmapnets._display import views
from vmapnets._model import host
from vmapnets._model.roster import Roster
from vmapnets._model.vectors import Vectors
from vmapnets._net import Net
from vmapnets._predictor import Distribution, Fallback, Predictor
from vmapnets._settings.functions import Function
from vmapnets._util import checks
from vmapnets._util.arrays import LEVELS, MEMBERS, Data, Floats, Ints, Values
from vmapnets._util.grouping import combinations


class Ensemble(Predictor):
    """A weighted mean of values or probabilities.

    If it was trained with `per`, each row goes to the networks of its own key. Other keys are
    an error, unless `unknown` is "nan", or a Net or Ensemble to predict them.
    """

    _kind = "ensemble"
    _seen: SeenRows | None = None  # its Study's training rows, which a file must not give away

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

    @property
    def keys(self) -> Values[LEVELS] | None:
        """The keys of `per` that have networks, or None without `per`."""
        keys = self._roster.schema.keys
        return None if keys is None else keys[np.unique(self._roster.members["key"])]

    def predict(self, X: Data, per: Data | None = None, unknown: Fallback = "error") -> Values:
        """Values or labels: (rows,), or (rows, targets) if y was 2-D."""
        return self._predict(X, per, unknown)

    def predict_proba(
        self, X: Data, per: Data | None = None, unknown: Fallback = "error"
    ) -> Floats:
        """(rows, classes)."""
        return self._predict_proba(X, per, unknown)

    def predict_dist(
        self, X: Data, per: Data | None = None, unknown: Fallback = "error"
    ) -> Distribution:
        """`mean`, `std`, `model_std` and `noise_std`, each shaped like `predict`."""
        return self._predict_dist(X, per, unknown)

    def predict_quantiles(
        self, X: Data, per: Data | None = None, unknown: Fallback = "error"
    ) -> Floats:
        """Shaped like `predict`, with a last axis of levels. Each is the mean of the networks'."""
        return self._predict_quantiles(X, per, unknown)

    def predict_interval(
        self, X: Data, level: float = 0.9, per: Data | None = None, unknown: Fallback = "error"
    ) -> tuple[Floats, Floats]:
        """After `calibrate`: (low, high), which hold y with a chance of at least `level`."""
        level = checks.number("level, such as 0.9 for 90%,", level, below=1, positive=True)
        bounds = intervals.intervals(self, X, per, unknown, level)
        low, high = (host.as_predictions(self._roster.schema, bound) for bound in bounds)
        return low, high

    def calibrate(self, X: Data, y: Data, per: Data | None = None) -> "Ensemble":
        """A new Ensemble, calibrated on rows that it never trained on, for each key and target.

        For classes it has a temperature, which `predict_proba` applies. For values it has its
        residuals on these rows, from which `predict_interval` takes its widths.
        """
        plain = Ensemble(self._roster, self._weights, self._shares)
        calibration = intervals.fitted(plain, X, y, per)
        if self._seen:
            intervals.warn_if_seen(self._roster, self._seen, X, y, per)
        return Ensemble(*plain._networks._replace(calibration=calibration))

    def evaluate(
        self,
        X: Data,
        y: Data,
        per: Data | None = None,
        sample_weight: Data | None = None,
        metric: str | Function | None = None,
        unknown: Fallback = "error",
    ) -> dict[str, float]:
        """The scores of its predictions, as in `Study.evaluate`, over the rows of all keys."""
        return self._evaluate(X, y, per, sample_weight, metric, unknown)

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
        place = int(labels.positions(keys, [key])[0])
        members = np.flatnonzero(self._roster.members["key"] == place)
        if not len(members):
            pair = labels.retyped(keys, [key])
            hint = f" It has {pair[1]}, which is of another type." if pair else ""
            raise KeyError(f"The ensemble has no network for the key {key!r}.{hint}")
        roster = self._roster.detach(members).without_keys()
        calibration = self._calibration and self._calibration.of_key(place)
        return Ensemble(roster, self._weights.take(members), self._shares[members], calibration)

    def __repr__(self) -> str:
        return views.as_text(*views.of_ensemble(self._networks))

    def _repr_html_(self) -> str:
        return views.as_html(*views.of_ensemble(self._networks))
