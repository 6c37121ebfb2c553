"""Defines the fitted model that a Net, an Ensemble and `init=` all hold, with its calibration."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vmapnets._data.encode.scaling import take_scaling
from vmapnets._data.matrices import checksum
from vmapnets._data.read.targets import Targets
from vmapnets._model.head import softmax
from vmapnets._model.roster import Roster
from vmapnets._model.vectors import Vectors
from vmapnets._rules.losses import TaskName
from vmapnets._util.arrays import LEVELS, MEMBERS, ROWS, TARGETS, Floats, Ints, Mask, N
from vmapnets._util.grouping import combinations, offsets

_LOG_RANGE, _HALVINGS = 12.0, 32  # These bound the bisection for a temperature's logarithm.
_ROUND_UP = 8 * np.finfo(np.float64).eps  # more than a residual and its bound lose together


@dataclass(frozen=True)
class Calibration:
    """For each key and target with any rows, holds a temperature or the sorted residuals."""

    values: Floats[N]  # key after key, and within each, column after column
    counts: Ints[LEVELS, TARGETS]
    # Whether a key's quantiles are moved by its residuals. Release 2 scaled their range instead.
    is_additive: Mask[LEVELS]

    @classmethod
    def blank(cls, targets: int) -> "Calibration":
        """Return the calibration of one key that had no rows."""
        return cls(np.zeros(0), np.zeros((1, targets), np.int64), np.ones(1, bool))

    @classmethod
    def joined(cls, parts: Sequence["Calibration"]) -> "Calibration":
        each = ((part.values, part.counts, part.is_additive) for part in parts)
        return cls(*map(np.concatenate, zip(*each, strict=True)))

    @classmethod
    def of_residuals(
        cls, residuals: Floats[ROWS, TARGETS], rounding: Floats, key: Ints[ROWS], keys: int
    ) -> "Calibration":
        """Sort the residuals of each key and target, and leave out NaN.

        Each is rounded up, so that the bound made from it does not fall short of its own row. A
        residual that ties with another stands for many rows, whose predictions may differ by their
        `rounding` from call to call, so it is raised by that too.
        """
        targets, is_known = residuals.shape[1], ~np.isnan(residuals)
        cell, known = (key[:, None] * targets + np.arange(targets))[is_known], residuals[is_known]
        order = np.lexsort((known, cell))
        cell, known, slack = cell[order], known[order], rounding[is_known][order]
        ties = (cell[1:] == cell[:-1]) & (known[1:] <= known[:-1] + slack[1:])
        is_tied = np.r_[ties, False][: len(known)] | np.r_[False, ties][: len(known)]
        known = known * (1 + np.sign(known) * _ROUND_UP) + np.where(is_tied, slack, 0)
        counts = np.bincount(cell, minlength=keys * targets).reshape(keys, targets)
        return cls(known[np.lexsort((known, cell))], counts, np.ones(keys, bool))

    @classmethod
    def of_labels(
        cls, logits: Floats[ROWS, LEVELS, TARGETS], truth: Floats, key: Ints[ROWS], keys: int
    ) -> "Calibration":
        """Find the temperatures that give these log probabilities the least log loss."""
        targets, is_known = truth.shape[1], ~np.isnan(truth + logits[:, 0])
        cell = (key[:, None] * targets + np.arange(targets))[is_known]
        label = truth[is_known].astype(int)
        found = _temperatures(logits.mT[is_known], label, cell, keys * targets)
        has_rows = np.bincount(cell, minlength=keys * targets) > 0
        counts = has_rows.astype(np.int64).reshape(keys, targets)
        return cls(found[has_rows], counts, np.ones(keys, bool))

    @cached_property
    def _starts(self) -> Ints[LEVELS, TARGETS]:
        return offsets(self.counts.reshape(-1)).reshape(self.counts.shape)

    def of_key(self, key: int) -> "Calibration":
        start, counts = self._starts[key, 0], self.counts[key : key + 1]
        values = self.values[start : start + counts.sum()]
        return Calibration(values, counts, self.is_additive[key : key + 1])

    def residual_at(self, level: float) -> Floats[LEVELS, TARGETS]:
        """Return the bound that a new residual keeps with this chance, or NaN for too few rows."""
        # A new residual is as likely to fall in any of the count + 1 gaps between the known ones.
        rank = np.ceil((self.counts + 1) * level * (1 - 1e-12)).astype(np.int64)
        index = np.where(rank <= self.counts, self._starts + rank - 1, -1)
        return np.append(self.values, np.nan)[index]

    @cached_property
    def temperatures(self) -> Floats[LEVELS, TARGETS]:
        temperatures = np.ones(self.counts.shape)
        temperatures[self.counts > 0] = self.values
        return temperatures


@dataclass(frozen=True)
class FittedModel:
    """Members with the weights that they predict with, and their shares in a mean."""

    roster: Roster
    weights: Vectors  # A member that failed has none.
    shares: Floats[MEMBERS]  # These sum to one for each key and target.
    calibration: Calibration | None = None

    @classmethod
    def mean_of(
        cls, roster: Roster, weights: Vectors, members: Ints[MEMBERS], shares: Floats[MEMBERS]
    ) -> "FittedModel":
        """Copy these members, so that the model keeps no other member's memory alive."""
        problem = combinations(roster.problem[members])[1]
        shares = shares / np.bincount(problem, shares)[problem]
        return cls(roster.detach(members), weights.take(members).copy(), shares)

    @classmethod
    def single(cls, roster: Roster, weights: Vectors, member: int) -> "FittedModel":
        """Copy one member, as if its key, its target and its seed had been all of its call."""
        roster = roster.detach(np.array([member])).without_keys()
        seed = int(roster.members["seed"][0])
        roster = replace(roster, settings=roster.settings.with_values("seed", lambda _: seed))
        if (schema := roster.schema).target_groups > 1:
            column, whole = roster.columns_of(0), schema.targets
            names = whole.labels[column].tolist()
            targets = Targets(whole.task, names, 1, True, whole.levels[column])
            scaling = take_scaling(roster.scaling, np.array([0]), targets=column)
            roster.members["target"] = 0
            roster = replace(roster, schema=replace(schema, targets=targets), scaling=scaling)
        return cls(roster, Vectors.of([weights[member]]), np.ones(1))

    def counted(self) -> Ints[MEMBERS]:
        """Return the members that have weights and a share in the mean."""
        return np.flatnonzero((self.weights.lengths > 0) & (self.shares > 0))

    def of_key(self, key: int) -> "FittedModel":
        members = np.flatnonzero(self.roster.members["key"] == key)
        roster = self.roster.detach(members).without_keys()
        calibration = self.calibration and self.calibration.of_key(key)
        return FittedModel(roster, self.weights.take(members), self.shares[members], calibration)

    def checksum(self) -> str:
        """Return a checksum of the weights and the scaling."""
        scaling = vars(self.roster.scaling).values()
        return checksum(self.weights.flat(), *(array.reshape(-1) for array in scaling))


def least_log_probability(task: TaskName) -> float:
    """Return the floor of what a temperature acts on. A label's 1 - p is no finer than eps."""
    limits = np.finfo(np.float64)
    return math.log(limits.eps if task == "multilabel" else limits.tiny)


def _temperatures(
    logits: Floats[ROWS, LEVELS], label: Ints[ROWS], cell: Ints[ROWS], cells: int
) -> Floats[N]:
    """Fit a temperature for each cell (a key and a target), by bisection on its log loss's slope.

    A standard normal prior on the logarithm keeps a few rows that are all right, or all wrong, from
    sending a temperature to zero or to infinity.
    """
    margins = logits - logits[np.arange(len(label)), label, None]
    log_inverse, step = np.zeros(cells), _LOG_RANGE
    for _ in range(_HALVINGS):
        scaled = margins * np.exp(log_inverse)[cell, None]
        slope = np.bincount(cell, (softmax(scaled) * scaled).sum(axis=1), cells) + log_inverse
        step /= 2
        log_inverse -= step * np.sign(slope)
    return np.exp(-log_inverse)
