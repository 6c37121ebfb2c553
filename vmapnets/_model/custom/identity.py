"""Says which function a custom function is, and finds the live one that a saved one stands for.

A Network, a loss or an optimizer is known by its name and the digests of its traces. Files,
checkpoints, `concat`, `init=` and the cache of compiled programs all use this one identity.
A digest of the Python code stands in where there are no traces to compare: for a scorer, which JAX
cannot trace, for the functions of an older file, and for other shapes or versions of JAX.
"""

import contextlib
import dis
import hashlib
import reprlib
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from vmapnets._model.architecture import Architecture, CustomArchitecture, sized_loss
from vmapnets._model.roster import Roster
from vmapnets._settings.functions import (
    Function,
    SavedFunction,
    SavedLoss,
    SavedNetwork,
    Traced,
    description_of,
    function_name,
    function_of,
    is_scorer,
)
from vmapnets._settings.losses import Loss
from vmapnets._settings.mlp_table import Settings
from vmapnets._settings.network import Network
from vmapnets._util.arrays import Ints, N

CUSTOM_FIELDS = ("loss", "optimizer", "network")  # the fields of MLP that may hold functions
DEPTH = 4  # how deep a digest of code follows the functions and values inside a function
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}:"  # Each has its own bytecode.
_LIBRARIES = {"equinox", "flax", "jax", "numpy", "optax", "scipy", "sklearn", "vmapnets"}
Match = Callable[[str, str], bool]  # compares two digests
Known = dict[object, Traced]  # has the traces of live functions, so that each is made only once


def traced(architecture: Architecture, field: str) -> Traced:
    """Trace the function in this field. A TypeError says what is wrong with the function."""
    from vmapnets._model.custom.tracing import loss_digest, optimizer_digest, prediction_digest

    function, shape = architecture.functions[field], traced_shape(architecture, field)
    if isinstance(function, SavedFunction) and (saved := function.traced_for(shape)):
        return saved
    if field == "loss":
        digests = (loss_digest, prediction_digest) if architecture.loss.own else (loss_digest,)
        return Traced(shape, tuple(of(architecture.loss, architecture.outputs) for of in digests))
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
    """Return False only for digests that differ and come from one version of JAX or Python."""
    return is_match(digest, other) or digest.partition(":")[0] != other.partition(":")[0]


def is_match(digest: str, other: str) -> bool:
    """Compare two digests. One from a file of format version 2 lacks the part from the plus on."""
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
    """Keep live only a Network or a Loss, so that other pickles need no function, nor JAX."""
    has_a_loss = any(loss.own for loss in roster.losses)
    return by_name(roster, ("optimizer",) if has_a_loss else ("loss", "optimizer"))


def saved_scorer(scorer: Function) -> SavedFunction:
    if isinstance(scorer, SavedFunction):
        return scorer
    return SavedFunction(description_of(scorer), code_digest(function_of(scorer)))


def is_live(value: object) -> bool:
    """Return whether a setting is a custom function itself, and not one saved by name."""
    return (callable(value) and not isinstance(value, SavedFunction)) or isinstance(value, Network)


def require_live(settings: Settings, rows: Ints[N] | slice = slice(None)) -> None:
    for name in CUSTOM_FIELDS:
        for code, saved in enumerate(settings.values[name]):
            if isinstance(saved, SavedFunction) and code in settings.codes[name][rows]:
                raise ValueError(f"These members cannot train: their {name} {saved.why_missing()}")


def _saved(roster: Roster, field: str, value: Any) -> object:
    if not is_live(value):
        return value
    users: list[Any] = users_of(roster, field, value)
    if field == "network":
        from vmapnets._model.custom.running import probe

        traces = (traced(each, field)._replace(probe=probe(each)) for each in users)
        return SavedNetwork(str(value.name), code_digest(value.init, value.apply), tuple(traces))
    saved = SavedFunction(function_name(value), code_digest(value))
    if isinstance(value, Loss):
        shape = users[0].loss.own.shape if users and value.predict else None
        saved = SavedLoss(saved.name, saved.digest, (), value.outputs, shape)
    # The function may have broken since it trained, which must not cost the user the weights.
    with contextlib.suppress(TypeError, ValueError):
        return replace(saved, traces=tuple(traced(each, field) for each in users))
    return saved


