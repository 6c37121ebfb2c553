"""Puts the data and the members' constants on a device, and scales the rows that a member reads.

Every array that is sent costs a transfer, so all of a member's constants are packed into one row of
32-bit words. The programs call the matrix of those rows `fixed`.
"""

import math
import threading
import weakref
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from vmapnets._data import matrices
from vmapnets._data.dataset import Dataset, Table
from vmapnets._data.encode.target_means import INNER_FOLDS
from vmapnets._data.read.inputs import IS_MISSING, MEAN, RAMP, ROBUST, VALUE, is_flag
from vmapnets._data.splits import TRAIN, VALIDATION
from vmapnets._engines.contract import Device
from vmapnets._engines.inputs import member_inputs
from vmapnets._engines.stacked import devices
from vmapnets._engines.stacked.network import Fields
from vmapnets._engines.stacked.stacks import ProgramSpec
from vmapnets._rules.encodings import ramp, squash
from vmapnets._state.recipes import RECIPE, Recipes
from vmapnets._state.state import words
from vmapnets._util.arrays import COLUMNS, MEMBERS, Floats, Ints, N, Values, Words
from vmapnets._util.grouping import bucket, combinations

# Small arrays are padded to one size, so that a few more rows need no new program. A GPU is sent
# the padding too, so it gets only _GPU_PADDED_ROWS rows, kept between the two limits in bytes.
_PADDED_BYTES, _GPU_PADDED_ROWS, _GPU_PADDED_BYTES = 2**19, 4096, 2**16
_PARTS = 4  # the number of row lists in a split


class DeviceTable(NamedTuple):
    """A Table on a device. JAX has no float64 by default, so that is sent as pairs of uint32."""

    x: ArrayLike
    y: ArrayLike
    weight: ArrayLike | None


class DeviceData(NamedTuple):
    rows: Any  # the row lists of all splits
    table: DeviceTable
    validation_data: DeviceTable | None
    inner_folds: Any = None  # This and `means` are None without target encoding.
    means: Any = None

    def of(self, part: int) -> "DeviceData":
        """Return a copy that has only the table which this part's row numbers refer to."""
        table = self.validation_data if part == VALIDATION and self.validation_data else self.table
        return self._replace(table=table, validation_data=None)

    def shapes(self) -> Hashable:
        leaves, tree = jax.tree.flatten(self)
        return tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


class Reader(NamedTuple):
    """How one member reads a matrix. The mean is the sum of two float32 parts."""

    source: Any
    mean_high: Any
    mean_low: Any
    factor: Any
    fill: Any
    level: Any


_uploads = weakref.WeakKeyDictionary[Dataset, dict[jax.Device, DeviceData]]()
_lock = threading.Lock()


def upload(data: Dataset, device: Device) -> DeviceData:
    """Return the copy of `data` on `device`, which is sent once and lives as long as `data`."""

    def table(t: Table) -> DeviceTable:
        return DeviceTable(t.x, t.y, t.weight)

    handle = devices.handle(device)
    with _lock:
        copies = _uploads.setdefault(data, {})
        if handle not in copies:
            validation_data = table(data.validation_data) if data.validation_data else None
            arrays = DeviceData(data.splits.rows, table(data.table), validation_data)
            if data.inner_folds is not None:
                means = data.scaling.level_means.reshape(-1)
                arrays = arrays._replace(inner_folds=data.inner_folds, means=means)
            arrays = jax.tree.map(lambda array: _ready_to_send(array, device), arrays)
            copies[handle] = devices.send(arrays, handle)
        return copies[handle]


