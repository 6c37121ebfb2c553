"""Between the vectors of a State and the zero-padded rows of a stack."""

from collections.abc import Iterator

import numpy as np

from vmapnets._engines.stacked.form import Form
from vmapnets._members.architecture import Architecture
from vmapnets._members.recipes import Recipes
from vmapnets._members.state import lengths
from vmapnets._settings.table import groups


def padded(form: Form, recipes: Recipes, vectors: np.ndarray, copies: int) -> np.ndarray:
    """(members, copies × padded size). Empty vectors become zeros."""
    rows = np.zeros((len(vectors), copies * form.architecture.size), np.float32)
    for members, places in _places(form, recipes, np.flatnonzero(lengths(vectors)), copies):
        rows[(members[:, None], places) if form.padded else members] = vectors[members].tolist()
    return rows


def unpadded(form: Form, recipes: Recipes, rows: np.ndarray, copy: bool) -> np.ndarray:
    if not form.padded or not rows.size:
        return np.fromiter(rows.copy() if copy else rows, object, len(rows))
    vectors, copies = np.empty(len(rows), object), rows.shape[1] // form.architecture.size
    for members, places in _places(form, recipes, np.arange(len(rows)), copies):
        vectors[members] = np.fromiter(rows[members[:, None], places], object, len(members))
    return vectors


def _places(
    form: Form, recipes: Recipes, members: np.ndarray, copies: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each architecture: its members, and where each of its weights lies in a padded row."""
    size = form.architecture.size
    layers = list(form.architecture.layers(np.arange(size)))
    for group in groups(recipes["architecture"][members]):
        own: Architecture = recipes.architectures[recipes["architecture"][members[group[0]]]]
        parts = []
        for (W, b), inputs, outputs in zip(layers, own.widths, own.widths[1:], strict=False):
            parts += [W[:inputs, :outputs].reshape(-1), b[:outputs]]
        yield (
            members[group],
            (np.concatenate(parts) + size * np.arange(copies)[:, None]).reshape(-1),
        )
