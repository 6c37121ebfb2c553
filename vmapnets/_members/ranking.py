"""Which configurations are better."""

import numpy as np

from vmapnets._members.record import Record
from vmapnets._members.state import PARTS, SCORES


def badness(record: Record, part: str) -> np.ndarray:
    """Each member's ranking score on this part, lower being better."""
    scores = record.state.scores[:, PARTS.index(part)]
    return -scores[:, SCORES.index("metric")] if record.terms.metric else scores[:, 0]


def group_means(group: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The mean in each group, leaving out NaN."""
    known = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return np.bincount(group, np.where(known, values, 0)) / np.bincount(group, known)


def places(contest: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Each entry's place, from 0, within its contest. Earlier keys count first; NaN is last."""
    order = np.lexsort((*keys[::-1], contest))
    result = np.empty(len(order), np.int64)
    result[order] = np.arange(len(order)) - np.searchsorted(contest[order], contest[order])
    return result
