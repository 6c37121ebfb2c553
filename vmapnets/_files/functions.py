"""A user's networks on their way into a file, and all their functions on the way back."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from vmapnets._members.record import Roster
from vmapnets._members.saved import SAVED_FIELDS, saved_function, saved_scorer
from vmapnets._settings.functions import Function, SavedFunction
from vmapnets._settings.losses import Quantiles
from vmapnets._settings.network import Network, SavedLayout, SavedNetwork, as_saved
from vmapnets._settings.scorers import is_scorer


def named(roster: Roster) -> Roster:
    """With the name of every function in its place."""

    def saved(network: Network | SavedNetwork | None) -> SavedNetwork | None:
        if not isinstance(network, Network):
            return network
        from vmapnets._engines.stacked.own_outputs import probe

        layouts = {
            a.widths: SavedLayout(a.own.arrays, probe(a.bare()))
            for a in roster.architectures
            if a.network == network
        }
        return replace(as_saved(network), layouts=layouts)

    settings = roster.without_functions().settings
    return replace(roster, settings=settings.with_values("network", saved))


def checked(functions: Any) -> list[Any]:
    is_list = isinstance(functions, Iterable) and not isinstance(functions, str | Mapping)
    given = [] if functions is None else list(functions) if is_list else [functions]
    if not all(isinstance(item, Network) or callable(item) for item in given):
        raise TypeError(
            "functions must be a list of your Networks, losses, optimizers and scorer; "
            f"got {reprlib.repr(functions)}."
        )
    return given


def revived(roster: Roster, functions: list[Any]) -> Roster:
    """With those of `functions` that it has by name. The others of them are ignored."""
    if not functions:
        return roster
    settings = roster.settings
    for name in SAVED_FIELDS:
        rivals = settings.values[name]
        own = {f: saved_function(f) for f in functions if callable(f) and not is_scorer(f)}
        settings = settings.with_values(name, _matcher(rivals, own, lambda saved, found: found))

    def verified(saved: Any, found: list[Any]) -> list[Any]:
        faults = {network: _difference(network, saved, roster) for network in found}
        if all(faults.values()):
            raise ValueError(
                f"The network {saved.name!r} in functions is not the one that was saved: "
                f"{faults[found[0]]}."
            )
        return [network for network in found if not faults[network]]

    networks = {f: as_saved(f) for f in functions if isinstance(f, Network)}
    match = _matcher(settings.values["network"], networks, verified)
    return replace(roster, settings=settings.with_values("network", match))


def revived_scorer(scorer: Function | None, functions: list[Any]) -> Function | None:
    own = {f: saved_scorer(f) for f in functions if is_scorer(f)}
    return _matcher([scorer], own, lambda saved, found: found)(scorer)


def reconciled(rosters: list[Roster]) -> list[Roster]:
    """Before they are joined: a saved function becomes the live one that it is, if there is one."""
    for name in (*SAVED_FIELDS, "network"):
        values = [value for roster in rosters for value in roster.settings.values[name]]
        rosters = [
            replace(r, settings=r.settings.with_values(name, partial(_stand_in, r, values)))
            if any(isinstance(value, SavedFunction) for value in r.settings.values[name])
            else r
            for r in rosters
        ]
    return rosters


def _stand_in(roster: Roster, values: list[Any], saved: object) -> object:
    if not isinstance(saved, SavedFunction):
        return saved
    live = {v for v in values if not isinstance(v, str | SavedFunction | Quantiles | None)}
    if not isinstance(saved, SavedNetwork):
        found = [function for function in live if saved.may_be(saved_function(function))]
        return found[0] if len(found) == 1 else saved
    found = [n for n in live if saved.may_be(as_saved(n)) and not _difference(n, saved, roster)]
    if len(found) == 1:
        return found[0]
    # Other files may have it with other inputs.
    twins = [twin for twin in values if saved.is_namesake(twin) and twin.digest == saved.digest]
    return replace(saved, layouts={w: own for twin in twins for w, own in twin.layouts.items()})


def _matcher(
    rivals: list[Any],
    live: Mapping[Any, SavedFunction],
    narrow: Callable[[Any, list[Any]], list[Any]],
) -> Callable[[Any], Any]:
    """A name is enough where one function has it on each side. Namesakes go by their code."""

    def match(saved: Any) -> Any:
        if not isinstance(saved, SavedFunction):
            return saved
        if not (found := [f for f, own in live.items() if own.name == saved.name]):
            return saved
        found = narrow(saved, found)
        twins = list(filter(saved.is_namesake, rivals))
        if len(found) > 1 or len(twins) > 1:
            found = [f for f in found if live[f].digest == saved.digest]
        if len(found) != 1 or twins.count(saved) > 1:
            raise ValueError(
                f"There are several functions called {saved.name!r}, in the file or in functions, "
                "and their code does not tell which is which. Pass them all as they were, or give "
                "each a name of its own before training."
            )
        return found[0]

    return match


def _difference(network: Network, saved: SavedNetwork, roster: Roster) -> str | None:
    from vmapnets._engines.stacked.own_outputs import gives

    for before in dict.fromkeys(a.bare() for a in roster.architectures if a.network == saved):
        now, layout = before._replace(network=network), saved.layouts.get(before.widths)
        if layout is None:  # of an MLP that has no member here
            continue
        if (shapes := now.own.arrays.shapes) != layout.arrays.shapes:
            return f"its arrays have the shapes {shapes}, and not {layout.arrays.shapes}"
        if not gives(now, layout.probe):
            return "it computes other outputs from the same weights"
    return None
