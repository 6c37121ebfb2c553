"""All that the programs know of a member and never change, as one row of 32-bit words.

Each array sent to a device has its price, so there is one: the fields of RECIPE, the start and the
count of each part of the member's split, its own widths, the limits of its first weights, and its
Reader of X and of y, and where its target means lie.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from jax import Array

from vmapnets._data.dataset import Dataset
from vmapnets._data.read.inputs import MEAN, VALUE
from vmapnets._data.split.splits import TRAIN, VALIDATION
from vmapnets._engines.inputs import member_inputs
from vmapnets._engines.stacked.network import Fields
from vmapnets._engines.stacked.rows import Reader, reader
from vmapnets._engines.stacked.spec import ProgramSpec
from vmapnets._state.recipes import RECIPE, Recipes
from vmapnets._state.state import words
from vmapnets._util.arrays import MEMBERS, N, Words
from vmapnets._util.grouping import combinations

_PARTS = 4  # of a split


@lru_cache
def row_type(spec: ProgramSpec) -> np.dtype:
    architecture, fields = spec.architecture, len(Reader._fields)
    return np.dtype(
        [
            *RECIPE.descr,
            ("starts", "u4", (_PARTS,)),
            ("counts", "u4", (_PARTS,)),
            ("widths", "u4", (len(architecture.widths),)),
            ("limits", "f4", (len(architecture.matrices),)),
            ("x_reader", "f4", (fields, architecture.inputs)),
            ("y_reader", "f4", (fields, architecture.targets)),
            ("means", "i4", (architecture.inputs * (MEAN in spec.encodings),)),
            ("seed", "u4", (0 if architecture.is_dense else 2,)),  # the words of JAX's key for it
        ]
    )


def constants(recipes: Recipes, data: Dataset, spec: ProgramSpec) -> Words[MEMBERS, N]:
    table = np.empty(len(recipes), row_type(spec))
    words(table)[:, : RECIPE.itemsize // 4] = words(recipes.table)
    table["starts"] = data.splits.start.take(recipes["split"], 0)
    table["counts"] = data.splits.count.take(recipes["split"], 0)
    table["widths"] = recipes.by_architecture(lambda architecture: architecture.widths)
    table["limits"] = recipes.init_limits()
    if not spec.architecture.is_dense and recipes.seeds is not None:
        table["seed"] = np.column_stack(np.divmod(recipes.seeds, 2**32))
    x = member_inputs(recipes, data, spec.architecture.inputs)
    table["x_reader"] = reader(x.source, x.x_mean, x.x_factor, x.x_fill, x.level).take(x.row, 0)
    if MEAN in spec.encodings:
        table["means"] = x.means.take(x.row, 0)
    first, which = combinations(x.row, recipes["target"])
    columns = recipes["target"][first, None] + np.arange(spec.architecture.targets)
    at = x.row[first, None], columns
    table["y_reader"] = reader(columns, x.y_mean[at], x.y_factor[at], np.nan, VALUE).take(which, 0)
    return words(table)


def recipe_fields(spec: ProgramSpec, fixed: Array) -> Fields:
    fields = named(fixed, row_type(spec))
    starts = fields["starts"]
    return fields | {"train_start": starts[:, TRAIN], "val_start": starts[:, VALIDATION]}


def named(matrix: Array, dtype: Any) -> Fields:
    """A matrix of words on a device, as the fields of the record that is in each row."""
    fields = {}
    for name, (kind, offset) in dtype.fields.items():
        block = matrix[:, offset // 4 : offset // 4 + math.prod(kind.shape)]
        fields[name] = block.reshape(len(matrix), *kind.shape).view(kind.base)
    return fields
