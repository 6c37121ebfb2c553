"""Between the vectors of a State and the zero-padded rows of a stack."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from vmapnets import _hashing
from vmapnets._engines.stacked.spec import ProgramSpec
from vmapnets._members.recipes import Recipes
from vmapnets._members.vectors import Vectors
from vmapnets._settings.table import groups


def first_weights(spec: ProgramSpec, key: Any, widths: Any, xp: Any) -> Any:
    """Glorot-uniform rows for members of these own widths, in NumPy or in JAX."""
    blocks = []
    for layer, (height, width) in enumerate(pairwise(spec.architecture.widths)):
        inputs, outputs = (widths[:, index, None, None] for index in (layer, layer + 1))
        row, column = xp.indices((height + 1, width), np.uint32)  # the last row is the bias
        unit = _hashing.initial_weight(key[:, None, None], layer, row * outputs + column)
        block = unit * xp.sqrt(6 / (inputs + outputs)).astype(np.float32)
        block = xp.where((row < inputs) & (column < outputs), block, np.float32(0))
        blocks.append(block.reshape(len(key), -1))
    return xp.concatenate(blocks, axis=1)


def put_padded(
    rows: np.ndarray, spec: ProgramSpec, recipes: Recipes, vectors: Vectors
) -> np.ndarray:
    """Write the vectors that there are into `rows`, whose padding is zero, and return it."""
    present = np.flatnonzero(vectors.lengths)
    if spec.padded:
        for members, places in _places(spec, recipes, present, rows.shape[1]):
            rows[members[:, None], places] = vectors.take(members).matrix()
    elif len(present):
        rows[present] = vectors.take(present).matrix()
    return rows


def unpadded(spec: ProgramSpec, recipes: Recipes, rows: np.ndarray) -> Vectors:
    """Without padding, these are views of `rows`."""
    if not spec.padded:
        return Vectors.of_rows(rows)
    vectors = Vectors.empty(len(rows))
    for members, places in _places(spec, recipes, np.arange(len(rows)), rows.shape[1]):
        vectors.put(members, Vectors.of_rows(rows[members[:, None], places]))
    return vectors


def _places(
    spec: ProgramSpec, recipes: Recipes, members: np.ndarray, width: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each architecture: its members, and where each of its values lies in a padded row."""
    size = spec.architecture.size
    layers = list(spec.architecture.layers(np.arange(size)))
    copies = np.arange(0, width, size)[:, None]  # a row of moments holds two
    for group in groups(recipes["architecture"][members]):
        own = recipes.architectures[recipes["architecture"][members[group[0]]]]
        parts = []
        for (W, b), (inputs, outputs) in zip(layers, pairwise(own.widths), strict=True):
            parts += [W[:inputs, :outputs].reshape(-1), b[:outputs]]
        yield members[group], (np.concatenate(parts) + copies).reshape(-1)
