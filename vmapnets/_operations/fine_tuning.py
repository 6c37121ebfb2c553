"""Starts members from a pretrained network, which `init` gives, and not from random weights."""

from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np

from vmapnets._data.encode import unions
from vmapnets._data.encode.scaling import Rescaled, take_scaling
from vmapnets._data.encode.target_means import NO_INNER_FOLD, Means
from vmapnets._data.read.inputs import MEAN
from vmapnets._data.splits import Splits
from vmapnets._model.architecture import CustomArchitecture, sized_loss
from vmapnets._model.custom.identity import for_predicting, may_match, traced
from vmapnets._model.fitted import FittedModel
from vmapnets._model.roster import Roster, extras_of
from vmapnets._model.vectors import Vectors
from vmapnets._operations import pipeline
from vmapnets._operations.pipeline import ReadData, reset_unused_weights
from vmapnets._rules.losses import TaskName
from vmapnets._rules.stopping import NO_DATA
from vmapnets._settings.losses import task_of_losses
from vmapnets._settings.mlp import MLP
from vmapnets._settings.mlp_table import Settings
from vmapnets._settings.options import DataArguments
from vmapnets._state.state import State
from vmapnets._util import checks
from vmapnets._util.arrays import SPLITS, Mask

# These fields give the weights their meaning.
_SHAPE = ["hidden", "activation", "loss", "inputs", "numbers", "bins", "categories", "network"]


def as_pretrained(net: FittedModel) -> FittedModel:
    """Drop the columns and encodings that only the other members of the Net's study read."""
    if not net.weights.lengths[0]:
        raise ValueError("init has no weights: it diverged, or had no rows to train on.")
    roster, schema = net.roster, net.roster.schema
    extras = extras_of(roster.settings, schema)
    inputs = unions.narrowed(schema.inputs, roster.inputs_used(), extras)
    scaling = unions.rescaled(roster.scaling, schema.inputs, inputs, schema.targets)
    roster = replace(roster, schema=replace(schema, inputs=inputs), scaling=scaling)
    return replace(net, roster=for_predicting(roster))


def with_names(pretrained: FittedModel, given: DataArguments) -> FittedModel:
    roster = pretrained.roster
    named = replace(roster, schema=pipeline.with_names(roster.schema, given))
    return replace(pretrained, roster=named)


def suited(
    settings: Settings, pretrained: FittedModel, task: TaskName | Literal["auto"], per_target: bool
) -> Settings:
    """Give the pretrained columns to MLPs that name none, and refuse MLPs of another shape."""
    schema, model = pretrained.roster.schema, pretrained.roster.settings.mlp(0)
    checks.choice("task", task, ["auto", *get_args(TaskName)])
    if task not in ("auto", schema.targets.task):
        raise ValueError(f"init is for task={schema.targets.task!r}; got task={task!r}.")
    if per_target and schema.targets.width > 1:
        raise ValueError(
            f"init predicts {schema.targets.width} targets, and with per_target a network predicts "
            "one. Leave out per_target."
        )
    task_of_losses(settings.values["loss"], schema.targets.task)
    settings = settings.converted("inputs", lambda inputs: inputs or model.inputs)
    shape = _shape(model, pretrained)
    for row in settings.combinations(_SHAPE)[0]:
        own = _shape(mlp := settings.mlp(row), pretrained)
        if names := [name for name in _SHAPE if own[name] != shape[name]]:
            expected, got = (_describe(each, names, pretrained) for each in (model, mlp))
            raise ValueError(
                f"Each MLP must have the shape of init, which is {expected}; got {got}. "
                "Make them with dataclasses.replace(init.mlp, lr=...)."
            )
    return settings


