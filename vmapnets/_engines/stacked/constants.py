"""A job's recipes and scalings, as the few arrays that the programs take."""

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._data.inputs import VALUE
from vmapnets._data.splits import TRAIN, VALIDATION
from vmapnets._engines.inputs import member_inputs
from vmapnets._engines.stacked.form import Form
from vmapnets._engines.stacked.member import Reading
from vmapnets._engines.stacked.program import PLACED_RECIPE, Constants
from vmapnets._engines.stacked.rows import reader
from vmapnets._members.recipes import Recipes


def words(table: np.ndarray) -> np.ndarray:
    """A table whose fields all have four bytes, as a matrix of uint32."""
    return table.view(np.uint32).reshape(len(table), -1)


def constants(recipes: Recipes, data: Dataset, form: Form) -> tuple[Constants, Reading]:
    inputs, targets = form.architecture.widths[0], form.architecture.targets
    starts = data.splits.start[recipes["split"]][:, [TRAIN, VALIDATION]]
    widths = np.array([a.widths for a in recipes.architectures])[recipes["architecture"]]
    recipe = np.hstack([words(recipes.table), starts, widths], dtype=np.uint32, casting="unsafe")
    x = member_inputs(recipes, data, inputs)
    x_reader = reader(x.source, x.x_mean, x.x_factor, x.x_fill, x.level)[x.row]
    columns = recipes["target"][:, None] + np.arange(targets)
    at = x.row[:, None], columns
    y_reader = reader(columns, x.y_mean[at], x.y_factor[at], np.nan, VALUE)
    x_direct = bool((x.direct == inputs).all()) and inputs == data.table.x.shape[1]
    return Constants(recipe, x_reader, y_reader), Reading(
        x_direct, targets == data.table.y.shape[1]
    )


def judging(fixed: Constants, recipes: Recipes, data: Dataset, part: int) -> np.ndarray:
    """`fixed.recipe` with the rows of `part` in the place of the validation rows."""
    recipe = fixed.recipe.copy()
    for name, column in (("val_start", data.splits.start), ("val_rows", data.splits.count)):
        recipe[:, PLACED_RECIPE.fields[name][1] // 4] = column[recipes["split"], part]
    return recipe
