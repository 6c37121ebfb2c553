"""What a Net and an Ensemble share: the weighted mean of some members' predictions."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from vmapnets._files import records
from vmapnets._files.archive import Path
from vmapnets._members.record import Roster
from vmapnets._members.vectors import Vectors, as_vectors
from vmapnets._results import forward


@dataclass(frozen=True)
class Distribution:
    """What `predict_dist` returns. `std**2` is `model_std**2 + noise_std**2`.

    Attributes:
        mean: The prediction.
        std: Its whole uncertainty.
        model_std: How much the members disagree.
        noise_std: The noise that they predict; zero without the loss "gaussian".
    """

    mean: np.ndarray
    std: np.ndarray
    model_std: np.ndarray
    noise_std: np.ndarray


def require_made_here(made: object, given: object, expected: type) -> None:
    if not isinstance(given, expected):
        raise TypeError(
            f"vn.{type(made).__name__} cannot be made from a {type(given).__name__}. It comes from "
            "vn.train or vn.load, or from a Study: study[0], study[mask], study.ensemble()."
        )


class Predictor:
    _kind: ClassVar[str]

    def __init__(self, roster: Roster, weights: Vectors, shares: np.ndarray) -> None:
        require_made_here(self, roster, Roster)
        self._roster, self._weights, self._shares = roster, as_vectors(weights), shares

    def __reduce__(self) -> tuple[Any, ...]:
        """A user's functions go by name, so that unpickling needs neither them nor JAX."""
        roster = replace(self._roster, settings=self._roster.settings.without_functions())
        return type(self), (roster, self._weights, self._shares)

    @property
    def classes(self) -> np.ndarray | None:
        """What the last axis of `predict_proba` stands for; None for regression."""
        return self._roster.schema.targets.classes

    @property
    def input_names(self) -> list[Any]:
        """A name for each input, one-hot and is-missing ones included."""
        names = self._roster.schema.inputs.input_names
        return [names[i] for i in self._roster.inputs_used()]

    def save(self, path: Path) -> None:
        """Write one .npz file, which `vn.load` reads."""
        records.save_networks(path, self._kind, self._roster, self._weights, self._shares)

    def _predict(self, X: Any, per: Any = None, unknown: str = "error") -> np.ndarray:
        return forward.as_predictions(self._roster.schema, self._moments(X, per, unknown, False)[0])

    def _predict_proba(self, X: Any, per: Any = None, unknown: str = "error") -> np.ndarray:
        forward.require_classes(self._roster.schema)
        return self._moments(X, per, unknown, False)[0]

    def _predict_dist(self, X: Any, per: Any = None, unknown: str = "error") -> Distribution:
        schema = self._roster.schema
        if schema.targets.task != "regression":
            raise ValueError("predict_dist is for regression. For classes, use predict_proba.")
        mean, model, noise = self._moments(X, per, unknown, True)
        parts = (
            mean,
            *(np.sqrt(variance) * self._unit for variance in (model + noise, model, noise)),
        )
        return Distribution(*(forward.as_predictions(schema, part) for part in parts))

    @property
    def _unit(self) -> np.ndarray:
        """For each target, what spreads are counted in, so that their squares stay in range."""
        spread = self._roster.scaling.y_spread
        return np.ldexp(1.0, np.frexp(spread)[1].mean(axis=0).astype(np.int32))

    def _moments(self, X: Any, per: Any, unknown: str, spread: bool) -> np.ndarray:
        """The members' mean and, if `spread`, their variance and mean noise variance in `_unit`."""
        rows, pieces = forward.routed(self._roster, self._weights, X, per, unknown)
        total, *sums = np.zeros(
            (4 if spread else 2, rows, forward.result_width(self._roster.schema))
        )
        units = self._unit if spread else np.ones(0)
        for piece in pieces:
            at, shares = (piece.rows, piece.columns), self._shares[piece.members]
            before, share = total[at], shares.sum()
            mean = np.einsum("m,mrc->rc", shares / share, piece.values)
            if spread:  # merged around each piece's own mean, so that a large offset costs nothing
                unit = units[piece.columns]
                gap = (mean - sums[0][at] / np.where(before > 0, before, 1)) / unit
                sums[1][at] += np.einsum("m,mrc->rc", shares, ((piece.values - mean) / unit) ** 2)
                sums[1][at] += gap**2 * before * share / (before + share)
                if piece.noise is not None:
                    sums[2][at] += np.einsum("m,mrc->rc", shares, (piece.noise / unit) ** 2)
            sums[0][at] += share * mean
            total[at] = before + share
        return np.array(sums) / np.where(total > 0, total, np.nan)
