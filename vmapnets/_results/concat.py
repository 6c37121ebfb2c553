"""`vn.concat`."""

from collections.abc import Iterable
from typing import overload

from vmapnets._members import joined_keys, joined_studies
from vmapnets._members.record import Record
from vmapnets._results.ensemble import Ensemble
from vmapnets._results.study import Study
from vmapnets._run.fingerprint import describe_scorer
from vmapnets._settings.functions import SavedFunction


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
    try:
        if records:
            _require_one_scorer(records)
            return Study(joined_studies.joined(records))
        return Ensemble(*joined_keys.joined(networks))
    except ValueError as difference:
        kinds = "Studies" if records else "Ensembles"
        raise ValueError(f"These {kinds} cannot be joined: {difference}.") from None


def _require_one_scorer(records: list[Record]) -> None:
    """Two functions may have one name, as all lambdas do."""
    live = [r for r in records if r.scorer and not isinstance(r.scorer, SavedFunction)]
    for record in live[1:]:
        is_namesake = record.options.metric == live[0].options.metric
        if is_namesake and describe_scorer(record.scorer) != describe_scorer(live[0].scorer):
            name = record.options.metric
            raise ValueError(f"their metric {name!r} differs, in its code or its arguments")
