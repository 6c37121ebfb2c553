"""Turns encoded rows into the inputs of networks, in code that serves NumPy, JAX and ONNX."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from vmapnets._data.encode import target_means
from vmapnets._data.encode.target_means import MISSING_LEVEL, NO_INNER_FOLD
from vmapnets._data.read.inputs import IS_MISSING, MEAN, RAMP, ROBUST, VALUE, is_flag
from vmapnets._model.roster import Member, Roster
from vmapnets._rules.encodings import ramp, squash
from vmapnets._rules.language import Real, Xp
from vmapnets._util.arrays import INPUTS, MEMBERS, ROWS, Ints, N
from vmapnets._util.grouping import combinations, distinct


class Matrix(NamedTuple):
    """Rows as `encode` gives them, with what else it takes to turn them into inputs."""

    high: Real
    low: Real = None  # what float64 held beyond `high`, if the backend works in float32
    inner_folds: Ints[ROWS, N] | int = NO_INNER_FOLD  # Training rows read their own fold's means.


class Encoder:
    """Scales and encodes rows as the inputs of one member, or of each of an array of members.

    Those must have the same `input_kinds`. Their arrays here have the shape (..., 1, inputs).
    """

    def __init__(self, roster: Roster, members: Member | Ints) -> None:
        self.inputs, scaling = roster.schema.inputs, roster.scaling
        split, selection = roster.members["split"][members], roster.selection[members]
        self.chosen: Ints = roster.selections[selection.flat[0]]
        kinds = _kinds(self.inputs.level[self.chosen])
        if split.ndim:
            split = split[..., None, None]
            if (selection != selection.flat[0]).any():
                used, which = np.unique(selection, return_inverse=True)
                lists = np.array([roster.selections[i] for i in used])
                self.chosen = lists[which.reshape(selection.shape), None]
        self.source, self.level = self.inputs.source[self.chosen], self.inputs.level[self.chosen]
        self.mean, self.scale, self.fill, self.spread = (
            array[split, self.chosen]
            for array in (scaling.x_mean, scaling.x_scale, scaling.x_fill, scaling.x_spread)
        )
        edges = [0, *(np.flatnonzero(kinds[1:] != kinds[:-1]) + 1).tolist(), len(kinds)]
        self.runs = [
            self._target_means(slice(start, end), roster, members)
            if kinds[start] == MEAN
            else self._scaled(slice(start, end), int(kinds[start]))
            for start, end in pairwise(edges)
        ]

    def __call__(self, matrix: Matrix, xp: Xp) -> Real:
        """Map (..., rows, columns of X) to (..., rows, inputs)."""
        runs = [run(matrix, xp).astype(xp.narrow) for run in self.runs]
        return runs[0] if len(runs) == 1 else xp.concatenate(runs, axis=-1)

    def _scaled(self, at: slice, kind: int) -> Callable[[Matrix, Xp], Real]:
        """Return a function that computes these neighbouring inputs, which are of one kind."""
        source, level = self.source[..., at], self.level[..., at]
        mean, factor = self.mean[..., at], 1 / self.scale[..., at]
        if kind == IS_MISSING:
            if_missing, if_equal = factor * (level == IS_MISSING), factor * (level >= 0)

            def flags(matrix: Matrix, xp: Xp) -> Real:
                raw = cells(matrix.high, source, xp)
                known = (raw == level).astype(xp.wide) * if_equal
                return xp.where(xp.isnan(raw), if_missing, known)

            return flags
        fill, bound = self.fill[..., at] - mean, {VALUE: None, ROBUST: squash, RAMP: ramp}[kind]

        def numbers(matrix: Matrix, xp: Xp) -> Real:
            raw, high = cells(matrix.high, source, xp), mean.astype(xp.wide, copy=False)
            centred = raw - high
            if matrix.low is not None:
                centred += cells(matrix.low, source, xp) - (mean - high)
            scaled = xp.where(xp.isnan(raw), fill, centred)
            scaled *= factor
            return bound(scaled, xp) if bound else scaled

        return numbers

    def _target_means(
        self, at: slice, roster: Roster, members: Member | Ints
    ) -> Callable[[Matrix, Xp], Real]:
        source, own = self.source[..., at], roster.members[np.ravel(members)]
        used, which = combinations(own["split"], own["target"])
        means = roster.scaling.level_means.shape[1] // roster.schema.target_groups
        own = own[used, None]
        table = roster.scaling.level_means[own["split"], own["target"] + np.arange(means)]
        target, first = target_means.places(self.inputs, self.chosen[..., at])
        which = which.reshape(*np.shape(members), 1, 1) if np.ndim(members) else which
        starts = ((which * means + target) * table.shape[2] + first).astype(np.int32)
        counts = [0.0 if levels is None else 1.0 * len(levels) for levels in self.inputs.levels]
        new_level = np.array(counts)[source]
        by_fold, overall = table.reshape(-1, table.shape[-1]), table[..., NO_INNER_FOLD].reshape(-1)

        def looked_up(matrix: Matrix, xp: Xp) -> Real:
            codes = cells(matrix.high, source, xp)
            is_missing = xp.isnan(codes)
            nearest = xp.minimum(xp.maximum(xp.where(is_missing, 0.0, codes), 0.0), new_level)
            # As with one-hot inputs, any number but a level's is a new level.
            known = xp.where(nearest.astype(np.int32).astype(xp.wide) == codes, codes, new_level)
            indices = xp.where(is_missing, MISSING_LEVEL, known).astype(np.int32) + starts
            if isinstance(matrix.inner_folds, int):
                return xp.take(overall, indices, axis=0)
            return by_fold[indices, matrix.inner_folds]

        return looked_up


def cells(matrix: Real, source: Ints, xp: Xp) -> Real:
    """Take the columns `source`, which may differ from member to member."""
    if source.ndim == 1:
        return xp.take(matrix, source, axis=-1)
    return xp.take_along_axis(matrix[(None,) * (source.ndim - matrix.ndim)], source, axis=-1)


def input_kinds(roster: Roster) -> Ints[MEMBERS]:
    """Number the members by the kinds of their inputs, in order, whatever columns those read."""
    level = roster.schema.inputs.level
    return distinct([_kinds(level[own]).tobytes() for own in roster.selections])[1][
        roster.selection
    ]


def _kinds(level: Ints[INPUTS]) -> Ints[INPUTS]:
    return np.where(is_flag(level), IS_MISSING, level)  # All flags are of one kind.
