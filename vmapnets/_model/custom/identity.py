"""Says which function a custom function is, so that it can be recognised later.

A Network, a loss or an optimizer is known by its name and the digests of its traces. Files,
checkpoints, `concat`, `init=` and the cache of compiled programs all use this one identity. A
scorer is plain Python and has no trace, so it is known by its arguments and its code.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from vmapnets._model.architecture import Architecture, CustomArchitecture
from vmapnets._model.custom.code_digest import code_digest
from vmapnets._model.roster import Roster
from vmapnets._settings import scorers
from vmapnets._settings.functions import (
    Function,
    SavedFunction,
    SavedNetwork,
    Traced,
    function_name,
)
from vmapnets._settings.mlp_table import Settings
from vmapnets._settings.network import Network
from vmapnets._util.arrays import Ints, N

CUSTOM_FIELDS = ("loss", "optimizer", "network")  # are the fields of MLP that may hold functions


def traced(architecture: Architecture, field: str) -> Traced:
    """Trace the function in this field. A TypeError says what is wrong with the function."""
    from vmapnets._model.custom.traces import loss_digest, optimizer_digest

    function, shape = architecture.functions[field], traced_shape(architecture, field)
    if isinstance(function, SavedFunction) and (saved := function.traced_for(shape)):
        return saved
    if field == "loss":
        return Traced(shape, (loss_digest(architecture.loss, architecture.outputs),))
    if field == "optimizer":
        params_of = partial(architecture.params, with_constants=False)
        return Traced(shape, (optimizer_digest(function, params_of, architecture.size),))
    assert isinstance(architecture, CustomArchitecture)
    network = architecture.traced
    return Traced(shape, tuple(network.digests), network.paths, network.array_shapes)


def traced_shape(architecture: Architecture, field: str) -> tuple[int, ...]:
    """Return all that the trace of this field's function depends on, besides the function."""
    if field == "optimizer":
        return tuple(n for block in architecture.blocks for n in (len(block.shape), *block.shape))
    return (architecture.outputs,) if field == "loss" else architecture.widths


def digests_of(architectures: Iterable[Architecture]) -> tuple[str, ...]:
    """Return the digests of all their custom functions, as those are at this moment."""
    cases = {
        (field, function, traced_shape(each, field)): each
        for each in architectures
        for field, function in each.functions.items()
    }
    return tuple(d for (field, *_), each in cases.items() for d in traced(each, field).digests)


def may_match(digest: str, other: str) -> bool:
    """Digests that different versions of JAX or Python made, or that are absent, tell nothing."""
    return is_match(digest, other) or digest.partition(":")[0] != other.partition(":")[0]


def is_match(digest: str, other: str) -> bool:
    """A digest in a file of format version 2 lacks the part from a plus on."""
    return digest == other or digest == other.partition("+")[0] or other == digest.partition("+")[0]


def users_of(roster: Roster, field: str, function: object) -> list[Architecture]:
    """Return one architecture for each shape with which the roster uses this function."""
    users = (each for each in roster.architectures if each.functions.get(field) == function)
    return list({traced_shape(each, field): each for each in users}.values())


def by_name(roster: Roster, fields: Iterable[str] = CUSTOM_FIELDS) -> Roster:
    """Put a SavedFunction in the place of each live function in these fields."""
    settings = roster.settings
    for field in fields:
        settings = settings.with_values(field, partial(_saved, roster, field))
    return replace(roster, settings=settings)


def for_predicting(roster: Roster) -> Roster:
    """Keep only the Networks live, so that a pickle needs neither the other functions nor JAX."""
    return by_name(roster, ("loss", "optimizer"))


def saved_scorer(scorer: Function) -> SavedFunction:
    if isinstance(scorer, SavedFunction):
        return scorer
    return SavedFunction(scorers.description_of(scorer), code_digest(scorers.function_of(scorer)))


def is_live(value: object) -> bool:
    return (callable(value) and not isinstance(value, SavedFunction)) or isinstance(value, Network)


def require_live(settings: Settings, rows: Ints[N] | slice = slice(None)) -> None:
    for name in CUSTOM_FIELDS:
        for code in np.unique(settings.codes[name][rows]):
            if isinstance(saved := settings.values[name][code], SavedFunction):
                raise ValueError(f"These members cannot train: their {name} {saved.why_missing()}")


def _saved(roster: Roster, field: str, value: Any) -> object:
    if not is_live(value):
        return value
    users: list[Any] = users_of(roster, field, value)
    if field == "network":
        from vmapnets._model.custom.running import probe

        traces = (traced(each, field)._replace(probe=probe(each)) for each in users)
        return SavedNetwork(str(value.name), "", tuple(traces))
    # The function may have broken since it trained, which must not cost the user the weights.
    with contextlib.suppress(TypeError, ValueError):
        return SavedFunction(function_name(value), "", tuple(traced(u, field) for u in users))
    return SavedFunction(function_name(value))
