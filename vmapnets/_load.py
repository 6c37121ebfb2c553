"""Opening a saved file."""

from collections.abc import Iterable
from dataclasses import replace

from vmapnets._ensemble import Ensemble
from vmapnets._io import archive, format
from vmapnets._model.custom.matching import checked, revived, revived_scorer
from vmapnets._net import Net
from vmapnets._rules.stopping import INTERRUPTED, RUNNING
from vmapnets._settings.functions import Function
from vmapnets._settings.network import Network
from vmapnets._study import Study

_KINDS: dict[str, type[Net | Ensemble]] = {"net": Net, "ensemble": Ensemble}


def load(
    path: archive.Path, functions: Iterable[Network | Function] | None = None
) -> Study | Ensemble | Net:
    """The Study, Ensemble or Net that was saved at `path`. A checkpoint opens as a Study.

    A file has your Networks, losses, optimizers and scorer by name only. Pass them as `functions`,
    and their members predict and train on.

    Loading runs no code from the file. One that is cut short, corrupt, foreign or from a newer
    release raises ValueError.
    """
    given = checked(functions)
    with archive.reading(path) as (header, arrays):
        if header["kind"] == "study":
            record = format.restore_study(header, arrays)
        else:
            kind, networks = _KINDS[header["kind"]], format.restore_networks(header, arrays)
    if header["kind"] != "study":
        return kind(*networks._replace(roster=revived(networks.roster, given)))
    record.state.status[record.state.status == RUNNING] = INTERRUPTED
    roster, scorer = revived(record.roster, given), revived_scorer(record.scorer, given)
    return Study(replace(record, roster=roster, scorer=scorer))
