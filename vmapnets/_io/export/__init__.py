"""Exports a fitted model as a JAX function, an ONNX file or a scikit-learn estimator."""

import numpy as np

from vmapnets._model.fitted import FittedModel


def require_whole(model: FittedModel, method: str) -> None:
    """Refuse a model that has keys or lacks a network, whose mean an export cannot express."""
    roster, schema = model.roster, model.roster.schema
    if schema.keys is not None:
        raise ValueError(
            f"This ensemble has networks for each key. Export one key's: ensemble[key].{method}."
        )
    if not model.weights.lengths.all():
        raise ValueError("This network has no weights: it diverged, or had no rows to train on.")
    if len(np.unique(roster.members["target"])) < schema.target_groups:
        raise ValueError("Some target has no network in this ensemble. Export its nets instead.")
