"""Implements `to_onnx`, whose graph takes raw columns and gives what `predict` does."""

import os
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

try:  # This comes before `onnx_graph`, which imports onnx too.
    from onnx import ValueInfoProto, helper
except ImportError as error:
    raise ImportError("to_onnx needs onnx: pip install onnx (the extra `onnx`).") from error

from vmapnets._data.read.labels import objects
from vmapnets._data.read.targets import Targets
from vmapnets._io.export import require_whole
from vmapnets._io.export.onnx_graph import Onnx, Tensor, apply, element_type, written
from vmapnets._model.architecture import CustomArchitecture
from vmapnets._model.encoder import Matrix
from vmapnets._model.fitted import FittedModel
from vmapnets._model.head import Prediction
from vmapnets._model.intervals import Widening, checked_level, require_enough_rows
from vmapnets._model.prediction import mean_prediction, stacks_of
from vmapnets._model.roster import Roster
from vmapnets._util import atomic
from vmapnets._util.arrays import LEVELS, Floats, Values
from vmapnets._util.checks import size_text

_OPSETS, _IR_VERSION = {"": 17, "ai.onnx.ml": 2}, 8
_MOST_BYTES = 2**31 - 2**26  # This limits the weights, since a file has 2 GiB at most.
# Text has no missing value in ONNX. The runtime turns those of Python into the last four of these.
_MISSING_TEXTS = ("", "nan", "None", "<NA>", "NaT")
_xp = Onnx()


class _Port(NamedTuple):
    """An input or an output of the graph."""

    tensor: Tensor
    shape: tuple[int, ...] = ()  # the shape of one row


def write(model: FittedModel, path: str | os.PathLike[str], level: float | None) -> None:
    require_whole(model, "to_onnx(path)")
    roster = model.roster
    for architecture in roster.architectures:
        if isinstance(architecture, CustomArchitecture):
            raise ValueError(
                f"to_onnx exports MLPs only, and {architecture.network.name!r} is a custom "
                "Network. Use to_jax()."
            )
        if architecture.loss.predict:
            raise ValueError(
                f"to_onnx cannot export the predict of {architecture.loss.function!r}, which is "
                "JAX code. Use to_jax(), or train with a vn.Loss that has no predict."
            )
    if (size := 4 * int(roster.sizes().sum())) > _MOST_BYTES:
        raise ValueError(
            f"An ONNX file holds under 2 GiB, and these weights take {size_text(size)}. "
            "Export fewer networks."
        )
    inputs, matrix = _inputs(roster)
    outputs = {}
    found = _prediction(model, Matrix(matrix))
    for name, port in _outputs(model, found, level).items():
        while name in inputs:
            name += "_"
        outputs[name] = port
    tensors = ({name: port.tensor for name, port in ports.items()} for ports in (inputs, outputs))
    nodes, constants = written(*tensors)
    graph = helper.make_graph(nodes, "vmapnets", _declared(inputs), _declared(outputs), constants)
    opsets = [helper.make_opsetid(*opset) for opset in _OPSETS.items()]
    proto = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    proto.producer_name = "vmapnets"
    with atomic.replacing(path) as file:
        file.write(proto.SerializeToString())


def _prediction(model: FittedModel, matrix: Matrix) -> Prediction:
    """Predict all the targets, one after another."""
    roster, members, found = model.roster, model.counted(), []
    with_std = any(loss.noise for loss in roster.losses)
    for target in range(roster.schema.target_groups):
        own = members[roster.members["target"][members] == target]
        stacks = list(stacks_of(roster, model.weights, own))
        found.append(mean_prediction(model, stacks, matrix, _xp, with_std))
    fields = zip(*found, strict=True)
    return Prediction(
        *(None if own[0] is None else _xp.concatenate(own, axis=-1) for own in fields)
    )


def _declared(ports: dict[str, _Port]) -> list[ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, element_type(tensor.dtype), ["rows", *shape])
        for name, (tensor, shape) in ports.items()
    ]


def _inputs(roster: Roster) -> tuple[dict[str, _Port], Tensor]:
    """Return the graph's inputs, and the matrix that `encode` would make of them."""
    inputs = roster.schema.inputs
    if inputs.names is None and all(levels is None for levels in inputs.levels):
        return {"X": _Port(matrix := Tensor(np.float64), (inputs.width,))}, matrix
    used, ports, columns = np.unique(inputs.source[roster.inputs_used()]), {}, []
    for j in used:
        name, levels = f"x{j}" if inputs.names is None else _text(inputs.names[j]), inputs.levels[j]
        if not name or name in ports:
            raise ValueError(f"ONNX needs a different name for each column of X; got {name!r}.")
        given = Tensor(np.float64 if levels is None or _are_numbers(levels) else object)
        column = given if levels is None else _codes(given, levels, name)
        ports[name] = _Port(given)
        columns.append(column.reshape(-1, 1))
    matrix = _xp.concatenate(columns, axis=1)
    if len(used) < inputs.width:  # Any column can stand in for one that no network reads.
        indices = np.minimum(np.searchsorted(used, np.arange(inputs.width)), len(used) - 1)
        matrix = _xp.take(matrix, indices, axis=1)
    return ports, matrix


