"""How much of a gap comes from which rows happened to be the validation rows.

Without folds, all seeds are scored on the same rows, so their spread does not show it. The scores
are taken again from the outputs that a study keeps, each time without one part of those rows.
"""

import numpy as np

from vmapnets._arrays import MEMBERS, ROWS, Floats, Ints, Mask, N
from vmapnets._data.splits import VALIDATION
from vmapnets._members import outputs as meaning
from vmapnets._members.ranking import places
from vmapnets._members.record import Record
from vmapnets._members.vectors import offsets
from vmapnets._results import evaluation
from vmapnets._results.evaluation import Predicted, Truth
from vmapnets._results.standings import Standings, default_column, measures
from vmapnets._rules.loss import Form
from vmapnets._settings.functions import SavedFunction
from vmapnets._settings.table import distinct, groups

PARTS = 10
_MOST_SEEDS = 8  # of an entry. A scorer of scikit-learn's takes a millisecond for each and part


def scores_without_parts(
    record: Record, standings: Standings, wanted: Mask[MEMBERS]
) -> Floats[MEMBERS, N]:
    """As `standings.score`, with the spread that all the rows would give. NaN where not taken."""
    roster, held, outputs = record.roster, record.held_out, record.state.held_out
    found, column = np.full((len(roster), PARTS), np.nan), standings.by or default_column(record)
    if held.part != VALIDATION or not column.startswith("val_"):
        return found
    name = column.removeprefix("val_")
    is_metric = name == record.options.metric
    if is_metric and isinstance(record.scorer, SavedFunction):
        return found
    given = (record.scorer or name) if is_metric else None
    metric = evaluation.metric_of(given, roster.schema.targets, roster.schema.per_target)
    members = np.flatnonzero(wanted & (outputs.lengths > 0))
    members = members[places(standings.entry[members], members) < _MOST_SEEDS]
    counts = record.splits.count[:, VALIDATION]
    kept = np.minimum(counts, held.most)
    starts = offsets(kept)
    losses = distinct([a.loss for a in roster.architectures])[1][roster.architecture[members]]
    for group in groups(roster.problem[members], losses):
        own = members[group]
        split, loss = roster.members["split"][own[0]], roster.architecture_of(own[0]).loss
        predicted, truth = _kept(record, own, starts[split] + np.arange(kept[split]))
        part = np.arange(kept[split])[:, None] % PARTS
        for left_out in range(min(PARTS, kept[split])):
            rest = Truth(truth.y, truth.weight * (part != left_out))
            found[own, left_out] = evaluation.scores(predicted, rest, loss, metric).get(
                name, np.nan
            )
    # The ranking has another sign than the table, or with several targets another unit.
    share = np.sqrt(kept / counts)[roster.members["split"]]
    return found * (share * standings.score / measures(record)[column])[:, None]


def _kept(record: Record, members: Ints[MEMBERS], rows: Ints[ROWS]) -> tuple[Predicted, Truth]:
    """Of members with one problem and loss, whose rows these are among those held out."""
    roster, held, first = record.roster, record.held_out, record.roster.members[members[0]]
    architecture = roster.architecture_of(members[0])
    loss, columns = (
        architecture.loss,
        slice(first["target"], first["target"] + architecture.targets),
    )
    stacked = record.state.held_out.take(members).matrix()
    outputs = stacked.reshape(len(members), -1, len(rows)).transpose(0, 2, 1)
    mean, scale = (
        a[first["split"], columns] for a in (roster.scaling.y_mean, roster.scaling.y_scale)
    )
    values = meaning.predictions(outputs, loss, mean, scale)
    std = meaning.noise(outputs, values, loss, mean, scale) if loss.form == Form.PAIRED else None
    quantiles = meaning.quantiles(outputs, loss, mean, scale) if loss.levels else None
    y = held.y[rows, columns]
    weight = ~np.isnan(y) * held.weight[rows, None].astype(np.float64)
    return Predicted(values, std, quantiles), Truth(np.nan_to_num(y), weight)
