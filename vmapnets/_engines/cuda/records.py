"""The records that the host fills in and the kernel reads. `source.py` prints them as structs."""

from typing import Any

import numpy as np

from vmapnets._engines.kinds import Kinds
from vmapnets._hashing import SHUFFLE_ROUNDS
from vmapnets._members.recipes import RECIPE
from vmapnets._rules.stopping import PROGRESS

QUAD, WARP = 4, 32  # floats in one load, and threads that shuffle together
MOST_THREADS, MOST_CHUNK = 512, 64
REGIONS = ("values", "weights", "gradient", "moments")  # in the order of their claim to the chip
VALUES, WEIGHTS, GRADIENT, MOMENTS = range(len(REGIONS))


def _record(*fields: tuple[Any, ...]) -> np.dtype:
    return np.dtype(list(fields), align=True)


def _counts(*names: str) -> list[tuple[str, str]]:
    return [(name, "u4") for name in names]


def _pointers(**targets: str) -> list[tuple[str, np.dtype]]:
    """Addresses on the card, each with the C type that it points to."""
    return [(name, np.dtype("i8", metadata={"target": kind})) for name, kind in targets.items()]


LAYER = _record(
    *_counts("inputs", "outputs"),
    *_counts("weights", "stride", "biases"),  # in the region of weights, and in those like it
    *_counts("below", "above", "delta"),  # in that of values: before and after it, and the gradient
    *_counts("saved"),  # where its W, and then its b, lie in a vector of a State
    *_counts("tiles_start", "tiles_end"),  # its share of the tiles of the gradient
)

NETWORK = _record(
    *_counts("depth", "inputs", "outputs", "targets", "parameters"),
    *_counts(*Kinds._fields),
    *_counts("chunk", "pitch"),  # rows at a time, and floats from one unit's values to the next's
    *_counts("inputs_at", "outputs_at", "targets_at", "values_end"),
    *_counts("floats", "biases"),  # the size of the weights with their padding, and its last part
    *_counts("gradient_tiles", "regions_on_chip"),
    ("starts", "u4", (len(REGIONS),)),  # in shared memory, or in the member's `off_chip`
)

# How one input or target is worked out from a row: see `MemberInputs`.
READER = _record(
    ("mean", "f8"),
    ("factor", "f8"),
    ("fill", "f4"),
    ("source", "i4"),
    ("level", "i4"),
    ("means", "i4"),
)

MATRIX = _record(*_pointers(values="const void"), *_counts("columns", "is_double"))

ROW_LIST = _record(
    *_pointers(rows="const unsigned", weights="const float"),  # no weights if 0
    *_pointers(lots="const unsigned char", means="const float"),  # no target means if 0
    ("x", MATRIX),
    ("y", MATRIX),
)

# How far a member is into a batch, a validation or a judging, and the sums so far.
SWEEP = _record(("done", "u4"), ("loss", "f4"), ("weight", "f4"), ("counted", "f4"))

MEMBER = _record(
    *_pointers(recipe="const Recipe", network="const Network", layers="const Layer"),
    *_pointers(levels="const float", limits="const float"),  # of quantiles, and of first weights
    *_pointers(x_readers="const Reader", y_readers="const Reader"),
    *_pointers(progress="Progress", sweep="Sweep", off_chip="float"),
    *_pointers(weights="float", best="float", moments="float"),  # as in a State
    *_pointers(gradient="float"),  # of a step that a launch ended in
    *_pointers(train_losses="float", val_losses="float"),  # from the epoch `history_start` on
    *_pointers(sums="double", outputs="float"),  # see `Judged`. No outputs if 0
    ("training", ROW_LIST),
    ("judged", ROW_LIST),  # to validate on, or to score on
    *_counts("judged_count", "judged_taken", "history_start"),
    *_counts("begun"),  # 0 until it has weights
    ("log_beta1", "f4"),
    ("log_beta2", "f4"),
)

# The start of a block's shared memory.
HEADER = _record(
    ("rows", "u4", (MOST_CHUNK,)),
    ("row_weights", "f4", (MOST_CHUNK,)),
    ("row_keys", "u4", (MOST_CHUNK,)),
    ("lots", "u1", (MOST_CHUNK,)),
    ("round_keys", "u4", (3 * SHUFFLE_ROUNDS,)),
    ("warp_sums", "f4", (QUAD * MOST_THREADS // WARP,)),
    ("member", MEMBER),
    ("recipe", RECIPE),
    ("network", NETWORK),
)

STRUCTS: dict[str, np.dtype] = {
    "Recipe": RECIPE,
    "Progress": PROGRESS,
    "Layer": LAYER,
    "Network": NETWORK,
    "Reader": READER,
    "Matrix": MATRIX,
    "RowList": ROW_LIST,
    "Sweep": SWEEP,
    "Member": MEMBER,
    "Header": HEADER,
}
