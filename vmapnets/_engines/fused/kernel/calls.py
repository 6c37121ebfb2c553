"""Declares the parts of the kernel that call each other by address.

Each part is compiled by itself, when a job first needs it: see `fused/parts.py`. A function here
has no body. Its first argument is a record, whose field of the same name holds the part's address.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing import Signature, templates
from numba.extending import lower_builtin

from vmapnets._engines.fused.kernel.records import (
    JOB,
    LAYER,
    PACK,
    TABLE,
    JobRecord,
    Layer,
    Pack,
    TableRecord,
)
from vmapnets._engines.fused.kernel.simd import (
    FLOATS,
    I64,
    MASK,
    WORDS,
    Arguments,
    Builder,
    Context,
    Lanes,
)

_JOB, _LAYER, _PACK, _TABLE = map(from_dtype, (JOB, LAYER, PACK, TABLE))
_NONE, _INT, _BOOL = types.none, types.int64, types.boolean

# Python calls these parts, which go through all the members of a job.
SIGNATURES = dict.fromkeys(("train", "judge", "step"), _NONE(_JOB))


def _by_address(signature: Signature) -> Callable[[Callable[..., Any]], Any]:
    def declare(stub: Callable[..., Any]) -> Callable[..., Any]:
        name = stub.__name__
        SIGNATURES[name] = signature
        template = type(name, (templates.ConcreteTemplate,), {"key": stub, "cases": [signature]})
        templates.infer_global(stub, types.Function(template))

        @lower_builtin(stub, *signature.args)
        def emit(context: Context, builder: Builder, _: Signature, args: Arguments) -> ir.Value:
            offset, convention = signature.args[0].offset(name), context.call_conv
            address = builder.load(cgutils.get_record_member(builder, args[0], offset, I64))
            types_ = signature.return_type, signature.args
            part = builder.inttoptr(address, convention.get_function_type(*types_).as_pointer())
            return convention.call_function(builder, part, *types_, args)[1]

        return stub

    return declare


@_by_address(_BOOL(_JOB, _PACK, _BOOL))
def open_pack(job: JobRecord, pack: Pack, training: bool) -> Any:
    """Bring the next members that no thread has taken into the workspace, or return False."""


@_by_address(_NONE(_PACK, _JOB))
def close_pack(pack: Pack, job: JobRecord) -> None:
    """Write the members' weights, moments and progress back to the job."""


@_by_address(_NONE(_PACK, _INT))
def keep_best(pack: Pack, lane: int) -> None:
    """Save a member's weights as its best."""


@_by_address(types.Tuple([FLOATS, FLOATS, FLOATS, _BOOL])(_PACK, _TABLE, WORDS, WORDS, _BOOL, _INT))
def sweep(
    pack: Pack, table: TableRecord, first: Lanes, end: Lanes, training: bool, stop: int
) -> Any:
    """Take each lane's positions `first` to `end` through the network, a chunk at a time.

    Return the sums that `loss` gives, and False if `stop` was set on the way.
    """


@_by_address(_NONE(_PACK, _TABLE, _INT, _BOOL))
def gather(pack: Pack, table: TableRecord, vectors: int, training: bool) -> None:
    """Read the rows that `slots` names. An idle column gets zeros and no weight."""


@_by_address(_NONE(_PACK, _TABLE))
def scale_rows(pack: Pack, table: TableRecord) -> None:
    """Fill the table of scaled training rows for this pack's members."""


@_by_address(_NONE(_PACK, _TABLE, _INT))
def gather_scaled(pack: Pack, table: TableRecord, vectors: int) -> None:
    """Do what `gather` does for training rows, from that table."""


@_by_address(_NONE(_TABLE, _PACK, _INT))
def read_numbers(table: TableRecord, pack: Pack, columns: int) -> None:
    """Scale each member's `direct` inputs into `row_major`."""


@_by_address(_NONE(_PACK, _TABLE, _INT))
def encode(pack: Pack, table: TableRecord, columns: int) -> None:
    """Work out the other inputs in `row_major`, and bound the robust ones."""


@_by_address(_NONE(_PACK, _TABLE, _INT))
def pick(pack: Pack, table: TableRecord, columns: int) -> None:
    """List the flags that are on in the rows that `slots` names."""


@_by_address(_NONE(_PACK, _LAYER, _INT))
def add_picked_rows(pack: Pack, layer: Layer, vectors: int) -> None:
    """Start the layer's sums with the rows of its weights that were picked."""


@_by_address(_NONE(_PACK, _LAYER, _INT, _INT))
def scatter(pack: Pack, layer: Layer, vectors: int, add: int) -> None:
    """Add each column's delta, which lies in `row_major`, to the gradient of the rows it picked."""


@_by_address(_NONE(_PACK, _INT, _BOOL, _BOOL))
def forward(pack: Pack, vectors: int, training: bool, drops: bool) -> None:
    """Take the gathered inputs through all the layers."""


@_by_address(_NONE(_PACK, _LAYER, _INT, _BOOL, _BOOL))
def activate(pack: Pack, layer: Layer, vectors: int, training: bool, drops: bool) -> None:
    """Turn the sums of a hidden layer into its values, in place."""


@_by_address(types.UniTuple(FLOATS, 3)(_PACK, _INT))
def loss(pack: Pack, vectors: int) -> Any:
    """Return the weighted sum of losses, the sum of weights, and the count of weighted targets."""


@_by_address(_NONE(_PACK, _INT, _BOOL, _INT))
def backward(pack: Pack, vectors: int, drops: bool, add: int) -> None:
    """Fill each layer's gradient, or add to it, from the gradient at the outputs."""


@_by_address(FLOATS(_PACK))
def scheduled_rate(pack: Pack) -> Lanes:
    """Return this step's learning rate, after the warm-up and the schedule."""


@_by_address(FLOATS(_PACK, MASK, FLOATS))
def update(pack: Pack, moving: Lanes, divisor: Lanes) -> Lanes:
    """Update the lanes that are `moving`. Return NaN where a weight has ceased to be finite."""


@_by_address(_NONE(_PACK, _INT))
def add_sums(pack: Pack, vectors: int) -> None:
    """Add this chunk to each member's sums. A chunk is summed in float32, and chunks in float64."""
