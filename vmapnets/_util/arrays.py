"""The types of arrays, with a name for each axis: `Floats[SPLITS, INPUTS]`.

The type checker holds an array to its kind of element, and the axes are for the reader. A type
without axes is for an array of any shape.
"""


# Python has no way to say that all of `Axes` are integers, as NumPy asks.
# mypy: disable-error-code="type-var"

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, TypeVarTuple

import numpy as np

Axes = TypeVarTuple("Axes")

Floats: TypeAlias = np.ndarray[tuple[*Axes], np.dtype[np.floating[Any]]]
Ints: TypeAlias = np.ndarray[tuple[*Axes], np.dtype[np.integer[Any]]]
Words: TypeAlias = np.ndarray[tuple[*Axes], np.dtype[np.uint32]]
Mask: TypeAlias = np.ndarray[tuple[*Axes], np.dtype[np.bool_]]
Records: TypeAlias = np.ndarray[tuple[*Axes], np.dtype[np.void]]
# Of any element: the user's labels, texts, or whatever a column holds.
Values: TypeAlias = np.ndarray[tuple[*Axes], np.dtype[Any]]
# What JAX maps over: an array or None, or tuples, lists and dicts of them, to any depth.
Pytree: TypeAlias = Any

# An axis counts what it is named for, whether all of them or some: `members: Ints[MEMBERS]` holds
# the positions of some members, and `steps: Ints[MEMBERS]` a count for each.
MEMBERS: TypeAlias = int
MLPS: TypeAlias = int  # rows of Settings
ENTRIES: TypeAlias = int  # of a ranking: a configuration on one problem
CANDIDATES: TypeAlias = int  # for a greedy ensemble
KINDS: TypeAlias = int  # of members in a stack: those alike in their shapes and batches
SPLITS: TypeAlias = int
ROWS: TypeAlias = int  # of the data
COLUMNS: TypeAlias = int  # of X, or of a result
INPUTS: TypeAlias = int  # of a network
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


# X, y, keys or weights, as the user has them.
Data: TypeAlias = HasArray | Sequence[object]
