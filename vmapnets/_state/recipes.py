"""Turns each member's settings and data into its recipe: the numbers that an engine trains by."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from vmapnets._data.dataset import Dataset, totals
from vmapnets._data.encode.encodings import InputCounts
from vmapnets._data.encode.scaling import target_unit
from vmapnets._data.splits import TRAIN, VALIDATION
from vmapnets._model.architecture import Architecture
from vmapnets._model.roster import Roster
from vmapnets._rules import hashing
from vmapnets._rules.schedules import SCHEDULES
from vmapnets._state.record import Record
from vmapnets._util.arrays import INPUTS, LAYERS, MEMBERS, Floats, Ints, Mask, Records, Values

T = TypeVar("T")

AUTO_PATIENCE = 16
MOST_EPOCHS = 2**31 - 1  # Engines count a member's epochs in 32 bits.
LEAST_FLOAT32_SPREAD = 1e-30  # Float32 still holds seven digits of such a standard deviation.
_BELOW_ONE = 1 - 2**-24  # A beta that rounded to 1 in float32 would divide by zero.

# Every field has four bytes, since engines copy a recipe as words.
RECIPE = np.dtype(
    [
        ("architecture", "i4"),
        ("selection", "i4"),
        ("init_scale", "i4"),  # an index into `Recipes.init_scales`
        ("split", "i4"),
        ("target", "i4"),
        ("rng_key", "u4"),  # the key of all the member's randomness
        ("lr", "f4"),
        ("schedule", "u4"),  # an index into SCHEDULES
        ("warmup", "f4"),
        ("beta1", "f4"),  # Adam's, or SGD's momentum
        ("beta2", "f4"),
        ("penalty", "f4"),  # weight decay that is added to the gradient
        ("decay", "f4"),  # decoupled weight decay
        ("clip", "f4"),  # infinite without clipping
        ("drop_below", "u4"),  # the dropout rate times 2**32
        ("keep_scale", "f4"),
        ("bootstrap", "u4"),
        # A step divides the batch's weighted sum of losses by this, and by the number of its
        # targets that have weight. Dividing by the batch's own weights would bias the gradient.
        ("mean_weight", "f4"),
        ("rows", "u4"),  # training rows
        ("batch_size", "u4"),
        ("batches", "u4"),  # batches per epoch; a single one is not shuffled
        ("val_rows", "u4"),
        ("patience", "u4"),  # 0 without early stopping
        ("first_epoch", "u4"),  # the epoch at which the schedule starts
        ("last_epoch", "u4"),
        ("pause_epoch", "u4"),  # where to wait for pruning, a callback or a longer loss history
    ]
)


@dataclass(frozen=True)
class Recipes:
    table: Records[MEMBERS]  # RECIPE
    architectures: list[Architecture]
    selections: list[Ints[INPUTS]]
    input_counts_by_selection: list[InputCounts]
    init_scales: Sequence[float | tuple[float, ...]] = (1.0,)
    has_tiny_values: bool = False  # Some column's standard deviation is too small for float32.
    seeds: Ints[MEMBERS] | None = None  # This is None unless some member has a custom Network.
    is_part_of_a_call: bool = False  # An executor's worker never sees the call's other members.

    @classmethod
    def of(cls, record: Record, data: Dataset) -> "Recipes":
        roster = record.roster
        members, column = roster.members, roster.settings.column
        sgd = column("optimizer", lambda name: name == "sgd")
        beta1, beta2 = np.minimum(column("betas"), _BELOW_ONE).T
        decay, dropout = column("weight_decay"), column("dropout")
        decoupled = column("optimizer", lambda name: name == "adamw")
        by_mlp = {
            "init_scale": roster.settings.codes["init_scale"],
            "lr": column("lr"),
            "schedule": column("schedule", list(SCHEDULES).index),
            "warmup": column("warmup"),
            "beta1": np.where(sgd, column("momentum"), beta1),
            "beta2": beta2,
            "penalty": decay * ~decoupled,
            "decay": decay * decoupled,
            "clip": column("clip_norm", lambda norm: norm or np.inf),
            "drop_below": dropout * 2**32,
            "keep_scale": 1 / (1 - dropout),
            "bootstrap": column("bootstrap"),
            "batch_size": column("batch_size", lambda size: size or 2**31),
            "patience": column("patience", patience_epochs),
        }
        table, settings = np.zeros(len(members), RECIPE), members["settings"].astype(np.intp)
        with np.errstate(over="ignore"):  # A learning rate beyond float32 diverges, as it should.
            for name, values in by_mlp.items():
                table[name] = values.take(settings)
        counts = data.splits.count.take(members["split"], 0)
        validates = has_targets(roster, data, VALIDATION)
        table["architecture"], table["selection"] = roster.architecture, roster.selection
        table["split"], table["target"] = members["split"], members["target"]
        table["rng_key"] = hashing.seed_keys(members["seed"])
        table["rows"] = np.maximum(counts[:, TRAIN], 1)
        table["batch_size"] = np.minimum(table["batch_size"], table["rows"])
        table["batches"] = (table["rows"] + table["batch_size"] - 1) // table["batch_size"]
        table["val_rows"] = counts[:, VALIDATION] * validates
        table["patience"] *= validates
        table["mean_weight"] = _mean_weights(roster, data)
        table["first_epoch"], table["last_epoch"] = record.epochs.T
        table["pause_epoch"] = table["last_epoch"]
        spreads = data.scaling.x_scale, target_unit(data.scaling.y_scale)
        is_tiny = any(spread.min(initial=1) < LEAST_FLOAT32_SPREAD for spread in spreads)
        scales = roster.settings.values["init_scale"]
        architectures, selections = roster.architectures, roster.selections
        input_counts = [InputCounts.of(data.inputs, selection) for selection in selections]
        seeds = members["seed"] if any(roster.settings.values["network"]) else None
        return cls(table, architectures, selections, input_counts, scales, is_tiny, seeds)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, name: str) -> Values[MEMBERS]:
        return self.table[name]

    def take(self, members: Ints[MEMBERS]) -> "Recipes":
        table = self.table.take(members)  # Indexing would copy the records field by field.
        used = _keep_used(range(len(self.selections)), table["selection"])
        return replace(
            self,
            table=table,
            architectures=_keep_used(self.architectures, table["architecture"]),
            selections=[self.selections[i] for i in used],
            input_counts_by_selection=[self.input_counts_by_selection[i] for i in used],
            init_scales=_keep_used(self.init_scales, table["init_scale"]),
            seeds=None if self.seeds is None else self.seeds.take(members),
        )

    def by_architecture(self, value_of: Callable[[Architecture], ArrayLike]) -> Values:
        """Return a value for each member. `value_of` is called once for each architecture."""
        return np.array(list(map(value_of, self.architectures))).take(self["architecture"], 0)

    def sizes(self) -> Ints[MEMBERS]:
        """Return the number of weights in each member."""
        return self.by_architecture(lambda architecture: architecture.size)

    def init_limits(self) -> Floats[MEMBERS, LAYERS]:
        """Return the bound of each layer's initial weights: Glorot's limit times `init_scale`."""
        depth = max(len(architecture.matrices) for architecture in self.architectures)
        glorot = np.zeros((len(self.architectures), depth))
        scales = np.zeros((len(self.init_scales), depth))
        for row, architecture in zip(glorot, self.architectures, strict=True):
            for W in architecture.matrices:
                row[W.layer] = math.sqrt(6 / sum(W.shape))
        for row, scale in zip(scales, self.init_scales, strict=True):
            row[: len(scale) if isinstance(scale, tuple) else depth] = scale
        limits = glorot.take(self["architecture"], 0) * scales.take(self["init_scale"], 0)
        return limits.astype(np.float32)

    def planned_steps(self) -> Floats[MEMBERS]:
        """Return the number of steps in each member's whole schedule."""
        return (self["last_epoch"] - self["first_epoch"]) * self["batches"].astype(float)

    def steps_left(self, progress: Records[MEMBERS], until: str = "pause_epoch") -> Ints[MEMBERS]:
        epochs = np.maximum(self[until].astype(np.int64) - progress["epoch"], 0)
        return np.maximum(epochs * self["batches"] - progress["batch"], 0)


