"""A job's recipes and scalings, as the few arrays that the programs take."""

from typing import Any, NamedTuple

import jax
import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._data.inputs import VALUE
from vmapnets._data.splits import TRAIN, VALIDATION
from vmapnets._engines.inputs import member_inputs
from vmapnets._engines.stacked.form import Form
from vmapnets._engines.stacked.member import Fields
from vmapnets._engines.stacked.rows import Reader, reader
from vmapnets._members.recipes import RECIPE, Recipes
from vmapnets._members.state import words
from vmapnets._settings.table import combinations

_PARTS = 4  # of a split
_STARTS, _COUNTS, _WIDTHS = (RECIPE.itemsize // 4 + _PARTS * index for index in range(3))


class Constants(NamedTuple):
    """Each has the member axis first."""

    recipe: Any  # the words of RECIPE, the start and count of each part, the member's own widths
    x_reader: Any
    y_reader: Any

    def fields(self) -> Fields:
        starts, counts = self.recipe[:, _STARTS:_COUNTS], self.recipe[:, _COUNTS:_WIDTHS]
        return named(self.recipe, RECIPE) | {
            "starts": starts,
            "counts": counts,
            "train_start": starts[:, TRAIN],
            "val_start": starts[:, VALIDATION],
            "widths": self.recipe[:, _WIDTHS:],
            "x_reader": self.x_reader,
            "y_reader": self.y_reader,
        }


def constants(recipes: Recipes, data: Dataset, form: Form) -> Constants:
    inputs, targets = form.architecture.widths[0], form.architecture.targets
    parts = np.hstack([data.splits.start, data.splits.count]).take(recipes["split"], 0)
    widths = recipes.by_architecture(lambda architecture: architecture.widths)
    recipe = np.hstack([words(recipes.table), parts, widths], dtype=np.uint32, casting="unsafe")
    x = member_inputs(recipes, data, inputs)
    x_reader = reader(x.source, x.x_mean, x.x_factor, x.x_fill, x.level).take(x.row, 0)
    first, which = combinations(x.row, recipes["target"])
    columns = recipes["target"][first, None] + np.arange(targets)
    at = x.row[first, None], columns
    y_reader = reader(columns, x.y_mean[at], x.y_factor[at], np.nan, VALUE).take(which, 0)
    return Constants(recipe, x_reader, y_reader)


def shapes(form: Form, tile: int) -> Constants:
    architecture, fields = form.architecture, len(Reader._fields)
    return Constants(
        jax.ShapeDtypeStruct((tile, _WIDTHS + len(architecture.widths)), np.uint32),
        jax.ShapeDtypeStruct((tile, fields, architecture.widths[0]), np.float32),
        jax.ShapeDtypeStruct((tile, fields, architecture.targets), np.float32),
    )


def named(matrix: Any, dtype: Any) -> Fields:
    """The leading columns of a matrix of words, as the fields of a record."""
    return {name: matrix[:, i].view(dtype[name]) for i, name in enumerate(dtype.names)}
