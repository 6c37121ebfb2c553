"""Finds the live function that a saved one stands for, in `vn.load` and in `vn.concat`.

A *live* function is one that can be called. *Namesakes* are functions of one name, such as lambdas.
"""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from vmapnets._model.custom.identity import (
    CUSTOM_FIELDS,
    code_digest,
    is_live,
    is_match,
    may_match,
    saved_scorer,
    traced,
    traced_shape,
    users_of,
)
from vmapnets._model.roster import Roster
from vmapnets._rules.losses import custom_loss
from vmapnets._settings.functions import (
    Function,
    SavedFunction,
    SavedNetwork,
    Traced,
    function_name,
    is_scorer,
)
from vmapnets._settings.network import Network

Match = Callable[[str, str], bool]  # compares two digests
Known = dict[object, Traced]  # has the traces of live functions, so that each is made only once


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
    """Return the live functions that have this name and, if they are Networks, these outputs."""
    if not isinstance(saved, SavedNetwork):
        return [each for each in live if callable(each) and function_name(each) == saved.name]
    named = (each for each in live if isinstance(each, Network) and each.name == saved.name)
    return [network for network in named if not _difference(roster, saved, network)]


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
            value = custom_loss(live, each.loss.task) if field == "loss" else live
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