def _are_numbers(labels: Values[LEVELS]) -> bool:
    """Return whether all the labels are numbers that float64 holds exactly."""
    is_time = isinstance(labels[0], np.datetime64 | np.timedelta64)  # These may pass for integers.
    return not is_time and all(isinstance(x, Real) and float(x) == x for x in labels.tolist())


def _codes(given: Tensor, levels: Values[LEVELS], name: str) -> Tensor:
    """Number each row's level: one past the last for a new level, and NaN for a missing value."""
    if given.dtype is not object:
        return _xp.where(_xp.isnan(given), given, _searched(given, levels.astype(np.float64)))
    known = {_text(level): float(code) for code, level in enumerate(levels)}
    if len(known) < len(levels):
        raise ValueError(f"ONNX takes the column {name!r} as text, in which two levels are alike.")
    if levels.dtype.kind in "mM":  # pandas writes times in two more ways.
        for texts in (map(str, pd.Index(levels)), pd.Index(levels).astype(str)):
            known |= {text: float(code) for code, text in enumerate(texts)}
    known = dict.fromkeys(_MISSING_TEXTS, np.nan) | known
    table = {"keys_strings": list(known), "values_floats": list(known.values())}
    attributes = table | {"default_float": float(len(levels))}
    return Tensor(np.float32, "ai.onnx.ml.LabelEncoder", [given], attributes).astype(np.float64)


def _searched(given: Tensor, levels: Floats[LEVELS]) -> Tensor:
    """Find the levels by bisection, since ONNX's own lookup takes no doubles in this opset."""
    order, steps = np.argsort(levels), len(levels).bit_length()
    table = np.r_[levels[order], np.full(2**steps - len(levels), np.inf)]
    below: Any = np.zeros(1, np.int64)  # the number of levels that are known to be lower
    for step in (2**power for power in reversed(range(steps))):
        last = below + np.int64(step - 1)
        is_lower = apply("Less", _xp.take(table, last, axis=0), given)
        below = apply("Add", apply("Mul", is_lower.astype(np.int64), step), below)
    codes = np.r_[order, len(levels)].astype(np.float64)
    is_level = apply("Equal", _xp.take(table, below, axis=0), given)
    return _xp.where(is_level, _xp.take(codes, below, axis=0), len(levels))


def _text(label: object) -> str:
    """Bytes count as the text that they spell, as they do in `predict`."""
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)


def _outputs(model: FittedModel, found: Prediction, level: float | None) -> dict[str, _Port]:
    """Return the graph's outputs, in the shapes that the predicting methods give."""
    roster, targets = model.roster, model.roster.schema.targets
    bounds = {} if level is None else _bounds(model, found, checked_level(level))
    if roster.other_shape is not None:
        return {"prediction": _Port(found.values, roster.other_shape)}

    def by_target(tensor: Tensor, *more: int) -> _Port:
        if targets.flat:
            return _Port(_xp.take(tensor, 0, axis=1), more)
        return _Port(tensor, (targets.width, *more))

    if targets.task != "regression":
        labels = by_target(_labels(targets, found.values))
        return {"prediction": labels, "probabilities": _Port(found.values, (targets.result_width,))}
    ports = {"prediction": by_target(found.values)}
    if levels := roster.losses[0].levels:
        ports["quantiles"] = by_target(found.quantiles.transpose(0, 2, 1), len(levels))
    if found.std is not None:
        ports["std"] = by_target(found.std)
    return ports | {name: by_target(bound) for name, bound in bounds.items()}


def _bounds(model: FittedModel, found: Prediction, level: float) -> dict[str, Tensor]:
    widening = Widening.of(model, level, only_key := np.zeros(1, int))
    require_enough_rows(model, level, only_key, np.isnan(widening.residual))
    return dict(zip(("low", "high"), widening.bounds(found, _xp), strict=True))


def _labels(targets: Targets, shares: Tensor) -> Tensor:
    """Return (rows, targets) of booleans, integers or floats if all classes are, or else text."""
    if targets.task == "classification":
        indices = _xp.argmax(shares, axis=1).reshape(-1, 1)
    else:
        is_second = apply("Greater", shares, 0.5).astype(np.int64)
        indices = apply("Add", is_second, 2 * np.arange(targets.width))
    labels = [label for levels in targets.levels for label in levels]
    return _xp.take(_as_one_type(labels), indices, axis=0)


def _as_one_type(labels: list[Any]) -> Values[LEVELS]:
    """Return the labels in the first type that holds them all exactly, or else as text."""
    if all(isinstance(label, bool | np.bool_) for label in labels):
        return np.array(labels, bool)
    if all(isinstance(n, Integral) and not isinstance(n, np.timedelta64) for n in labels):
        numbers = list(map(int, labels))
        for limits in (np.iinfo(np.int64), np.iinfo(np.uint64)):
            if limits.min <= min(numbers) and max(numbers) <= limits.max:
                return np.array(numbers, limits.dtype)
    elif _are_numbers(objects(labels)):
        return np.array(labels, np.float64)
    return objects(list(map(_text, labels)))
