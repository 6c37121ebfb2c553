"""The column of the table that a figure shows."""

import numpy as np

from vmapnets._arrays import MEMBERS, Mask, Values
from vmapnets._members.record import Record
from vmapnets._results.standings import default_column, measures
from vmapnets._rules.stopping import DIVERGED
from vmapnets._settings import checks


def chosen(record: Record, value: str | None) -> tuple[str, Values[MEMBERS], Mask[MEMBERS]]:
    """Its name, its values, and who has diverged. By default it is the score that ranks."""
    if not len(record.roster):
        raise ValueError("This study has no members to draw.")
    scores, value = measures(record), default_column(record) if value is None else value
    found = scores[checks.choice("value", value, scores)]
    # Weights can stay finite while a score overflows.
    return value, found, (record.state.status == DIVERGED) | np.isinf(found)