def code_digest(*functions: object) -> str:
    """Return a digest that is the same in every process. Files hold it, so it cannot change."""
    text = repr(_described(functions, DEPTH)).encode(errors="backslashreplace")
    return _PYTHON + hashlib.sha256(text).hexdigest()[:16]


def described_numbers(value: object) -> float | str | None:
    """Return what stands for a number or an array in a digest, and None for any other value."""
    if isinstance(value, int | float | np.number):
        return float(value)
    with contextlib.suppress(TypeError):  # JAX's random keys do not convert.
        if hasattr(type(value), "__array__") and (array := np.asarray(value)).dtype.kind in "biuf":
            return f"{array.size}:{zlib.crc32(array.tobytes()):08x}"
    return None


def parts_of(function: object, with_code: bool, with_inner: bool) -> list[object]:
    """Return what a callable consists of: its code, defaults, closure and the globals it reads."""
    if isinstance(function, partial):
        return [function.func, *function.args, *function.keywords.values()]
    if hasattr(function, "__wrapped__"):  # as by jax.jit
        return [function.__wrapped__]
    if isinstance(function, type):
        methods = ("__init__", "__call__") if with_code and with_inner else ()
        return [vars(function).get(name) for name in methods]
    if not isinstance(function, FunctionType):
        return [*getattr(function, "__dict__", {}).values()]
    code, keywords = function.__code__, function.__kwdefaults__ or {}
    parts = [code, function.__defaults__, *keywords.values()] if with_code else []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            parts.append(cell.cell_contents)
    names = _globals(code, with_inner) if with_code else ()
    return parts + [function.__globals__.get(name) for name in names]


def _described(value: object, depth: int) -> object:
    if (numbers := described_numbers(value)) is not None:
        return numbers
    if isinstance(value, CodeType):
        kept = [c for c in value.co_consts if isinstance(c, int | float | tuple | CodeType | str)]
        return value.co_code, value.co_names, _described(tuple(kept), depth)
    if isinstance(value, tuple):
        return [_described(item, depth) for item in value]
    if depth and isinstance(value, list | dict):
        return _described(tuple(value.values() if isinstance(value, dict) else value), depth - 1)
    if not callable(value):
        return value if isinstance(value, str) else None
    is_library = str(getattr(value, "__module__", "")).split(".")[0] in _LIBRARIES
    parts = parts_of(value, with_code=not is_library, with_inner=True) if depth else []
    return function_name(value), _described(tuple(parts), depth - 1)


