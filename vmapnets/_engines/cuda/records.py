"""The records that the host fills in and the kernel reads. `source.py` prints them as structs."""

from typing import Any

import numpy as np

from vmapnets._engines.kinds import Kinds
from vmapnets._rules.hashing import SHUFFLE_ROUNDS
from vmapnets._rules.stopping import PROGRESS
from vmapnets._state.recipes import RECIPE

QUAD, WARP = 4, 32  # floats in one load, and threads that shuffle together
MOST_THREADS, MOST_CHUNK = 512, 64
ROWS_AHEAD = 3  # rows that each thread of a block looks up at once
TILE_GROUP = 8  # tiles whose quads lie side by side off chip, and so fill a cache line
REGIONS = ("values", "weights")  # in the order of their claim to the chip
# A kernel for one shape leaves out each of these unless one of its members uses it.
FEATURES = (
    *("SHUFFLING", "LONG_BATCHES", "VALIDATION", "BOOTSTRAP", "DROPOUT", "CLIPPING"),
    *("SCHEDULE", "DECAY", "ENCODINGS", "PAIRS"),
)


def _record(*fields: tuple[Any, ...]) -> np.dtype:
    return np.dtype(list(fields), align=True)


def _in_quads(*fields: tuple[Any, ...]) -> np.dtype:
    """Return a record type that is aligned and padded so that it loads a quad at a time."""
    spare = -_record(*fields).itemsize % (4 * QUAD)
    padding = [("padding", "u1", (spare,))] if spare else []
    return np.dtype([*fields, *padding], align=True, metadata={"alignment": 4 * QUAD})


def _counts(*names: str) -> list[tuple[str, str]]:
    return [(name, "u4") for name in names]


def _pointers(**targets: str) -> list[tuple[str, np.dtype]]:
    """Return fields for addresses on the card, each with the C type that it points to."""
    return [(name, np.dtype("i8", metadata={"target": kind})) for name, kind in targets.items()]


DIVISOR = _record(*_counts("value", "inverse"))


def divisor(value: int) -> tuple[int, int]:
    """Return a DIVISOR, with which the kernel divides by multiplying: see `divide` in shape.cuh."""
    return value, (2**32 - 1) // value


LAYER = _in_quads(
    *_counts("inputs", "outputs"),
    *_counts("weights", "stride", "biases"),  # offsets and a stride in the region of weights
    *_counts("below", "above", "delta"),  # offsets of its inputs, outputs and their gradient
    *_counts("tiles_start", "tiles_end"),  # its tiles of the gradient. A narrow head has none
    ("band", DIVISOR),  # the tiles in one band of those; for a narrow head, its stride
    *_counts("saved"),  # the offset of its W, which its b follows, in a vector of a State
)

NETWORK = _in_quads(
    *_counts("depth", "inputs", "outputs", "targets"),
    *_counts("chunk", "pitch"),  # rows at a time, and floats from one unit's values to the next's
    *_counts("window_size"),  # rows that are looked up at once
    *_counts("tiled_layers"),  # all layers but a narrow head
    *_counts("splits_head"),  # 1 if the head's forward product is shared out by outputs, not tiles
    *_counts("units_at_once"),  # the units that one tile for each thread covers, in all rows
    ("band", DIVISOR),  # the tiles in a band of a layer's values
    ("chunk_rows", DIVISOR),
    ("threads_a_quad", DIVISOR),  # the threads that read the same four rows of the data
    *_counts("parameters", *Kinds._fields),
    # These are offsets in the regions of values and of weights: see layout.py.
    *_counts("readers_at", "window_at", "ones_at", "row_keys_at"),
    *_counts("inputs_at", "targets_at", "deltas_at", "outputs_at", "values_end"),
    *_counts("singles_at", "biases", "weights_end"),  # the first `biases` singles are biases
    *_counts("gradient_tiles", "threads_for_singles"),
    *_counts("kept_singles", "kept_end"),  # offsets among the gradient and moments, off chip
    *_counts("regions_on_chip"),
    *_counts("values_start", "weights_start"),  # in shared memory, or in the member's `off_chip`
)

# A reader says how one input or target is worked out from a row: see `MemberInputs`.
READER = _in_quads(
    *((name, "f4") for name in ("mean_high", "mean_low", "factor", "fill")),
    ("offset", "u4"),  # in bytes from the row's start
    ("level", "i4"),
    ("means", "i4"),
    ("flag", "f4"),  # the value of a flag that is set
)

MATRIX = _record(*_pointers(values="const char"), *_counts("row_bytes", "has_pairs"))

# This points at whole rows of a float64 matrix, and each column's centre and factor: see data.py.
DOUBLES = _record(*_pointers(values="double", units="const double"), *_counts("count", "columns"))

ROW_LIST = _record(
    *_pointers(rows="const unsigned", weights="const float"),  # `weights` is null if there are none
    *_pointers(inner_folds="const unsigned char", means="const float"),  # null without target means
    ("x", MATRIX),
    ("y", MATRIX),
)

# A sweep says how far a member is into a batch or an evaluation pass, and has the sums so far.
SWEEP = _record(("done", "u4"), ("loss", "f4"), ("weight", "f4"), ("counted", "f4"))

MEMBER = _record(
    *_pointers(recipe="const Recipe", network="const Network", layers="const Layer"),
    *_pointers(levels="const float", limits="const float"),  # quantiles; bounds of initial weights
    *_pointers(x_readers="const Reader", y_readers="const Reader"),
    *_pointers(progress="Progress", sweep="Sweep", off_chip="float"),
    *_pointers(weights="float", best="float", moments="float"),  # as in a State
    *_pointers(gradient="float"),  # the partial gradient of a step that a launch ended in
    *_pointers(train_losses="float", val_losses="float"),  # from the epoch `history_start` on
    *_pointers(sums="double", outputs="float"),  # see `Judged`. `outputs` is null if unwanted
    ("training", ROW_LIST),
    ("judged", ROW_LIST),  # the rows to validate on, or to score on
    *_counts("judged_count", "judged_taken", "history_start"),
    *_counts("begun"),  # 0 until it has weights
    *_counts("encodes"),  # 0 if all its inputs are plain numbers
    ("log_beta1", "f4"),
    ("log_beta2", "f4"),
)

# A team, the threads that train one member, copies this to the start of shared memory.
HEADER = _in_quads(
    ("network", NETWORK),
    ("round_keys", "u4", (3 * SHUFFLE_ROUNDS,)),
    ("recipe", RECIPE),
    ("member", MEMBER),
    ("progress", PROGRESS),  # as of the last epoch's end
)

# In a block of one team, the header is followed by a quad of sums for each warp.
HEADER_FLOATS = HEADER.itemsize // 4 + QUAD * MOST_THREADS // WARP

STRUCTS: dict[str, np.dtype] = {
    "Recipe": RECIPE,
    "Progress": PROGRESS,
    "Divisor": DIVISOR,
    "Doubles": DOUBLES,
    "Layer": LAYER,
    "Network": NETWORK,
    "Reader": READER,
    "Matrix": MATRIX,
    "RowList": ROW_LIST,
    "Sweep": SWEEP,
    "Member": MEMBER,
    "Header": HEADER,
}
