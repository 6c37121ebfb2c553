"""Array types with a name for each axis, such as `Floats[SPLITS, INPUTS]`.

The type checker enforces the kind of element, and the axes are only for the reader. A type without
axes stands for an array of any shape.
"""

# Python has no way to say that all of `Axes` are integers, as NumPy asks.
# mypy: disable-error-code="type-var"

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVarTuple

import numpy as np

Axes = TypeVarTuple("Axes")

Floats: TypeAlias = np.ndarray[tuple[*Axes], np.dtype[np.floating[Any]]]
Ints: TypeAlias = np.ndarray[tuple[*Axes], np.dtype[np.integer[Any]]]
Words: TypeAlias = np.ndarray[tuple[*Axes], np.dtype[np.uint32]]
Mask: TypeAlias = np.ndarray[tuple[*Axes], np.dtype[np.bool_]]
Records: TypeAlias = np.ndarray[tuple[*Axes], np.dtype[np.void]]
# Values may have any dtype: they are labels, texts, or whatever a column holds.
Values: TypeAlias = np.ndarray[tuple[*Axes], np.dtype[Any]]
# A pytree is an array or None, or tuples, lists and dicts of them, to any depth.
Pytree: TypeAlias = Any

# An axis counts what it is named for, whether all of them or some: `members: Ints[MEMBERS]` holds
# the positions of some members, and `steps: Ints[MEMBERS]` a count for each.
MEMBERS: TypeAlias = int
MLPS: TypeAlias = int  # rows of Settings
ENTRIES: TypeAlias = int  # rows of a leaderboard, each a configuration on one key and target
CANDIDATES: TypeAlias = int  # candidates for a greedy ensemble
KINDS: TypeAlias = int  # sets of members in a stack that have the same shapes and batches
KEYS: TypeAlias = int
PROBLEMS: TypeAlias = int  # pairs of a key and a target
SPLITS: TypeAlias = int
ROWS: TypeAlias = int
COLUMNS: TypeAlias = int  # columns of X, or of a result
INPUTS: TypeAlias = int  # inputs of a network, after encoding
LAYERS: TypeAlias = int
OUTPUTS: TypeAlias = int
TARGETS: TypeAlias = int  # columns of y
LEVELS: TypeAlias = int  # classes, keys, categories or quantiles
PARAMETERS: TypeAlias = int  # the weights and biases of a network, end to end
EPOCHS: TypeAlias = int
N: TypeAlias = int  # anything else


class HasArray(Protocol):
    """An array of NumPy or JAX, or a frame or a column of pandas, Polars or Arrow."""

    def __array__(self) -> Values: ...


# X, y, keys and weights may be passed in any of these forms. A mapping holds named datasets.
Data: TypeAlias = HasArray | Sequence[object] | Mapping[Any, object]
# A prediction is an array, or a list or a dict of arrays if the datasets of `vn.EACH` came as one.
Predicted: TypeAlias = Values | Any
