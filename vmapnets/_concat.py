"""Defines `vn.concat`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import overload

from vmapnets._ensemble import Ensemble, ensemble_from
from vmapnets._model.custom.identity import reconciled
from vmapnets._operations.joining.ensembles import join_ensembles
from vmapnets._operations.joining.studies import join_studies
from vmapnets._study import Study


@overload
def concat(parts: Iterable[Study]) -> Study: ...
@overload
def concat(parts: Iterable[Ensemble]) -> Ensemble: ...
def concat(parts: Iterable[Study] | Iterable[Ensemble]) -> Study | Ensemble:
    """Join Studies, or Ensembles that were trained with `per`, and leave the `parts` unchanged.

    Studies of the same data and splits become one, as if their MLPs had been in one call. Ensembles
    on the same columns become one that has all their keys, and the last wins a key that several
    have. Parts that cannot be joined raise an error that names the difference.

    >>> first, second = (vn.train(vn.MLP(lr=lr, epochs=5), X, y, progress=False) for lr in (0.1, 1))
    >>> len(vn.concat([first, second]).summary())
    2
    """
    if isinstance(parts, Study | Ensemble) or not isinstance(parts, Iterable):
        raise TypeError(
            f"concat takes a list, as in vn.concat([a, b]); got a {type(parts).__name__}."
        )
    given: list[object] = list(parts)
    if not given:
        raise ValueError("concat needs at least one Study or Ensemble; got none.")
    records = [part._record for part in given if isinstance(part, Study)]
    models = [part._model for part in given if isinstance(part, Ensemble)]
    if len(given) not in (len(records), len(models)):
        kinds = " and ".join(dict.fromkeys(type(part).__name__ for part in given))
        raise TypeError(f"concat takes only Studies, or only Ensembles; got {kinds}.")
    rosters = reconciled([r.roster for r in records] + [m.roster for m in models])
    try:
        if records:
            records = [replace(r, roster=own) for r, own in zip(records, rosters, strict=True)]
            return Study(join_studies(records))
        models = [replace(m, roster=own) for m, own in zip(models, rosters, strict=True)]
        joined, won = join_ensembles(models)
        each = zip((part for part in given if isinstance(part, Ensemble)), won, strict=True)
        return ensemble_from(joined, (o.of_keys(keys) for e, keys in each for o in e._origins))
    except ValueError as difference:
        kinds = "Studies" if records else "Ensembles"
        raise ValueError(
            f"These {kinds} cannot be joined: {str(difference).rstrip('.')}."
        ) from None
