"""Defines the records and strides that the host and the kernel share.

The kernel trains a *pack*: one member, with a row of its batch in each vector lane; or, *lanewise*,
LANES members of one architecture, one in each lane. Either way a layer's values are a matrix of
units by columns, so activations, losses and updates are the same code for both. A pack's settings
and progress have a value for each lane, all equal when there is one member.
"""

from typing import Any, NamedTuple

import numpy as np

from vmapnets._engines.host import LANES
from vmapnets._engines.kinds import Kinds
from vmapnets._rules.stopping import PROGRESS
from vmapnets._state.recipes import RECIPE

DEPTH_BLOCK = 192  # longer sums are taken in parts
LINE = 16  # floats in a cache line, and in the widest vector
LANEWISE_COLUMNS = 256  # of a lanewise chunk: 32 rows of each member with AVX2, and 16 with AVX-512


class Reading(NamedTuple):
    multiplied: int  # the number of leading inputs that are multiplied
    lookups: int  # the number of columns behind the other inputs, which are flags
    overrun: int  # floats past a row's inputs that may be written to


LAYER_BUFFERS = (
    "weights", "gradient", "first", "second", "below", "above", "slope", "delta", "keys",
)  # fmt: skip
LAYER = np.dtype(
    [
        ("inputs", "i8"),
        ("outputs", "i8"),
        ("terms", "i8"),  # the rows of weights that are multiplied, and not looked up
        ("stride", "i8"),  # floats between rows of weights; the row after the inputs is the bias
        ("size", "i8"),  # floats in each of weights, gradient, first and second
        ("narrow", "i8"),  # whether rows of weights are left unpadded
        ("saved", "i8"),  # where its W, and then its b, lie in a vector of a State
        # `below` and `above` hold the layer's inputs and outputs, then a row of ones for the bias.
        # `slope` holds the activation's slope, and `delta` the gradient at `above`.
        # `first` and `second` hold the optimizer's moments, and `keys` each unit's dropout key.
        *((name, "i8") for name in LAYER_BUFFERS),
    ]
)

PACK_BUFFERS = (
    "row_major", "targets", "row_weights", "slots", "row_keys",
    "round_keys", "inner_folds", "picks", "marks",
)  # fmt: skip
# These hold the addresses of the kernel's parts, or 0 for one that is not needed: see `calls.py`.
PACK_PARTS = (
    "close_pack", "keep_best", "sweep", "gather", "encode", "pick", "add_picked_rows", "scatter",
    "scale_rows", "gather_scaled", "forward", "activate", "loss", "backward", "scheduled_rate",
    "update", "add_sums",
)  # fmt: skip
NETWORK = np.dtype(
    [
        ("layers", "i8"),  # the address of `depth` LAYER records
        ("levels", "i8"),  # the address of `copies` quantile levels
        *((name, "i8") for name in PACK_PARTS),
        ("depth", "i8"),
        ("parameters", "i8"),
        ("floats", "i8"),  # the sum of the layers' `size`; their arrays of one kind lie end to end
        ("target_count", "i8"),
        *((name, "i8") for name in Kinds._fields),
        *((name, "i8") for name in Reading._fields),
        ("chunk", "i8"),  # vectors of columns that are worked on at once
        ("pitch", "i8"),  # floats between the units of a matrix of values
        ("row_cost", "i8"),
        *((name, "i8") for name in PACK_BUFFERS),
    ]
)

# The kernel needs these of a member, besides its recipe and progress. Most are addresses.
PLACES = np.dtype(
    [
        (name, "i8")
        for name in (
            "network",  # the index of its NETWORK
            "begun",  # 0 until it has weights
            "scaling",  # the same for members that read alike; 0 if `scaled.py` is not to serve it
            "direct",  # leading inputs that are scaled from the leading columns of X
            *("means_start", "flags_start"),  # indices among its inputs
            *("runs", "flags"),  # the results of `layout.runs` and `layout.packed`
            *("train_list", "judged_list"),  # row numbers to train on, and to validate or score on
            "limits",  # the bound on each layer's initial weights
            *("x_mean", "x_factor", "x_fill", "source", "level", "means", "y_mean", "y_factor"),
            *("saved_weights", "saved_best", "saved_moments", "train_losses", "val_losses"),
            *("judged_rows", "sums", "results"),  # for `Judged`; `results` is 0 if not wanted
        )
    ]
)


