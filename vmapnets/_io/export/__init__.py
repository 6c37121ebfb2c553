"""Exports a fitted model as a JAX function or as an ONNX file. Both run `_model/prediction.py`."""

import numpy as np

from vmapnets._model.fitted import FittedModel
from vmapnets._model.head import Prediction
from vmapnets._model.prediction import Matrix, mean_prediction, stacks_of
from vmapnets._rules.language import Xp


def require_whole(model: FittedModel, method: str) -> None:
    """Refuse a model that has keys or lacks a network, which an export cannot express."""
    roster, schema = model.roster, model.roster.schema
    if schema.keys is not None:
        raise ValueError(
            f"This ensemble has networks for each key. Export one key's: ensemble[key].{method}."
        )
    if not model.weights.lengths.all():
        raise ValueError("This network has no weights: it diverged, or had no rows to train on.")
    if len(np.unique(roster.members["target"])) < schema.target_groups:
        raise ValueError("Some target has no network in this ensemble. Export its nets instead.")


def whole_prediction(
    model: FittedModel, matrix: Matrix, xp: Xp, with_std: bool = False
) -> Prediction:
    """Predict all the targets of a model without keys, on all rows at once."""
    roster, found = model.roster, []
    for target in range(roster.schema.target_groups):
        members = np.flatnonzero(roster.members["target"] == target)
        stacks = list(stacks_of(roster, model.weights, members))
        found.append(mean_prediction(model, stacks, matrix, xp, with_std))
    fields = zip(*found, strict=True)
    return Prediction(*(None if own[0] is None else xp.concatenate(own, axis=-1) for own in fields))
