"""Upgrades the files, recognises the checkpoints and opens the pickles of older releases.

Release 1 (949a0ea) wrote format version 1, and release 2 (5993300) wrote version 2. What they wrote
is fixed, so add each new upgrade at the end.
"""

import hashlib
import sys
from collections.abc import Callable
from dataclasses import replace
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._data.encode.encodings import input_names
from vmapnets._data.encode.scaling import Scaling
from vmapnets._data.encode.target_means import INNER_FOLDS
from vmapnets._data.matrices import checksum
from vmapnets._data.read.inputs import IS_MISSING
from vmapnets._data.splits import TRAIN, VALIDATION
from vmapnets._io import values
from vmapnets._io.values import Arrays, Header
from vmapnets._model.custom import identity
from vmapnets._model.custom.identity import saved_scorer, traced
from vmapnets._model.vectors import Vectors
from vmapnets._settings import network
from vmapnets._settings.functions import SavedFunction, SavedNetwork, Traced, function_name
from vmapnets._settings.mlp import DEFAULTS, FIELDS, MLP
from vmapnets._settings.network import Network
from vmapnets._settings.options import Halving, RunOptions
from vmapnets._state.record import Record
from vmapnets._util.arrays import Floats, Values
from vmapnets._util.grouping import distinct

# Release 1 lacked these fields of MLP. The default of each is how the releases without it behaved.
_LATER_FIELDS = FIELDS[FIELDS.index("init_scale") :]


# Files. Each upgrade changes the contents of one format version into those of the next.


def _from_version_1(header: Header, arrays: Arrays) -> None:
    mean, scale, fill = (arrays[f"scaling.x_{name}"] for name in ("mean", "scale", "fill"))
    arrays |= {f"scaling.{name}": array for name, array in _later_scaling(mean, scale).items()}
    is_blank = (arrays["inputs.level"] == IS_MISSING) & (fill == 1).all(axis=0)
    columns = arrays["inputs.source"][is_blank].tolist()
    header["blank"] = [j for j in columns if header["categories"][j] is None]
    header["encodings"] = []
    if header["kind"] != "study":
        header["calibrated"] = False
        return
    count = len(arrays["scores"])
    # A custom loss was not taken on test rows, and on the others it is that of the kept epoch.
    losses = arrays["progress.train_loss"], arrays["progress.val_loss"], np.full(count, np.nan)
    arrays["scores"] = np.dstack([arrays["scores"], np.column_stack(losses)])
    arrays |= {"best.is_last": np.zeros(count, bool), "fault": np.zeros(count, np.int32)}
    arrays["seen"] = arrays["column_checksums"] = np.zeros(0, np.uint64)
    header |= {"fault": [""], "scorer": None, "init": None}
    header["seen"] = {"is_complete": False, "is_redrawn": False, "chance": 0.0}
    if header["checkpoint"]:
        header["checkpoint"]["watched"] = 0


def _later_scaling(x_mean: Floats, x_scale: Floats) -> Arrays:
    """Return the arrays that release 1 lacked. It knew `x_spread` only for standardised inputs."""
    return {
        "x_spread": np.where((x_mean == 0) & (x_scale == 1), np.inf, x_scale),
        "level_means": np.zeros((*x_mean.shape[:-1], 0, 0, INNER_FOLDS + 1), np.float32),
        "level_units": np.zeros((*x_mean.shape[:-1], 0, 2)),
    }


