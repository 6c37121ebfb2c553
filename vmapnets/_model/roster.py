"""Defines the roster, which lists the MLP, key, target and fold of each member of a study.

It also finds each member's *selection*: the inputs that it reads, given its columns, its encodings
and its training rows. A *problem* is one key and target, and a *split* is one key and fold.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from vmapnets._data.dataset import Schema
from vmapnets._data.encode import encodings, target_means
from vmapnets._data.encode.scaling import Scaling, lacked_flags, take_scaling
from vmapnets._data.read.inputs import MEAN, RAMP, ROBUST, Extra, is_flag
from vmapnets._model.architecture import Architecture, architectures_of
from vmapnets._model.head import Head
from vmapnets._rules.losses import LossSpec
from vmapnets._settings.losses import LossSetting, has_own_outputs
from vmapnets._settings.mlp import CONDITIONS, MLP
from vmapnets._settings.mlp_table import Settings
from vmapnets._util.arrays import INPUTS, KEYS, MEMBERS, MLPS, Ints, Mask, N, Records, Values
from vmapnets._util.checks import some
from vmapnets._util.grouping import combinations, distinct, groups, renumbered, row_patterns

MEMBER = np.dtype(
    [
        ("mlp", "i4"),  # the position in the user's list
        ("config", "i4"),  # MLPs that differ only in their seed share one.
        ("settings", "i4"),  # the row of Settings, which differs from `mlp` under {key: MLP}
        ("key", "i4"),
        ("target", "i4"),  # the first column of y that the member learns
        ("fold", "i4"),
        ("split", "i4"),  # the row of Splits and of Scaling, which may lie in a copy of them
        # This is 0 if the member's settings say how it was trained. After new settings or weights,
        # it tells apart the configurations that have the same settings.
        ("past", "i4"),
        ("seed", "i8"),  # its MLP's seed or, with `independent`, one that is derived from that
    ]
)
Member = int | np.integer
Selections = tuple[list[Ints[INPUTS]], Ints[N]]  # lists of inputs, and which each member or MLP has
_ENCODING = ["numbers", "bins", "categories"]  # the fields of MLP that add inputs


@dataclass(frozen=True)
class Roster:
    """The list of members. Together with their weights, it is all that a prediction needs."""

    schema: Schema
    settings: Settings
    scaling: Scaling
    members: Records[MEMBERS]  # with the type MEMBER

    @classmethod
    def crossed(
        cls, schema: Schema, settings: Settings, scaling: Scaling, folds: int, paired: bool
    ) -> "Roster":
        """Make a member for each MLP, key, target and fold. If `paired`, key k has only MLP k."""
        shape = 1 if paired else len(settings), schema.key_count, schema.target_groups, folds
        mlp, key, target, fold = np.indices(shape, np.int32).reshape(4, -1)
        members = np.zeros(len(mlp), MEMBER)
        members["mlp"], members["key"], members["target"], members["fold"] = mlp, key, target, fold
        members["config"] = 0 if paired else settings.configurations()[mlp]
        members["settings"] = key if paired else mlp
        members["split"] = key * folds + fold
        members["seed"] = settings.column("seed")[members["settings"]]
        return cls(schema, settings, scaling, members)

    def __len__(self) -> int:
        return len(self.members)

    @property
    def architectures(self) -> list[Architecture]:
        """The distinct architectures. Some may belong to MLPs that have no member here."""
        return self._architectures[0]

    @property
    def architecture(self) -> Ints[MEMBERS]:
        """Each member's position in `architectures`."""
        return self._architectures[1]

    @property
    def selections(self) -> list[Ints[INPUTS]]:
        """The lists of inputs that members read."""
        return self._selections[0]

    @property
    def selection(self) -> Ints[MEMBERS]:
        """Each member's position in `selections`."""
        return self._selections[1]

    @property
    def problem(self) -> Ints[MEMBERS]:
        """A number for each member's key and target. Members compete only within a problem."""
        key = self.members["key"].astype(np.int64)
        return key * self.schema.targets.width + self.members["target"]

    @cached_property
    def losses(self) -> list[LossSpec]:
        """The distinct losses of the members."""
        return list(dict.fromkeys(self.architectures[i].loss for i in np.unique(self.architecture)))

    @cached_property
    def loss_settings(self) -> list[LossSetting]:
        """The distinct values that the members have in the field `loss`."""
        return [self.settings.values["loss"][code] for code in np.unique(self.codes("loss"))]

    @cached_property
    def loss(self) -> Ints[MEMBERS]:
        """A number for each member's loss."""
        return distinct([each.loss for each in self.architectures])[1][self.architecture]

    @cached_property
    def other_shape(self) -> tuple[int, ...] | None:
        """The shape of one row's prediction, if a `vn.Loss` makes it differ from that of y."""
        if not any(map(has_own_outputs, self.settings.values["loss"])):
            return None
        return self.losses[0].other_shape if len(self) else self.architectures[0].loss.other_shape

    @property
    def result_width(self) -> int:
        """The number of values or probabilities that are predicted for a row."""
        shape = self.other_shape
        return self.schema.targets.result_width if shape is None else math.prod(shape)

    def result_shape(self, of_a_member: bool = False) -> tuple[int, ...]:
        """Return the shape of those values. Under `per_target` a member has one target's."""
        if self.other_shape is not None:
            return self.other_shape
        targets, parts = self.schema.targets, self.schema.target_groups if of_a_member else 1
        is_flat = targets.task == "regression" and (targets.flat or parts > 1)
        return () if is_flat else (targets.result_width // parts,)

    def decode(self, values: Values) -> Values:
        """Turn values or probabilities into what `predict` returns."""
        if self.other_shape is None:
            return self.schema.targets.decode(values)
        return values.reshape(values.shape[:-1] + self.other_shape)

    def require_predictions_of_y(self, what: str) -> None:
        """Refuse `what` unless every member's predictions have the shape of y."""
        for loss in self.losses:
            if loss.other_shape is not None:
                raise ValueError(
                    f"{what} needs predictions that have the shape of y. For one row, "
                    f"{loss.function!r} predicts the shape {loss.other_shape}, and its y has the "
                    f"shape ({self.schema.member_targets},)."
                )

    def check_losses(self) -> None:
        """Refuse members whose predictions cannot be put side by side."""
        if not any(map(has_own_outputs, self.settings.values["loss"])):
            return
        if self.schema.target_groups > 1:
            self.require_predictions_of_y("per_target")
        of_y = (self.schema.member_targets,)
        shapes = {of_y if (own := each.other_shape) is None else own: each for each in self.losses}
        if len(shapes) > 1:
            each = (
                f"{shape} under {loss.function or 'a built-in loss'}"
                for shape, loss in shapes.items()
            )
            raise ValueError(
                "Losses that are used together must predict the same thing, and a row's prediction "
                f"has the shape {' and '.join(each)}. Give them a predict in common, such as the "
                "mean, or make a call for each and compare their scores()."
            )

    def field(self, name: str, convert: Callable[[Any], object] | None = None) -> Values[MEMBERS]:
        """Return each member's value of a field of `MLP`, as `Settings.column` converts it."""
        return self.settings.column(name, convert)[self.members["settings"]]

    def codes(self, name: str) -> Ints[MEMBERS]:
        """Return each member's position among the distinct values of a field of `MLP`."""
        return self.settings.codes[name][self.members["settings"]]

    def uses(self, name: str) -> Mask[MEMBERS]:
        """Return which members a field of `MLP` counts for. For example, Adam ignores momentum."""
        tests = (self.field(other, test) for field, other, test in CONDITIONS if field == name)
        return np.all([np.ones(len(self), bool), *tests], axis=0)

    def mlp(self, member: Member) -> MLP:
        return self.settings.mlp(self.members["settings"][member])

    def architecture_of(self, member: Member) -> Architecture:
        return self.architectures[self.architecture[member]]

    def columns_of(self, member: Member) -> slice:
        """Return the columns of y that the member learns."""
        first = int(self.members["target"][member])
        return slice(first, first + self.schema.member_targets)

    def result_columns(self, member: Member) -> slice:
        """Return the member's part of the last axis of a prediction, which may be of classes."""
        return self.columns_of(member) if self.schema.target_groups > 1 else slice(None)

    def head(self, members: Member | Ints) -> Head:
        """Return a member's head, or one for an array of members that have the same loss."""
        split = self.members["split"][members]
        if not split.ndim:
            architecture, at = self.architecture_of(members), (split, self.columns_of(members))  # type: ignore[arg-type]
            return Head.of(architecture, self.scaling, *at)
        architecture = self.architecture_of(np.ravel(members)[0])
        return Head.of(architecture, self.scaling, split[..., None, None], self.targets_of(members))

    def targets_of(self, members: Member | Ints) -> Ints:
        """Return the columns of y that the members learn, as (..., 1, targets)."""
        first = self.members["target"][members][..., None, None]
        return first + np.arange(self.schema.member_targets)

    def by_head(self, members: Ints[MEMBERS]) -> list[Ints[MEMBERS]]:
        """Divide members into those that have the same problem and loss."""
        return [members[group] for group in groups(self.problem[members], self.loss[members])]

    def by_architecture(self, value_of: Callable[[Architecture], int]) -> Ints[MEMBERS]:
        return np.array(list(map(value_of, self.architectures)), np.int64)[self.architecture]

    def sizes(self) -> Ints[MEMBERS]:
        """Return the number of weights in each member."""
        return self.by_architecture(lambda architecture: architecture.size)

    def ranking_loss(self) -> LossSpec | None:
        """Return the loss that all members share, if they are to be ranked by it."""
        return loss if (loss := shared_loss(self.losses)) and loss.ranks else None

    def keys(self) -> Values[KEYS] | None:
        """Return the keys that have members, or None without `per`."""
        keys = self.schema.keys
        return None if keys is None else keys[np.unique(self.members["key"])]

    def inputs_used(self) -> Ints[INPUTS]:
        """Return the inputs that any member reads, in the members' order if they all agree."""
        chosen = [self.selections[i] for i in np.unique(self.selection)] or self.selections
        return chosen[0] if len(chosen) == 1 else np.unique(np.concatenate(chosen))

    def named_problems(self, members: Mask[MEMBERS]) -> str:
        """Return words such as " for the keys 'a', 'b'", or "" if there is only one problem."""
        schema, table, parts = self.schema, self.members[members], []
        if schema.keys is not None:
            parts.append(f" for the keys {some(schema.keys[np.unique(table['key'])])}")
        if schema.per_target:
            labels = schema.targets.labels[np.unique(table["target"])]
            parts.append(f" for the targets {some(labels)}")
        return " and".join(parts)

    def take(self, members: Ints[MEMBERS]) -> "Roster":
        return replace(self, members=self.members[members])

    def detach(self, members: Ints[MEMBERS]) -> "Roster":
        """Take these members, and drop the settings, scalings and encodings of the others."""
        taken = self.members[members]
        rows, taken["settings"] = renumbered(taken["settings"])
        splits, taken["split"] = renumbered(taken["split"])
        schema, settings = self.schema, self.settings.take(rows)
        scaling, places = take_scaling(self.scaling, splits), encodings.places(schema.inputs)
        needed = extras_of(settings, schema) if places else []
        if len(extras := [extra for extra in places if extra in needed]) < len(places):
            kept = [np.arange(schema.inputs.plain), *(places[e].reshape(-1) for e in extras)]
            schema = replace(schema, inputs=encodings.extended(schema.inputs, extras))
            scaling = take_scaling(scaling, np.arange(len(splits)), np.concatenate(kept))
            if not any(extra.kind == MEAN for extra in extras):
                no_means = scaling.level_means[:, :0, :0].copy(), scaling.level_units[:, :0].copy()
                scaling = replace(scaling, level_means=no_means[0], level_units=no_means[1])
        return Roster(schema, settings, scaling, taken)

    def without_keys(self) -> "Roster":
        """Return the members of one key as if its rows had been all the data."""
        members = self.members.copy()
        members["key"] = 0
        return replace(self, schema=replace(self.schema, keys=None), members=members)

    @cached_property
    def _selections(self) -> Selections:
        selections, which = widest_selections(self.settings, self.schema)
        found = selections, which[self.members["settings"]]
        found = self._without_lacked_flags(found[1]) if self._lacks_flags else found
        return self._without_empty_bins(*found) if self._has_bins else found

    def _without_lacked_flags(self, widest: Ints[MEMBERS]) -> Selections:
        """Select the inputs anew for each set of flags that some split's networks lack."""
        lacks, members = lacked_flags(self.schema.inputs, self.scaling), self.members
        first, which = combinations(widest, row_patterns(lacks)[1][members["split"]])
        each = zip(members["settings"][first], lacks[members["split"][first]], strict=True)
        return [_selected(self.settings, row, self.schema, own) for row, own in each], which

    def _without_empty_bins(self, full: list[Ints[INPUTS]], selection: Ints[MEMBERS]) -> Selections:
        """Drop the bins that tied training rows leave empty, except for a column's first."""
        inputs, split = self.schema.inputs, self.members["split"]
        is_spare = (inputs.level == RAMP) & (encodings.parts(inputs) > 0)
        narrowed: list[Ints[INPUTS]] = []
        which = np.zeros(len(selection), np.int32)
        for members in groups(selection):
            widest = full[selection[members[0]]]
            first, of_member = combinations(split[members] * is_spare[widest].any())
            scales = self.scaling.x_scale[split[members[first], None], widest]
            examples, pattern = row_patterns(is_read := np.isfinite(scales) | ~is_spare[widest])
            which[members] = len(narrowed) + pattern[of_member]
            narrowed += [widest[is_read[example]] for example in examples]
        return narrowed, which

    @cached_property
    def _architectures(self) -> tuple[list[Architecture], Ints[MEMBERS]]:
        rows = self.members["settings"]
        if self._has_bins or self._lacks_flags:
            inputs = np.array(list(map(len, self.selections)))[self.selection]
            return architectures_of(self.settings, self.schema, rows, inputs)
        architectures, which = widest_architectures(self.settings, self.schema)
        return architectures, which[rows]

    @property
    def _has_bins(self) -> bool:
        return len(self) > 0 and "bins" in self.settings.values["numbers"]

    @cached_property
    def _lacks_flags(self) -> bool:
        inputs = self.schema.inputs
        has_flags = len(self) > 0 and is_flag(inputs.level).any()
        return bool(has_flags and lacked_flags(inputs, self.scaling).any())


def shared_loss(losses: Collection[LossSpec]) -> LossSpec | None:
    """Return the only loss. Several `vn.Loss` count as one, since their values are compared."""
    is_shared = len(losses) == 1 or all(loss.own for loss in losses)
    return next(iter(losses), None) if is_shared else None


def widest_architectures(
    settings: Settings, schema: Schema
) -> tuple[list[Architecture], Ints[MLPS]]:
    """Return the MLPs' architectures with every bin. Tied training rows may leave fewer."""
    selections, which = widest_selections(settings, schema)
    inputs = np.array(list(map(len, selections)))[which]
    return architectures_of(settings, schema, np.arange(len(settings)), inputs)


def _extras(settings: Settings, row: np.integer, schema: Schema) -> list[Extra]:
    numbers, bins, categories = (settings.value(name, row) for name in _ENCODING)
    found = {"standard": [], "robust": [Extra(ROBUST, 1)], "bins": [Extra(RAMP, bins)]}[numbers]
    if categories == "target":
        found.append(target_means.extra_of(schema.targets, schema.per_target))
    return found


def extras_of(settings: Settings, schema: Schema) -> list[Extra]:
    """Return the encodings that these MLPs need besides the plain inputs."""
    rows = settings.combinations(_ENCODING)[0]
    return [extra for row in rows for extra in _extras(settings, row, schema)]


def widest_selections(settings: Settings, schema: Schema) -> Selections:
    """Return the lists of inputs that the MLPs read if no bin is empty, and which each MLP has."""
    first, which = settings.combinations(["inputs", *_ENCODING])
    return [_selected(settings, row, schema) for row in first], which


def _selected(
    settings: Settings, row: np.integer, schema: Schema, lacks: Mask[INPUTS] | None = None
) -> Ints[INPUTS]:
    columns, extras = settings.value("inputs", row), _extras(settings, row, schema)
    return encodings.select(schema.inputs, columns, extras, lacks)
