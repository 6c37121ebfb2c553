"""What the raw outputs of a network mean. The last axis is that of outputs."""

from typing import Any

import numpy as np


def predictions(outputs: np.ndarray, loss: Any, mean: Any, scale: Any) -> np.ndarray:
    """Float64 values in the user's units, or probabilities."""
    if loss == "cross_entropy":
        shares = np.exp(outputs - outputs.max(axis=-1, keepdims=True), dtype=np.float64)
        return shares / shares.sum(axis=-1, keepdims=True)
    if loss == "binary_cross_entropy":
        return np.exp(-np.logaddexp(0.0, -outputs, dtype=np.float64))
    return (
        outputs[..., : outputs.shape[-1] // 2] if loss == "gaussian" else outputs
    ) * scale + mean


def variance(raw: np.ndarray) -> np.ndarray:
    """From the second half of a Gaussian network's outputs, in standardised units."""
    return np.logaddexp(np.float32(0), raw) + np.float32(1e-6)