def patience_epochs(patience: int | Literal["auto"] | None) -> int:
    """Return the patience in epochs, which is 0 without early stopping."""
    return AUTO_PATIENCE if patience == "auto" else patience or 0


def has_targets(roster: Roster, data: Dataset, part: int) -> Mask[MEMBERS]:
    """Return whether each member has a target with some weight in this part of its split."""
    usable, members = data.usable(part), roster.members
    by_member = usable.reshape(len(usable), roster.schema.target_groups, -1).max(axis=2)
    return by_member[members["split"], members["target"]]


def _mean_weights(roster: Roster, data: Dataset) -> Floats[MEMBERS]:
    """Average the nonzero weights of each member's training targets. A custom loss counts rows."""
    if data.table.weight is None:
        return np.ones(1)
    sums, split = totals(data, TRAIN), roster.members["split"]
    if roster.schema.per_target:
        at = split, roster.members["target"]
        weight, count = sums.weight[at], sums.weighted[at]
    else:
        by_row = roster.field("loss", callable)
        weight = np.where(by_row, sums.row_weight[split, 0], sums.weight.sum(axis=1)[split])
        count = np.where(by_row, sums.weighted_rows[split, 0], sums.weighted.sum(axis=1)[split])
    return np.where(count > 0, weight / np.maximum(count, 1), 1)


def _keep_used(items: Sequence[T], codes: Ints[MEMBERS]) -> list[T]:
    """Return the items that `codes` refer to, and renumber the codes in place."""
    if len(items) == 1:
        return list(items)
    used, codes[:] = np.unique(codes, return_inverse=True)
    return [items[i] for i in used]