def _shape(mlp: MLP, pretrained: FittedModel) -> dict[str, object]:
    """Return each field of `_SHAPE`, reduced to what matters to the weights."""
    schema = pretrained.roster.schema
    loss = sized_loss(mlp.loss, schema)
    return {name: getattr(mlp, name) for name in _SHAPE} | {
        "activation": mlp.activation if mlp.hidden else None,
        "loss": (
            loss.copies,
            loss.link,
            loss.copies > 1 and loss.kind,
            loss.own and loss.own.outputs,
        ),
        "inputs": schema.inputs.columns(tuple(mlp.inputs) if mlp.inputs else None).tolist(),
        "bins": mlp.bins if mlp.numbers == "bins" else None,
        "network": mlp.network
        and (_array_shapes(mlp, pretrained), _predicts_alike(mlp, pretrained)),
    }


def _in_its_place(mlp: MLP, pretrained: FittedModel) -> CustomArchitecture:
    """Return the MLP's Network with the inputs and outputs of the pretrained one."""
    theirs: Any = pretrained.roster.architecture_of(0)
    return CustomArchitecture((theirs.inputs, theirs.outputs), mlp.network, theirs.loss, "adam")  # type: ignore[arg-type]


def _array_shapes(mlp: MLP, pretrained: FittedModel) -> list[tuple[int, ...]]:
    return [block.shape for block in _in_its_place(mlp, pretrained).blocks]


def _predicts_alike(mlp: MLP, pretrained: FittedModel) -> bool:
    """Return whether the MLP's Network computes what the pretrained one does, but for dropout."""
    theirs = pretrained.roster.architecture_of(0)
    if theirs.is_dense:
        return False
    both = _in_its_place(mlp, pretrained), theirs
    return may_match(*(traced(each, "network").digests[-1] for each in both))


def _describe(mlp: MLP, names: list[str], pretrained: FittedModel) -> str:
    fields = ", ".join(f"{name}={getattr(mlp, name)!r}" for name in names)
    if mlp.network and "network" in names:
        other = "" if _predicts_alike(mlp, pretrained) else " other outputs and"
        return f"{mlp.network!r}, with{other} arrays of the shapes {_array_shapes(mlp, pretrained)}"
    has_other_inputs = not set(names) <= {"hidden", "activation", "loss", "network"}
    if mlp.network or has_other_inputs:
        return f"a network with {fields}"
    schema = pretrained.roster.schema
    inputs, *_, classes = pretrained.roster.architectures[0].widths
    outputs = sized_loss(mlp.loss, schema).outputs(schema.targets.width, classes)
    widths = inputs, *mlp.hidden, outputs
    return f"{'-'.join(map(str, widths))} with {fields}"


def inherited_scaling(
    pretrained: FittedModel,
    read: ReadData,
    splits: Splits,
    is_robust: Mask[SPLITS],
    standardize: bool,
) -> Rescaled:
    scaling = take_scaling(pretrained.roster.scaling, np.zeros(len(splits), np.intp))
    # The pretrained inner folds were made of other training rows, and mean nothing among these.
    scaling.level_means[..., :NO_INNER_FOLD] = scaling.level_means[..., NO_INNER_FOLD:]
    means = Means(scaling.level_means, scaling.level_units)
    return pipeline.scale_as(read, splits, is_robust, standardize, scaling, means)


def give_weights(pretrained: FittedModel, roster: Roster, state: State, rescaled: Rescaled) -> None:
    """Give the pretrained weights to the members in `state` that have rows to train on."""
    has_means = (roster.schema.inputs.level[roster.inputs_used()] == MEAN).any()
    if has_means and any(roster.settings.values["epochs"]):
        checks.warn(  # A Net keeps no record of its rows, so only the user knows.
            "The members read the target means of init. If it was trained on these rows, each row "
            "sees its own target, and they will overfit. Fine-tune on other rows, or start from a "
            "network with categories='one_hot'."
        )
    lengths = pretrained.weights.lengths * (state.status != NO_DATA)
    shared = Vectors.within(pretrained.weights[0], np.zeros_like(lengths), lengths)
    state.weights.put(np.arange(len(state)), shared)
    reset_unused_weights(roster, state, rescaled)
