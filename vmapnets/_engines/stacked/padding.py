"""Between the vectors of a State and the zero-padded rows of a stack."""

from collections.abc import Iterator

import numpy as np

from vmapnets._engines.stacked.spec import ProgramSpec
from vmapnets._model.architecture import Array
from vmapnets._model.vectors import Vectors
from vmapnets._rules import hashing
from vmapnets._rules.language import Xp
from vmapnets._state.recipes import Recipes
from vmapnets._util.arrays import MEMBERS, Floats, Ints, N
from vmapnets._util.grouping import groups


def first_weights(spec: ProgramSpec, key: Array, widths: Array, limits: Array, xp: Xp) -> Array:
    """(members, parameters), for members of these own widths and `init_limits`, in NumPy or JAX."""
    parts = []
    for block in spec.architecture.blocks:
        part = xp.zeros((len(key), *block.shape), np.float32)
        if block.name == "W":
            inputs, outputs = (widths[:, block.layer + side, None, None] for side in (0, 1))
            row, column = xp.indices(block.shape, np.uint32)
            unit = hashing.initial_weight(key[:, None, None], block.layer, row * outputs + column)
            drawn = unit * limits[:, block.layer, None, None]
            part = xp.where((row < inputs) & (column < outputs), drawn, part)
        parts.append(part.reshape(len(key), -1))
    return xp.concatenate(parts, axis=1)


def put_padded(
    rows: Floats[MEMBERS, N], spec: ProgramSpec, recipes: Recipes, vectors: Vectors
) -> Floats[MEMBERS, N]:
    """Write the vectors that there are into `rows`, whose padding is zero, and return it."""
    present = np.flatnonzero(vectors.lengths)
    if spec.padded:
        for members, places in _places(spec, recipes, present, rows.shape[1]):
            rows[members[:, None], places] = vectors.take(members).matrix()
    elif len(present):
        rows[present] = vectors.take(present).matrix()
    return rows


def unpadded(spec: ProgramSpec, recipes: Recipes, rows: Floats[MEMBERS, N]) -> Vectors:
    """Without padding, these are views of `rows`."""
    if not spec.padded:
        return Vectors.of_rows(rows)
    vectors = Vectors.empty(len(rows))
    for members, places in _places(spec, recipes, np.arange(len(rows)), rows.shape[1]):
        vectors.put(members, Vectors.of_rows(rows[members[:, None], places]))
    return vectors


def _places(
    spec: ProgramSpec, recipes: Recipes, members: Ints[MEMBERS], width: int
) -> Iterator[tuple[Ints[MEMBERS], Ints[N]]]:
    """For each architecture: its members, and where each of its values lies in a padded row."""
    size = spec.architecture.size
    every = np.arange(size)
    padded = [block.view(every) for block in spec.architecture.blocks]
    copies = np.arange(0, width, size)[:, None]  # a row of moments holds two
    for group in groups(recipes["architecture"][members]):
        own = recipes.architectures[recipes["architecture"][members[group[0]]]]
        pairs = zip(padded, own.blocks, strict=True)
        parts = [places[tuple(map(slice, block.shape))].reshape(-1) for places, block in pairs]
        yield members[group], (np.concatenate(parts) + copies).reshape(-1)
