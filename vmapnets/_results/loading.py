"""Opening a saved file."""

from vmapnets._files import archive, records
from vmapnets._results.ensemble import Ensemble
from vmapnets._results.net import Net
from vmapnets._results.study import Study
from vmapnets._rules.stopping import INTERRUPTED, RUNNING


def load(path: archive.Path) -> Study | Ensemble | Net:
    """The Study, Ensemble or Net that was saved at `path`. A checkpoint opens as a Study.

    Loading runs no code from the file. One that is cut short, corrupt, foreign or from a newer
    release raises ValueError.
    """
    with archive.reading(path) as (header, arrays):
        if header["kind"] != "study":
            kinds: dict[str, type[Net | Ensemble]] = {"net": Net, "ensemble": Ensemble}
            return kinds[header["kind"]](*records.restore_networks(header, arrays))
        record = records.restore_study(header, arrays)
    record.state.status[record.state.status == RUNNING] = INTERRUPTED
    return Study(record)