def _globals(code: CodeType, with_inner: bool) -> Iterator[str]:
    yield from (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if with_inner and isinstance(constant, CodeType):
            yield from _globals(constant, with_inner)


def checked_functions(functions: Any) -> list[Any]:
    is_list = isinstance(functions, Iterable) and not isinstance(functions, str | Mapping)
    given = [] if functions is None else list(functions) if is_list else [functions]
    if not all(isinstance(item, Network) or callable(item) for item in given):
        raise TypeError(
            "functions must be a list of your Networks, losses, optimizers and scorer; "
            f"got {reprlib.repr(functions)}."
        )
    return list({id(function): function for function in given}.values())


def revived(roster: Roster, functions: list[Any]) -> Roster:
    """Put these functions in the place of the saved ones, and ignore those that are not needed."""
    live = [function for function in functions if not is_scorer(function)]
    for field in reversed(CUSTOM_FIELDS if live else ()):  # An optimizer's trace needs the Network.
        settings = roster.settings.with_values(field, partial(_chosen, roster, field, live, {}))
        unused = [function for function in live if function not in settings.values["network"]]
        for saved in settings.values[field]:
            if isinstance(saved, SavedNetwork) and saved.traces:
                _refuse_namesakes(roster, saved, unused, live)
            elif field == "loss" and isinstance(saved, SavedFunction):
                _refuse_other_losses(
                    roster, saved, [f for f in live if f not in settings.values[field]]
                )
        roster = replace(roster, settings=settings)
    return roster


def revived_scorer(saved: Any, functions: list[Any]) -> Function | None:
    found = [f for f in functions if saved and is_scorer(f) and saved_scorer(f).name == saved.name]
    if len(found) > 1:
        found = [scorer for scorer in found if saved_scorer(scorer) == saved]
        if len(found) != 1:
            raise _ambiguous(saved)
    return found[0] if found else saved


def reconciled(rosters: list[Roster]) -> list[Roster]:
    """Make a function the same object in all these rosters, and a live one if any has it live."""
    for field in reversed(CUSTOM_FIELDS):
        values = list(dict.fromkeys(v for roster in rosters for v in roster.settings.values[field]))
        if any(isinstance(value, SavedFunction) for value in values):
            common = partial(_common, field, values, {})
            settings = (r.settings.with_values(field, partial(common, r)) for r in rosters)
            rosters = [replace(r, settings=s) for r, s in zip(rosters, settings, strict=True)]
    return rosters


def _chosen(roster: Roster, field: str, live: list[Any], known: Known, saved: Any) -> Any:
    """Choose a live function by its name and a Network's outputs, or among namesakes by trace."""
    if not isinstance(saved, SavedFunction):
        return saved
    found = _namesakes(roster, saved, live)
    rivals = [r for r in roster.settings.values[field] if getattr(r, "name", None) == saved.name]
    if not found or (len(rivals) > 1 and not users_of(roster, field, saved)):
        return saved
    if sum(len(_namesakes(roster, rival, found)) for rival in rivals) > 1:
        found = [each for each in found if _agrees(roster, field, saved, each, is_match, known)]
        # Functions with the same traces compute the same. The same code may read other values.
        is_clear = found and (saved.traces or len(found) == rivals.count(saved) == 1)
        if not is_clear and field != "network":
            raise _ambiguous(saved)
    return found[0] if found else saved


def _common(field: str, values: list[Any], known: Known, roster: Roster, saved: Any) -> Any:
    """Return the live function that `saved` is, or else one stand-in for it and all its twins."""
    if not isinstance(saved, SavedFunction):
        return saved
    live = _namesakes(roster, saved, list(filter(is_live, values)))
    found = [each for each in live if _agrees(roster, field, saved, each, may_match, known)]
    if len(found) == 1 or (found and field == "network"):
        return found[0]
    twins = [other for other in values if _are_twins(saved, other)]  # They may have other shapes.
    traces = {each.shape: each for twin in twins[::-1] for each in twin.traces}
    return replace(twins[0], traces=tuple(traces[shape] for shape in sorted(traces)))


def _namesakes(roster: Roster, saved: SavedFunction, live: list[Any]) -> list[Any]:
    """Return the live functions that have this name and, if they predict, these predictions."""
    if not isinstance(saved, SavedNetwork):
        return [each for each in _named(saved, live) if not _loss_difference(roster, saved, each)]
    named = (each for each in live if isinstance(each, Network) and each.name == saved.name)
    return [network for network in named if not _difference(roster, saved, network)]


def _named(saved: SavedFunction, live: list[Any]) -> list[Function]:
    return [each for each in live if callable(each) and function_name(each) == saved.name]


def _agrees(
    roster: Roster, field: str, saved: SavedFunction, live: Any, match: Match, known: Known
) -> bool:
    """Return whether the live function has the saved traces, or failing those the saved code."""
    if not saved.traces:  # An older release saved only a digest of the code, or nothing.
        return field == "network" or match(saved.digest, code_digest(live))
    try:
        for now, before in _in_its_place(roster, field, saved, live):
            if (case := (id(live), before.shape)) not in known:
                known[case] = traced(now, field)
            versions = {each.digests[0].partition(":")[0] for each in (known[case], before)}
            if len(versions) > 1 and field != "network":  # Another JAX traces otherwise.
                return match(saved.digest, code_digest(live))
            if not all(map(match, known[case].digests, before.digests)):
                return False
    except (TypeError, ValueError):  # It does not run there, as an optimizer without its Network.
        return is_match(saved.digest, code_digest(live))
    return True


def _are_twins(saved: SavedFunction, other: Any) -> bool:
    """Return whether nothing tells two saved functions apart."""
    if type(other) is not type(saved) or other.name != saved.name:
        return False
    pairs = [(own, found) for own in saved.traces if (found := other.traced_for(own.shape))]
    if not isinstance(saved, SavedNetwork):
        return all(own == found for own, found in pairs) if pairs else saved.digest == other.digest
    if not pairs:  # Traces for different shapes cannot be compared.
        return may_match(saved.digest, other.digest)
    return all(
        (own.paths, own.array_shapes) == (found.paths, found.array_shapes)
        and np.allclose(own.probe, found.probe, atol=1e-4)
        and all(map(may_match, own.digests, found.digests))
        for own, found in pairs
    )


def _in_its_place(
    roster: Roster, field: str, saved: SavedFunction, live: Any
) -> Iterator[tuple[Any, Traced]]:
    """Yield each architecture with the live function for the saved one, and what was saved."""
    for each in users_of(roster, field, saved):
        if before := saved.traced_for(traced_shape(each, field)):
            value = each.loss._replace(rule=live) if field == "loss" else live
            yield each.changed(**{field: value}), before


def _difference(roster: Roster, saved: SavedFunction, network: Network) -> str | None:
    """Say why the saved weights do not suit this Network. This works under any version of JAX."""
    from vmapnets._model.custom.running import gives

    for now, before in _in_its_place(roster, "network", saved, network):
        if (shapes := now.traced.array_shapes) != before.array_shapes:
            return f"its arrays have the shapes {shapes}, and not {before.array_shapes}"
        if not gives(now, before.probe):
            return "it computes other outputs from the same weights"
    return None


def _loss_difference(roster: Roster, saved: SavedFunction, live: Function) -> str | None:
    """Say why the saved weights would predict something else under this function."""
    if isinstance(live, Loss) and not isinstance(saved, SavedLoss):
        return "that was a bare function, which gets scaled targets"
    if isinstance(saved, SavedLoss) and not isinstance(live, Loss):
        return "that was a vn.Loss, so pass it as one, with the same outputs and predict"
    if not isinstance(live, Loss):
        return None
    from vmapnets._model.custom.tracing import prediction_digest

    for each in users_of(roster, "loss", saved):
        if (outputs := live.outputs or each.targets) != each.outputs:
            return f"it has {outputs} outputs, and not {each.outputs}"
        now, before = sized_loss(live, roster.schema), saved.traced_for((outputs,))
        is_alike = not before or may_match(prediction_digest(now, outputs), before.digests[-1])
        if not (is_alike and now.own == each.loss.own):
            return "its predict differs"
    return None


def _refuse_other_losses(roster: Roster, saved: SavedFunction, unused: list[Any]) -> None:
    """Raise an error if a function seems meant for this loss, for which none was chosen."""
    for function in _named(saved, unused):
        if fault := _loss_difference(roster, saved, function):
            raise ValueError(
                f"The loss {saved.name!r} in functions is not the one that was saved: {fault}."
            )


def _refuse_namesakes(
    roster: Roster, saved: SavedNetwork, unused: list[Any], live: list[Any]
) -> None:
    """Raise an error if a function seems meant for this Network, for which none was chosen."""
    for network in (n for n in unused if isinstance(n, Network) and n.name == saved.name):
        if fault := _difference(roster, saved, network):
            raise ValueError(
                f"The network {saved.name!r} in functions is not the one that was saved: {fault}."
            )
        raise _ambiguous(saved)
    is_given = any(isinstance(each, Network) and each.name == saved.name for each in live)
    names = {function_name(each) for each in live if callable(each)} - {"<lambda>"}
    if not is_given and saved.name in names:
        raise TypeError(
            f"{saved.name!r} was a Network, so functions needs that, such as "
            f"vn.Network(init, {saved.name}) or vn.Network.flax({saved.name})."
        )


def _ambiguous(saved: SavedFunction) -> ValueError:
    return ValueError(
        f"There are several functions called {saved.name!r}, in the file or in functions, "
        "and their code does not tell which is which. Pass them all as they were, or give "
        "each a name of its own before training."
    )