def _from_version_2(header: Header, arrays: Arrays) -> None:
    lists = [header["settings"][name] for name in ("loss", "optimizer", "network")]
    for item in (item for items in (*lists, header.get("scorer") or ()) for item in items):
        if isinstance(item, list) and item[0] == "function":
            item[2:] = [*(item[2:] or [""]), []]
        elif isinstance(item, list) and item[0] == "network":
            item[3] = [(shape, digests, *rest) for shape, *rest, digests in item[3]]
    seeds = np.array(values.restore_list(header["settings"]["seed"]), np.int64)
    arrays["members.seed"] = seeds[arrays["settings.seed"]][arrays["members.settings"]]
    arrays["members.past"] = np.zeros_like(arrays["members.config"])
    if header.get("calibrated"):
        arrays["calibration.is_additive"] = np.zeros(len(arrays["calibration.counts"]), bool)
    if header["kind"] != "study":
        return
    # Rows were marked in one view: all of an array, or the columns of a frame that were read.
    is_read = np.isin(np.arange(len(header["categories"])), arrays["inputs.source"])
    arrays["seen.views"] = is_read[None] | (not len(arrays["column_checksums"]))
    arrays["seen.chances"] = np.array([header["seen"].pop("chance")], float)
    arrays["splits.groups"] = arrays["splits.first_rows"] = np.zeros(0, np.int32)
    header["terms"] = header["terms"] | {"independent": False}
    # The scores that only some losses have shared the fourth column.
    names = [_loss_score(loss) for loss in values.restore_list(header["settings"]["loss"])]
    own = np.array(names)[arrays["settings.loss"]][arrays["members.settings"], None]
    shared, separate = arrays["scores"][..., 3], ["nll", "deviance", "pinball"]
    columns = [np.where(own == name, shared, np.nan) for name in separate]
    arrays["scores"] = np.dstack([np.delete(arrays["scores"], 3, axis=2), *columns])
    header["scores"] = ["error", "rmse", "r2", "log_loss", "accuracy", "metric", "loss", *separate]


def _loss_score(loss: object) -> str:
    if isinstance(loss, str):
        return {"gaussian": "nll", "poisson": "deviance"}.get(loss, "")
    return "" if callable(loss) else "pinball"


UPGRADES = (_from_version_1, _from_version_2)


def upgrade(header: Header, arrays: Arrays) -> None:
    """Change older contents into those of the present version, and so any pretrained model's."""
    if not (steps := UPGRADES[header["version"] - 1 :]):
        return
    if init := header.get("init"):
        upgrade(init, own := values.of_pretrained(arrays))
        arrays |= values.as_pretrained(own)
    for name in (name for name in _LATER_FIELDS if name not in header["settings"]):
        header["settings"][name] = values.dump_list([DEFAULTS[name]])
        arrays[f"settings.{name}"] = np.zeros_like(arrays["settings.seed"])
    for step in steps:
        step(header, arrays)


# Checkpoints. Each holds a digest of its call, which is computed here as those releases did.


def is_checkpoint_of(
    header: Header, fresh: Record, resumed: Record, data: Dataset, prune: Halving | None
) -> bool:
    """`fresh` is what the call would start from. `resumed` and `data` have the file's splits."""
    version, digest, splits = header["version"], header["checkpoint"]["call"], data.splits
    if version > 2:
        return False
    # Tied values had fewer bins, and a frame that fine-tuned a Net of an array gave it no names.
    schema, saved = fresh.roster.schema, resumed.roster.schema.inputs
    if fresh.pretrained and saved.names is None:
        schema = replace(schema, inputs=replace(schema.inputs, names=None))
    if input_names(schema.inputs) == input_names(saved):
        as_then = replace(fresh, roster=replace(resumed.roster, schema=schema))
        if digest == _digest_of_call(as_then, prune):
            return True
    if version > 1 or header["terms"]["split_seed"] != fresh.options.split_seed:
        return False
    # Release 1 kept rows of no weight in its lists, and could part the copies of a repeated row.
    shared = (np.isin(splits.of(s, VALIDATION), splits.of(s, TRAIN)) for s in range(len(splits)))
    has_parted_copies = not data.validation_data and any(map(np.any, shared))
    differed = data.table.counted is not None or has_parted_copies
    return differed and digest == _digest_of_call(resumed, prune)


