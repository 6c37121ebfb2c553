"""Defines `vn.load`."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from vmapnets._ensemble import Ensemble, ensemble_from
from vmapnets._io import archive
from vmapnets._io.format import restore_model, restore_study
from vmapnets._model.custom.identity import checked_functions, revived, revived_scorer
from vmapnets._model.fitted import FittedModel
from vmapnets._net import Net
from vmapnets._rules.stopping import INTERRUPTED, RUNNING
from vmapnets._settings.functions import Function
from vmapnets._settings.network import Network
from vmapnets._study import Study

_KINDS: dict[str, Callable[[FittedModel], Net | Ensemble]] = {"net": Net, "ensemble": ensemble_from}


def load(
    path: archive.Path, functions: Iterable[Network | Function] | None = None
) -> Study | Ensemble | Net:
    """Open a saved Study, Ensemble or Net. A checkpoint opens as a Study.

    Loading runs no code from the file. A file that is cut short, corrupt, foreign or from a newer
    release raises ValueError.

    Args:
        path: The file that `save` or `checkpoint=` wrote.
        functions: Your Networks, losses, optimizers and scorer, which a file holds by name only.
            With them, their members can predict and continue training.

    >>> vn.train(vn.MLP(epochs=5), X, y, progress=False).save("study.npz")
    >>> len(vn.load("study.npz"))
    1
    """
    given = checked_functions(functions)
    with archive.reading(path) as (header, arrays):
        if is_study := header["kind"] == "study":
            record = restore_study(header, arrays)
        else:
            kind, model = _KINDS[header["kind"]], restore_model(header, arrays)
    if not is_study:
        return kind(replace(model, roster=revived(model.roster, given)))
    record.state.status[record.state.status == RUNNING] = INTERRUPTED
    roster, scorer = revived(record.roster, given), revived_scorer(record.scorer, given)
    return Study(replace(record, roster=roster, scorer=scorer))
