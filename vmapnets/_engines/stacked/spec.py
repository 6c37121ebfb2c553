"""Defines all that a compiled program depends on, so that the planner need not import JAX."""

from typing import NamedTuple

from vmapnets._model.architecture import Architecture


class ProgramSpec(NamedTuple):
    """What the members of a stack have in common. A feature that none of them uses is left out."""

    architecture: Architecture  # padded to the widest member
    batch: int  # at least the largest batch size
    lanewise: bool  # whether the member axis is last, as `network.py` explains
    padded: bool
    shuffled: bool
    dropout: bool  # whether each training row has a random key, as it has for any custom Network
    clipped: bool
    scheduled: bool  # whether a schedule or a warm-up changes the learning rate
    bootstrap: bool
    weighted: bool
    validates: bool
    patient: bool  # whether any member stops early, and so keeps its best weights
    x_direct: bool  # whether every member reads all columns of X in order, as plain numbers
    y_direct: bool  # whether every member reads all columns of y
    encodings: tuple[int, ...]  # those of ROBUST, RAMP and MEAN that some member reads
    traced: tuple[str, ...] = ()  # digests of the custom functions, whose globals may change
