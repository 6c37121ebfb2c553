"""Decides, without JAX, which members share a compiled program and what that depends on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._data.read.inputs import MEAN, RAMP, ROBUST, VALUE
from vmapnets._engines.contract import Device
from vmapnets._engines.stacked import costs
from vmapnets._engines.stacked.costs import NetworkSize
from vmapnets._model.architecture import Architecture
from vmapnets._state.recipes import Recipes
from vmapnets._util.arrays import INPUTS, KINDS, MEMBERS, Floats, Ints, N, Values
from vmapnets._util.grouping import bucket, combinations, distinct, groups

_LANEWISE_SIZE, _LANEWISE_BATCH, _LANEWISE_MEMBERS = 64, 16, 32


class ProgramSpec(NamedTuple):
    """What the members of a stack have in common. A feature that none of them uses is left out."""

    architecture: Architecture  # padded to the widest member
    batch: int  # at least the largest batch size
    lanewise: bool  # whether the member axis is last, as `network.py` explains
    padded: bool
    shuffled: bool
    dropout: bool  # whether each training row has a random key, as it has for any custom Network
    clipped: bool
    scheduled: bool  # whether a schedule or a warm-up changes the learning rate
    bootstrap: bool
    weighted: bool
    validates: bool
    patient: bool  # whether any member stops early, and so keeps its best weights
    x_direct: bool  # whether every member reads all columns of X in order, as plain numbers
    y_direct: bool  # whether every member reads all columns of y
    encodings: tuple[int, ...]  # those of ROBUST, RAMP and MEAN that some member reads
    traced: tuple[str, ...] = ()  # digests of the custom functions, whose globals may change


def stacks(
    recipes: Recipes, data: Dataset, device: Device
) -> Iterator[tuple[ProgramSpec, Ints[MEMBERS]]]:
    """Group the members by what cannot be padded, then split each group while that pays."""
    families = distinct([_family(architecture) for architecture in recipes.architectures])[1]
    planned = recipes.planned_steps()
    for group in groups(families[recipes["architecture"]]):
        family, steps = recipes.take(group), planned[group]
        first, kinds = combinations(family["architecture"], family["batch_size"], family["batches"])
        longest = np.zeros(len(first))
        np.maximum.at(longest, kinds, steps)
        widths = family.by_architecture(lambda architecture: architecture.widths)[first]
        extents = np.column_stack([widths, family["batch_size"][first], longest])
        loads = np.column_stack([np.bincount(kinds), np.bincount(kinds, steps)])
        for part in _partition(family.architectures[0], extents, loads, device):
            members = np.flatnonzero(np.bincount(part, minlength=len(first))[kinds])
            members = members[np.argsort(-steps[members], kind="stable")]
            stack = family if len(members) == len(family) else family.take(members)
            yield _spec(stack, extents[part], data, device), group[members]


def _family(architecture: Architecture) -> Architecture:
    """Erase the widths that can be padded. A custom optimizer or Network may depend on them."""
    if callable(architecture.optimizer) or not architecture.is_dense:
        return architecture
    return architecture.changed(widths=(len(architecture.widths), architecture.outputs))


def _partition(
    example: Architecture, extents: Floats[KINDS, N], loads: Values[KINDS, N], device: Device
) -> list[Ints[KINDS]]:
    """Cut the kinds of member into parts, for as long as a cut saves more than a compile costs.

    `extents` has each kind's widths, batch size and most steps. `loads` has its number of members
    and the sum of their steps.
    """

    def prefix_costs(order: Ints[KINDS]) -> Floats[KINDS]:
        top, load = np.maximum.accumulate(extents[order]), np.cumsum(loads[order], axis=0)
        size = NetworkSize.of_widths(top[:, :-2]) if example.is_dense else NetworkSize.of(example)
        step = costs.member_step(device, size, top[:, -2])
        if device.is_gpu:  # Every member is carried along until the last one ends.
            return top[:, -1] * (costs.latency(device, size) + load[:, 0] * step)
        return load[:, 1] * step

    done: list[Ints[KINDS]] = []
    todo = [np.arange(len(extents))]
    while todo:
        part = todo.pop()
        best, halves = costs.compile_seconds(device), None
        for axis in range(extents.shape[1] if len(part) > 1 else 0):
            order = part[np.argsort(extents[part, axis], kind="stable")]
            below, above = prefix_costs(order), prefix_costs(order[::-1])[::-1]
            saved = below[-1] - below[:-1] - above[1:]
            if saved.max() > best:
                best, halves = saved.max(), np.split(order, [saved.argmax() + 1])
        if halves:
            todo += halves
        else:
            done.append(part)
    return done


def _spec(
    recipes: Recipes, extents: Floats[KINDS, N], data: Dataset, device: Device
) -> ProgramSpec:
    *widths, batch, _ = extents.max(axis=0).astype(int).tolist()
    architecture = recipes.architectures[0].changed(widths=tuple(widths))
    batch = bucket(batch + batch % 2)
    is_narrow = architecture.size <= _LANEWISE_SIZE and batch <= _LANEWISE_BATCH
    shuffled = bool((recipes["batches"] > 1).any())
    # On a GPU, transposing each batch to put its members last takes more launches than it saves.
    fills_lanes = len(recipes) >= _LANEWISE_MEMBERS and not (device.is_gpu and shuffled)
    levels = data.inputs.level[np.concatenate(recipes.selections)]
    return ProgramSpec(
        architecture,
        batch,
        lanewise=is_narrow and fills_lanes and not architecture.functions,
        padded=bool((extents[:, :-2] != widths).any()),
        shuffled=shuffled,
        dropout=bool(recipes["drop_below"].any() or not architecture.is_dense),
        clipped=bool(np.isfinite(recipes["clip"]).any()),
        scheduled=bool(recipes["schedule"].any() or recipes["warmup"].any()),
        bootstrap=bool(recipes["bootstrap"].any()),
        weighted=data.table.weight is not None,
        validates=bool(recipes["val_rows"].any()),
        patient=bool(recipes["patience"].any()),
        x_direct=all(_is_every_column(selection, data) for selection in recipes.selections),
        y_direct=architecture.targets == data.table.y.shape[1],
        encodings=tuple(kind for kind in (ROBUST, RAMP, MEAN) if kind in levels),
    )


def _is_every_column(selection: Ints[INPUTS], data: Dataset) -> bool:
    in_order = np.array_equal(data.inputs.source[selection], np.arange(data.table.x.shape[1]))
    return in_order and bool((data.inputs.level[selection] == VALUE).all())
