"""What a Net and an Ensemble share: the weighted mean of some members' predictions."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from vmapnets._arrays import LEVELS, MEMBERS, TARGETS, Data, Floats, Values
from vmapnets._data import encodings
from vmapnets._files import archive, records
from vmapnets._files.archive import Path
from vmapnets._members.record import Roster
from vmapnets._members.vectors import Vectors, as_vectors
from vmapnets._results import forward
from vmapnets._settings.options import Unknown


@dataclass(frozen=True)
class Distribution:
    """What `predict_dist` returns. `std**2` is `model_std**2 + noise_std**2`.

    Attributes:
        mean: The prediction.
        std: Its whole uncertainty.
        model_std: How much the members disagree.
        noise_std: The noise that they predict; zero without the loss "gaussian" or "poisson".
    """

    mean: Floats
    std: Floats
    model_std: Floats
    noise_std: Floats


def require_made_here(made: object, given: object, expected: type) -> None:
    if not isinstance(given, expected):
        raise TypeError(
            f"vn.{type(made).__name__} cannot be made from a {type(given).__name__}. It comes from "
            "vn.train or vn.load, or from a Study: study[0], study[mask], study.ensemble()."
        )


class Predictor:
    _kind: ClassVar[str]

    def __init__(self, roster: Roster, weights: Vectors, shares: Floats[MEMBERS]) -> None:
        require_made_here(self, roster, Roster)
        self._roster, self._weights, self._shares = roster, as_vectors(weights), shares

    def __getstate__(self) -> archive.Contents:
        return records.dump_networks(self._kind, self._roster, self._weights, self._shares)

    def __setstate__(self, contents: archive.Contents) -> None:
        with archive.upgraded(contents) as (header, arrays):
            self._roster, self._weights, self._shares = records.restore_networks(header, arrays)

    @property
    def classes(self) -> Values[LEVELS] | None:
        """What the last axis of `predict_proba` stands for; None for regression."""
        return self._roster.schema.targets.classes

    @property
    def input_names(self) -> list[Hashable]:
        """A name for each input, one-hot and is-missing ones included."""
        return encodings.input_names(self._roster.schema.inputs, self._roster.inputs_used())

    def save(self, path: Path) -> None:
        """Write one .npz file, which `vn.load` reads."""
        archive.write(path, self.__getstate__())

    def _predict(self, X: Data, per: Data | None = None, unknown: Unknown = "error") -> Values:
        return forward.as_predictions(self._roster.schema, self._moments(X, per, unknown, False)[0])

    def _predict_proba(
        self, X: Data, per: Data | None = None, unknown: Unknown = "error"
    ) -> Floats:
        forward.require_classes(self._roster.schema)
        return self._moments(X, per, unknown, False)[0]

    def _predict_dist(
        self, X: Data, per: Data | None = None, unknown: Unknown = "error"
    ) -> Distribution:
        schema = self._roster.schema
        if schema.targets.task != "regression":
            raise ValueError("predict_dist is for regression. For classes, use predict_proba.")
        if any(loss.levels for loss in self._roster.losses):
            raise ValueError(
                "predict_dist needs a mean and a spread, and these networks predict quantiles. "
                "Use predict_quantiles."
            )
        mean, model, noise = self._moments(X, per, unknown, True)
        parts = (
            mean,
            *(np.sqrt(variance) * self._unit for variance in (model + noise, model, noise)),
        )
        return Distribution(*(forward.as_predictions(schema, part) for part in parts))

    def _predict_quantiles(
        self, X: Data, per: Data | None = None, unknown: Unknown = "error"
    ) -> Floats:
        schema, levels = self._roster.schema, forward.require_levels(self._roster)
        rows, pieces = forward.routed(self._roster, self._weights, X, per, unknown)
        shape = rows, forward.result_width(schema)
        sums, total = np.zeros((*shape, len(levels))), np.zeros((*shape, 1))
        for piece in pieces:
            at, shares = (piece.rows, piece.columns), self._shares[piece.members]
            sums[at] += np.einsum("m,mrcl->rcl", shares, piece.quantiles())
            total[at] += shares.sum()
        sums /= np.where(total > 0, total, np.nan)
        sums.sort()  # a mean of sorted levels is sorted but for rounding
        return forward.as_quantiles(schema, sums)

    @property
    def _unit(self) -> Floats[TARGETS]:
        """For each target, what spreads are counted in, so that their squares stay in range."""
        spread = self._roster.scaling.y_spread
        return np.ldexp(1.0, np.frexp(spread)[1].mean(axis=0).astype(np.int32))

    def _moments(self, X: Data, per: Data | None, unknown: Unknown, spread: bool) -> Floats:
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
                sums[1][at] += np.where(before > 0, gap, 0) ** 2 * before * share / (before + share)
                if (noise := piece.noise()) is not None:
                    sums[2][at] += np.einsum("m,mrc->rc", shares, (noise / unit) ** 2)
            sums[0][at] += share * mean
            total[at] = before + share
        return np.array(sums) / np.where(total > 0, total, np.nan)