def _digest_of_call(record: Record, prune: Halving | None) -> str:
    roster, options, splits = record.roster, record.options, record.splits.originals
    schema, found, extra = roster.schema, roster.settings.values, record.validation_data
    names = [
        name for name in FIELDS if name not in _LATER_FIELDS or found[name] != [DEFAULTS[name]]
    ]
    described: tuple[object, ...] = (
        {name: list(map(_described_setting, found[name])) for name in names},
        checksum(*map(roster.settings.codes.get, names), splits.rows, splits.count),
        record.checksums,
        extra.checksums(None) if extra else None,
        (input_names(schema.inputs), schema.targets.task, schema.per_target),
        [None if own is None else own.tolist() for own in (schema.keys, *schema.targets.levels)],
        (options.paired, options.standardize, options.metric, options.keep),
        prune and (prune.min_epochs, float(prune.factor)),
    )
    if record.scorer or record.pretrained:
        scorer = saved_scorer(record.scorer) if record.scorer else None
        text = scorer and _Text(f"SavedFunction(name={scorer.name!r}, digest={scorer.digest!r})")
        described += text, record.pretrained and record.pretrained.checksum()
    for each in (each for each in roster.architectures if not each.is_dense):
        digests = (digest.partition("+")[0] for digest in traced(each, "network").digests)
        described += (_Text("Traces(init={!r}, training={!r}, predicting={!r})".format(*digests)),)
    return hashlib.sha256(repr(described).encode(errors="backslashreplace")).hexdigest()


class _Text(str):
    """Stands in a digest for an object that had this `repr`."""

    __repr__ = str.__str__


def _described_setting(value: object) -> object:
    if isinstance(value, Network):
        return value.name
    return _described_code(value, identity.DEPTH) if callable(value) else value


def _described_code(value: Any, depth: int) -> object:
    """Describe a function by its code. This misses what it reads from a list or a dict."""
    if (numbers := identity.described_numbers(value)) is not None:
        return numbers
    if isinstance(value, CodeType):
        kept = [c for c in value.co_consts if isinstance(c, int | float | tuple | CodeType)]
        return value.co_code, value.co_names, _described_code(tuple(kept), depth)
    if isinstance(value, tuple):
        return [_described_code(item, depth) for item in value]
    if not callable(value):
        return None
    parts = identity.parts_of(value, with_code=True, with_inner=False) if depth else []
    return function_name(value), _described_code(tuple(parts), depth - 1)


# Pickles. They name classes by old paths, and those of release 1 hold private objects.


class _Fields:
    """Takes the attributes of any private class that a pickle of release 1 names."""

    def __new__(cls, *parts: object) -> Any:
        return super().__new__(cls)


def _version_1_roster(kind: str, roster: Any) -> tuple[Header, Arrays]:
    """Turn an unpickled roster of release 1 into what its file would have held."""
    header, arrays = values.dump_schema(roster.schema, roster.settings)
    arrays |= {f"inputs.{n}": getattr(roster.schema.inputs, n) for n in ("source", "level")}
    arrays |= {f"settings.{name}": codes for name, codes in roster.settings.codes.items()}
    arrays |= {f"scaling.{name}": array for name, array in vars(roster.scaling).items()}
    arrays |= {f"members.{name}": roster.members[name] for name in roster.members.dtype.names}
    return header | {"version": 1, "kind": kind}, arrays


def _ragged(name: str, column: Values) -> Arrays:
    vectors = Vectors.of(column)
    return {name: vectors.flat(), f"{name}.lengths": vectors.lengths}


def _model_state(kind: str) -> Callable[..., object]:
    def state(roster: Any, weights: Values, shares: Floats) -> object:
        header, arrays = _version_1_roster(kind, roster)
        return header, arrays | _ragged("weights", weights) | {"shares": shares}

    return state


def _study_state(record: Any) -> object:
    header, arrays = _version_1_roster("study", record.roster)
    state, held_out = record.state, record.held_out
    terms, extra = vars(record.terms), record.separate
    header |= {"terms": terms, "checksums": record.checksums, "checkpoint": None}
    header |= {"held_out": [held_out.part, held_out.most], "validation": extra is not None}
    arrays |= {"scores": state.scores, "epochs": record.epochs}
    arrays |= {"splits.rows": record.splits.rows, "splits.count": record.splits.count}
    arrays |= {"held_out.y": held_out.y, "held_out.weight": held_out.weight}
    arrays |= {"validation.x": extra.x, "validation.y": extra.y} if extra else {}
    arrays |= {f"progress.{name}": state.progress[name] for name in state.progress.dtype.names}
    for name in ("engine", "device"):
        header[name], arrays[name] = distinct(getattr(state, name).tolist())
    for name in ("weights", "best", "moments", "train_losses", "val_losses", "held_out"):
        arrays |= _ragged(name, getattr(state, name))
    return (header, arrays), {name: terms[name] for name in RunOptions._fields if name in terms}