def _per_lane(dtype: Any) -> list[tuple[str, np.dtype, int]]:
    return [(name, dtype[name], LANES) for name in dtype.names]


# `transfer.py` copies RECIPE, PROGRESS, PLACES and NETWORK in as wholes: keep their order.
PACK = np.dtype(
    [
        *_per_lane(RECIPE),
        *_per_lane(PROGRESS),
        *_per_lane(PLACES),
        ("log_beta1", "f4", LANES),
        ("log_beta2", "f4", LANES),
        ("roots", "f4", LANES),  # Adam's bias corrections, for the steps from `corrected_from` on
        ("gains", "f4", LANES),
        ("limit", "f4", LANES),  # the bound on the weights that are being drawn
        ("last_train_loss", "f4", LANES),  # the losses of the epoch that is closing
        ("last_val_loss", "f4", LANES),
        ("lane_row", "u4", LANES),  # each lane's row within a vector of columns
        ("member", "u4", LANES),  # the member's index in the job
        *NETWORK.descr,
        ("address", "i8"),  # where this record lies
        ("members", "i8"),  # the number of members; any further lanes repeat the last one
        ("lanewise", "i8"),
        ("vector_rows", "i8"),  # rows of a member's batch in one vector of columns
        ("gathered", "i8"),  # the vectors of the pack's only batch, once it is gathered, or 0
        ("shares_betas", "i8"),  # whether all the lanes have the same
        ("corrected_from", "i8"),
        ("reads_scaled", "i8"),  # whether its batches come from the table of `scaled.py`
        ("scaled", "i8"),  # the address of that table. This and the next outlast a pack.
        ("scaled_for", "i8"),  # the `scaling` whose rows the table holds, or 0
    ]
)

# A learner's members may each have rows of their own, which lie `_apart` bytes from the next's.
TABLE = np.dtype(
    [(f"{m}{part}", "i8") for m in "xy" for part in ("", "_stride", "_apart", "_double")]
    + [(name, "i8") for name in ("weight", "weight_apart", "lists", "inner_folds", "level_means")]
    + [("read_numbers", "i8")]  # the address of that part, for the type of `x`
)

JOB = np.dtype(
    [
        ("networks", "i8"),  # the thread's NETWORK records
        ("pack", "i8"),  # where its one PACK lies
        ("lanewise", "i8"),
        ("open_pack", "i8"),  # the address of that part
        ("taken", "i8"),  # the address of the count of members that any thread has taken so far
        ("members", "i8"),  # the address of `count` int32: those to work on, in order
        ("count", "i8"),
        ("budget", "i8"),  # a thread's work in one round, in `row_cost` times rows
        *((name, "i8") for name in ("recipes", "progress", "places")),  # a record for each member
        ("stop", "i8"),  # the address of `Signals.stop`
        *((name, "i8") for name in ("training", "judged")),  # a TABLE for each kind of rows
        ("rows", "i8"),  # the most rows to judge, or the rows that a learner is given
        ("results", "i8"),  # where a learner's losses or outputs go; otherwise 0
    ]
)

# These annotate a single record in the kernel, where its fields are attributes.
Layer = Any
Pack = Any
JobRecord = Any
TableRecord = Any


def odd_lines(count: int) -> int:
    """Pad a long stride to an odd number of cache lines, so that rows use every cache set."""
    return count if count <= 2 * LINE else -(-count // LINE) * LINE | LINE


LANEWISE_PITCH = odd_lines(LANEWISE_COLUMNS)


def row_major_stride(width: int) -> int:
    """Return the floats that a row of `width` values takes up in the buffer `row_major`."""
    lines = (width + LINE - 1) // LINE
    return LINE * (lines if lines <= 2 else lines | 1)
