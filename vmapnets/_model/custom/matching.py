"""A user's networks on their way into a file, and all their functions on the way back."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from vmapnets._model.architecture import Architecture
from vmapnets._model.custom.identity import (
    CUSTOM_FIELDS,
    SAVED_FIELDS,
    saved_function,
    saved_scorer,
)
from vmapnets._model.roster import Roster
from vmapnets._settings.functions import (
    Function,
    SavedFunction,
    function_name,
    is_scorer,
    may_match,
)
from vmapnets._settings.losses import Quantiles
from vmapnets._settings.network import Network, SavedLayout, SavedNetwork


def named(roster: Roster) -> Roster:
    """With the name of every function in its place."""

    def saved(network: Network | SavedNetwork | None) -> SavedNetwork | None:
        if not isinstance(network, Network):
            return network
        from vmapnets._model.custom.running import probe

        layouts = {
            a.widths: SavedLayout(a.own.arrays, probe(a.bare()), a.digests)
            for a in roster.architectures
            if a.network == network
        }
        return SavedNetwork(str(network.name), network._edition.digest, layouts)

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
    own = [(f, saved_function(f)) for f in functions if callable(f) and not is_scorer(f)]
    settings = roster.settings
    for name in SAVED_FIELDS:
        settings = settings.with_values(name, partial(_function, settings.values[name], own))
    networks = [f for f in functions if isinstance(f, Network)]
    settings = settings.with_values("network", partial(_network, roster, networks))
    unused = [network for network in networks if network not in settings.values["network"]]
    for saved in settings.values["network"]:
        if isinstance(saved, SavedNetwork) and saved.layouts:
            _refuse_namesakes(saved, roster, unused, functions)
    return replace(roster, settings=settings)


def revived_scorer(scorer: Function | None, functions: list[Any]) -> Function | None:
    return _function([scorer], [(f, saved_scorer(f)) for f in functions if is_scorer(f)], scorer)


def reconciled(rosters: list[Roster]) -> list[Roster]:
    """Before they are joined: a saved function becomes the live one that it is, if there is one."""
    for name in CUSTOM_FIELDS:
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
    for network in (n for n in live if isinstance(n, Network) and n.name == saved.name):
        if not _difference(network, saved, roster) and _traces_alike(network, saved, roster):
            return network
    # Other files may have it with other inputs.
    twins = list(filter(saved.is_twin, values))
    layouts = {widths: own for twin in twins[::-1] for widths, own in twin.layouts.items()}
    return replace(twins[0], layouts=layouts)


def _function(rivals: list[Any], live: list[tuple[Function, SavedFunction]], saved: Any) -> Any:
    """A name is enough where one function has it on each side. Namesakes go by their code."""
    if not isinstance(saved, SavedFunction):
        return saved
    if not (found := {id(f): (f, own) for f, own in live if own.name == saved.name}):
        return saved
    twins, functions = list(filter(saved.is_namesake, rivals)), [f for f, _ in found.values()]
    if len(found) > 1 or len(twins) > 1:
        functions = [f for f, own in found.values() if own.digest == saved.digest]
    if len(functions) != 1 or twins.count(saved) > 1:
        raise _ambiguous(saved)
    return functions[0]


def _network(roster: Roster, live: list[Network], saved: Any) -> Any:
    """Its name and its outputs are enough, unless they fit several on either side."""
    if not isinstance(saved, SavedNetwork):
        return saved
    found = [n for n in live if n.name == saved.name and not _difference(n, saved, roster)]
    rivals = [r for r in roster.settings.values["network"] if saved.is_namesake(r) and r.layouts]
    fitted = [rival for rival in rivals for n in found if not _difference(n, rival, roster)]
    if len(fitted) > 1:
        found = [n for n in found if _traces_alike(n, saved, roster, str.__eq__)]
    return found[0] if found else saved


def _refuse_namesakes(
    saved: SavedNetwork, roster: Roster, unused: list[Network], functions: list[Any]
) -> None:
    """Nothing was taken for `saved`. Say why, if something was meant for it."""
    for network in (n for n in unused if n.name == saved.name):
        if fault := _difference(network, saved, roster):
            raise ValueError(
                f"The network {saved.name!r} in functions is not the one that was saved: {fault}."
            )
        raise _ambiguous(saved)
    if not any(isinstance(f, Network) and f.name == saved.name for f in functions):
        for function in filter(callable, functions):
            if function_name(function) == saved.name != "<lambda>":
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


def _traces_alike(
    network: Network,
    saved: SavedNetwork,
    roster: Roster,
    match: Callable[[str, str], bool] = may_match,
) -> bool:
    return all(
        all(map(match, now.digests, layout.digests))
        for now, layout in _compared(network, saved, roster)
    )


def _compared(
    network: Network, saved: SavedNetwork, roster: Roster
) -> Iterator[tuple[Architecture, SavedLayout]]:
    """An MLP that has no member here has no layout."""
    for before in dict.fromkeys(a.bare() for a in roster.architectures if a.network == saved):
        if before.widths in saved.layouts:
            yield before._replace(network=network), saved.layouts[before.widths]


def _difference(network: Network, saved: SavedNetwork, roster: Roster) -> str | None:
    from vmapnets._model.custom.running import gives

    for now, layout in _compared(network, saved, roster):
        if (shapes := now.own.arrays.shapes) != layout.arrays.shapes:
            return f"its arrays have the shapes {shapes}, and not {layout.arrays.shapes}"
        if not gives(now, layout.probe):
            return "it computes other outputs from the same weights"
    return None
