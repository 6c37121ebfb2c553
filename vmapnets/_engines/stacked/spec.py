"""All that a compiled program depends on. The planner makes these without importing JAX."""

from typing import NamedTuple

from vmapnets._model.architecture import Architecture


class ProgramSpec(NamedTuple):
    """What the members of a stack have in common. A feature that none of them uses is left out."""

    architecture: Architecture  # padded to the widest
    batch: int  # at least the largest
    lanewise: bool  # the member axis is last, see `algebra`
    padded: bool
    shuffled: bool
    dropout: bool  # each training row has a key, as a user's Network always gets
    clipped: bool
    scheduled: bool  # the rate changes, by a schedule or a warm-up
    bootstrap: bool
    weighted: bool
    validates: bool
    patient: bool
    x_direct: bool  # every member reads every column of X, as it is
    y_direct: bool
    encodings: tuple[int, ...]  # those of ROBUST, RAMP and MEAN that some member reads
    traced: tuple[str, ...] = ()  # digests of a user's loss and optimizer, whose globals may change
