"""A digest of a call, by which its checkpoint is known."""

import hashlib

from vmapnets._data.encodings import input_names
from vmapnets._data.matrices import checksum
from vmapnets._members.record import Record
from vmapnets._members.saved import saved_scorer
from vmapnets._settings.digests import describe
from vmapnets._settings.mlp import FIELDS, LATER_FIELDS
from vmapnets._settings.network import Network
from vmapnets._settings.options import Halving


def fingerprint(record: Record, prune: Halving | None) -> str:
    """Of everything that decides the result. Where it runs does not."""
    roster, options, splits, separate = (
        record.roster,
        record.options,
        record.splits,
        record.separate,
    )
    schema, values = roster.schema, roster.settings.values
    # A later field counts only where it is used, so that an older checkpoint keeps its digest.
    fields = [n for n in FIELDS if n not in LATER_FIELDS or values[n] != [LATER_FIELDS[n]]]
    described: tuple[object, ...] = (
        {name: list(map(_described, values[name])) for name in fields},
        checksum(*map(roster.settings.codes.get, fields), splits.rows, splits.count),
        record.checksums,
        separate.checksums(None) if separate else None,
        (input_names(schema.inputs), schema.targets.task, schema.per_target),
        [
            None if labels is None else labels.tolist()
            for labels in (schema.keys, *schema.targets.levels)
        ],
        (options.paired, options.standardize, options.metric, options.keep),
        prune and (prune.min_epochs, float(prune.factor)),
    )
    if record.scorer or record.donor:
        scorer = record.scorer and saved_scorer(record.scorer)
        described += scorer, record.donor and record.donor.checksum()
    described += tuple(a.own.digests for a in roster.architectures if a.network)
    return hashlib.sha256(repr(described).encode(errors="backslashreplace")).hexdigest()


def _described(value: object) -> object:
    if isinstance(value, Network):
        return value.name
    return describe(value) if callable(value) else value
