"""Derives the seeds of `independent` members from their MLP's seed and their key, target and fold.

A key or a target counts by its label and not by its position, so that adding others changes no
seed. Seeds are below 2**32, which suits every library. Changing this changes users' results.
"""

import zlib
from numbers import Real
from typing import Any

import numpy as np

from vmapnets._data.dataset import Schema
from vmapnets._data.read.labels import comparable
from vmapnets._rules import hashing
from vmapnets._util.arrays import LEVELS, MEMBERS, Ints, Records, Values, Words

_FIRST_STREAM = 2**16  # This is beyond the streams that a member's own randomness comes from.


def independent_seeds(members: Records[MEMBERS], schema: Schema, has_folds: bool) -> Ints[MEMBERS]:
    """Return each member's own seed. Without keys, targets and folds, that is its MLP's."""
    coordinates = [
        None if schema.keys is None else _numbers(schema.keys)[members["key"]],
        _numbers(schema.targets.labels)[members["target"]] if schema.per_target else None,
        members["fold"].astype(np.uint32) if has_folds else None,
    ]
    seeds = members["seed"]
    for axis, coordinate in enumerate(coordinates):
        if coordinate is not None:  # Each step is one to one, so no two numbered keys share a seed.
            stream = hashing.fold(hashing.seed_keys(seeds), np.uint32(_FIRST_STREAM + axis))
            seeds = hashing.fold(stream, coordinate)
    return seeds


def _numbers(labels: Values[LEVELS]) -> Words[LEVELS]:
    if labels.dtype.kind in "iu" and labels.min() >= 0 and labels.max() < 2**32:
        return labels.astype(np.uint32)
    return np.array(list(map(_number, labels)), np.uint32)


def _number(label: Any) -> int:
    """Return the same number for labels that are equal, whatever their types."""
    label = comparable(label)
    if isinstance(label, tuple):
        label = f"({', '.join(str(_number(part)) for part in label)})"
    elif isinstance(label, Real | np.bool_) and not isinstance(label, np.timedelta64):
        number: Any = label
        label = int(number) if float(number).is_integer() else float(number)
        if isinstance(label, int) and 0 <= label < 2**32:
            return label
    return zlib.crc32(str(label).encode(errors="backslashreplace"))