def _ready_to_send(array: Values, device: Device) -> Values:
    """Pad a small array. Leave a large one in place if possible, for a CPU device to share."""
    if not matrices.is_large(array):
        row_bytes = array[:1].nbytes
        rows = _PADDED_BYTES // row_bytes
        if device.is_gpu:
            rows = min(rows, max(_GPU_PADDED_ROWS, _GPU_PADDED_BYTES // row_bytes))
        padded = np.zeros((bucket(max(rows, len(array)), 1), *array.shape[1:]), array.dtype)
        padded[: len(array)] = array
        array = padded
    else:
        is_misaligned = not device.is_gpu and array.ctypes.data % 64 and array.ndim == 2
        if is_misaligned or not array.flags.c_contiguous:
            array = matrices.contiguous(array, array.dtype)
    return array.view(np.uint32) if array.dtype == np.float64 else array


def reader(
    source: Ints[MEMBERS, COLUMNS],
    mean: Floats[MEMBERS, COLUMNS],
    factor: Floats[MEMBERS, COLUMNS],
    fill: Floats[MEMBERS, COLUMNS] | float,
    level: Ints[MEMBERS, COLUMNS] | int,
) -> Floats[MEMBERS, N, COLUMNS]:
    """Return the fields of Reader for many members, along the middle axis of one array."""
    high = mean.astype(np.float32)
    fields = Reader(source, high, mean - high, np.minimum(factor, 3e38), fill, level)
    result = np.empty((len(mean), len(fields), mean.shape[1]), np.float32)
    for index, values in enumerate(fields):
        result[:, index] = values
    return result


def read(block: Array, fields: Array, direct: bool) -> Array:
    """Select and scale a member's columns. If `direct`, it reads all of them as plain numbers."""
    how = Reader(*fields)
    parts = _split_double(block[:, 1::2], block[:, ::2]) if block.dtype == jnp.uint32 else [block]
    if not direct:
        source = how.source.astype(jnp.int32)
        parts = [part.at[:, source].get(mode="promise_in_bounds") for part in parts]
    value, low = parts[0], parts[1] if len(parts) > 1 else 0
    missing = jnp.isnan(value + low)
    centred = (value - how.mean_high) + (low - how.mean_low)
    scaled = jnp.where(missing, how.fill, centred * how.factor)
    if direct:
        return scaled
    is_on = jnp.where(how.level == IS_MISSING, missing, value == how.level)
    return jnp.where(is_flag(how.level), is_on * how.factor, scaled)


def bounded(scaled: Array, fields: Array, kinds: tuple[int, ...]) -> Array:
    """Apply the bounds of the robust inputs and of the ramps, for those among `kinds`."""
    for kind, bound in ((ROBUST, squash), (RAMP, ramp)):
        if kind in kinds:
            scaled = jnp.where(Reader(*fields).level == kind, bound(scaled, jnp), scaled)
    return scaled


def with_means(
    scaled: Array, fields: Array, starts: Array, inner_folds: Array, means: Array
) -> Array:
    """Replace each target-encoded input by its mean for the row's inner fold."""
    is_mean = Reader(*fields).level == MEAN
    entry = jnp.where(is_mean, scaled, 0).astype(jnp.int32)
    indices = starts + entry * (INNER_FOLDS + 1) + inner_folds[:, None]
    return jnp.where(is_mean, means.at[indices].get(mode="promise_in_bounds"), scaled)


def _split_double(upper: Array, lower: Array) -> list[Array]:
    """Return two float32 that add up to the first 47 bits of the float64 with these two words."""
    exponent = (upper >> 20) & 0x7FF
    head = (upper & np.uint32(2**31)) | ((exponent - (1023 - 127)) << 23)
    high = (head | ((upper & 0xFFFFF) << 3) | (lower >> 29)).view(jnp.float32)
    low = head.view(jnp.float32) * (((lower >> 6) & 0x7FFFFF).astype(jnp.float32) * 2.0**-46)
    is_tiny = exponent <= 1023 - 127
    high = jnp.where(exponent == 0x7FF, jnp.nan, jnp.where(is_tiny, 0, high))
    return [high, jnp.where(is_tiny, 0, low)]


@lru_cache
def row_type(spec: ProgramSpec) -> np.dtype:
    architecture, fields = spec.architecture, len(Reader._fields)
    return np.dtype(
        [
            *RECIPE.descr,
            ("starts", "u4", (_PARTS,)),  # where each row list of the member's split begins
            ("counts", "u4", (_PARTS,)),
            ("widths", "u4", (len(architecture.widths),)),  # the widths without padding
            ("limits", "f4", (len(architecture.matrices),)),  # the bounds of the initial weights
            ("x_reader", "f4", (fields, architecture.inputs)),
            ("y_reader", "f4", (fields, architecture.targets)),
            ("means", "i4", (architecture.inputs * (MEAN in spec.encodings),)),  # their offsets
            ("seed", "u4", (0 if architecture.is_dense else 2,)),  # a custom Network's JAX key
        ]
    )


def constants(recipes: Recipes, data: Dataset, spec: ProgramSpec) -> Words[MEMBERS, N]:
    """Return each member's `row_type` record as a row of words."""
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
    """Split a matrix of words on a device into the fields of the record that each row holds."""
    fields = {}
    for name, (kind, offset) in dtype.fields.items():
        block = matrix[:, offset // 4 : offset // 4 + math.prod(kind.shape)]
        fields[name] = block.reshape(len(matrix), *kind.shape).view(kind.base)
    return fields
