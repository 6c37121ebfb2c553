"""`vn.concat`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import overload

from vmapnets._ensemble import Ensemble
from vmapnets._model.custom.matching import reconciled
from vmapnets._operations import join_ensembles, join_studies
from vmapnets._study import Study


@overload
def concat(parts: Iterable[Study]) -> Study: ...
@overload
def concat(parts: Iterable[Ensemble]) -> Ensemble: ...
def concat(parts: Iterable[Study] | Iterable[Ensemble]) -> Study | Ensemble:
    """Join Studies, or Ensembles that were trained with `per`. The parts stay as they are.

    Studies of the same data and splits become one, as if their MLPs had been in one call.
    Ensembles on the same columns become one that routes all their keys; for a key that several
    have, the last wins. Anything else is an error that names the difference.
    """
    if isinstance(parts, Study | Ensemble) or not isinstance(parts, Iterable):
        raise TypeError(
            f"concat takes a list, as in vn.concat([a, b]); got a {type(parts).__name__}."
        )
    given: list[object] = list(parts)
    if not given:
        raise ValueError("concat needs at least one Study or Ensemble; got none.")
    records = [part._record for part in given if isinstance(part, Study)]
    networks = [part._networks for part in given if isinstance(part, Ensemble)]
    if len(given) not in (len(records), len(networks)):
        kinds = " and ".join(dict.fromkeys(type(part).__name__ for part in given))
        raise TypeError(f"concat takes only Studies, or only Ensembles; got {kinds}.")
    rosters = reconciled([r.roster for r in records] + [n.roster for n in networks])
    try:
        if records:
            records = [replace(r, roster=own) for r, own in zip(records, rosters, strict=True)]
            return Study(join_studies.joined(records))
        networks = [n._replace(roster=own) for n, own in zip(networks, rosters, strict=True)]
        return Ensemble(*join_ensembles.joined(networks))
    except ValueError as difference:
        kinds = "Studies" if records else "Ensembles"
        raise ValueError(f"These {kinds} cannot be joined: {difference}.") from None