def _becoming(real: type, state_of: Callable[..., object]) -> type:
    """Return a class whose instances turn into `real` as they are unpickled.

    A pickle of release 1 calls the class with its parts, and one of release 2 sets its state.
    """

    class Old:
        def __init__(self, *parts: object) -> None:
            self.__setstate__(state_of(*parts))

        def __setstate__(self, state: Any) -> None:
            self.__class__ = real
            real.__setstate__(self, state)  # type: ignore[attr-defined]

    return Old


class _Scaling:
    """Becomes a Scaling, with the arrays that release 1 lacked."""

    def __setstate__(self, arrays: Arrays) -> None:
        vars(self).update(_later_scaling(arrays["x_mean"], arrays["x_scale"]) | arrays)
        self.__class__ = Scaling  # type: ignore[assignment]


class _SavedNetwork:
    """Becomes a SavedNetwork, with traces in the place of release 2's layouts."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        layouts = state.pop("layouts").items()
        traces = (
            Traced(shape, digests, paths, shapes, probe)
            for shape, ((paths, shapes), probe, digests) in layouts
        )
        vars(self).update(state, traces=tuple(traces))
        self.__class__ = SavedNetwork  # type: ignore[assignment]


class _Tuple(tuple[Any, ...]):
    """Unpickles a private NamedTuple as a plain tuple."""

    def __new__(cls, *items: object) -> Any:
        return items


def _unpickled_network(*state: object) -> Network:
    (made := object.__new__(Network)).__setstate__(state)
    return made


def _set_mlp_state(mlp: MLP, given: list[object]) -> None:
    """A pickled MLP is a list of its fields' values, and an older one is shorter."""
    for name, value in (DEFAULTS | dict(zip(FIELDS, given, strict=False))).items():
        object.__setattr__(mlp, name, value)


def restore_module_paths(public: dict[str, Any]) -> None:
    """Register the module paths that pickles of releases 1 and 2 name, where those have moved."""
    MLP.__setstate__ = _set_mlp_state  # type: ignore[attr-defined]
    wrappers = "EquinoxInit", "equinox", "FlaxInit", "flax"
    moved: dict[str, dict[str, object]] = {
        "_results.study": {"Study": _becoming(public["Study"], _study_state)},
        "_results.ensemble": {"Ensemble": _becoming(public["Ensemble"], _model_state("ensemble"))},
        "_results.net": {"Net": _becoming(public["Net"], _model_state("net"))},
        "_results.predictor": {"Distribution": public["Distribution"]},
        "_results.plan": {"Plan": public["Plan"], "_Row": _Tuple},
        "_results.concat": {"concat": public["concat"]},
        "_results.loading": {"load": public["load"]},
        "_settings.network": dict.fromkeys(["SavedLayout", "Arrays", "Traces"], _Tuple)
        | {"SavedNetwork": _SavedNetwork, "_unpickled": _unpickled_network},
        "_settings.libraries": {name: getattr(network, name) for name in wrappers},
        "_settings.mlp": {"SavedFunction": SavedFunction},
        "_settings.table": {"Settings": _Fields},
        "_members.record": dict.fromkeys(["Record", "Roster", "HeldOut", "Terms"], _Fields),
        "_members.architecture": dict.fromkeys(["Architecture", "Blueprints"], _Fields),
        "_members.state": {"State": _Fields},
        "_data.inputs": {"Inputs": _Fields},
        "_data.targets": {"Targets": _Fields},
        "_data.splits": {"Splits": _Fields},
        "_data.dataset": {"Schema": _Fields, "Table": _Fields},
        "_data.scaling": {"Scaling": _Scaling},
        "_results": {},
        "_members": {},
    }
    for path, names in moved.items():
        module = sys.modules.setdefault(f"vmapnets.{path}", ModuleType(f"vmapnets.{path}"))
        vars(module).update(names | vars(module))  # What is still there stays.
