"""The jobs that every contender is timed on: regression with ReLU and Adam, in float32."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import vmapnets as vn

Hidden = tuple[int, ...]

LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class Workload:
    """Networks to train on one data set; `hidden` holds the widths of each member."""

    name: str
    hidden: tuple[Hidden, ...]
    inputs: int
    outputs: int
    rows: int
    batch: int
    epochs: int
    validation: str | None = None

    def __post_init__(self) -> None:
        # The compiled peers have no short last batch, and would do less work than the others.
        if self.rows % self.batch:
            raise ValueError(f"batch must divide rows, got {self.batch} and {self.rows}")

    @property
    def arguments(self) -> dict[str, Any]:
        """For `vn.train`."""
        return {"validation": self.validation}

    @property
    def is_contested(self) -> bool:
        """The peers do not validate, so with validation they would do other work."""
        return self.validation is None

    @property
    def members(self) -> int:
        """The number of networks."""
        return len(self.hidden)

    @property
    def steps(self) -> int:
        """The number of batches in an epoch."""
        return self.rows // self.batch

    @property
    def shapes(self) -> dict[Hidden, int]:
        """The number of members of each distinct shape."""
        return Counter(self.hidden)

    @property
    def flops(self) -> int:
        """The useful arithmetic of the whole job."""
        return self.rows * self.epochs * sum(map(self.flops_per_row, self.hidden))

    def flops_per_row(self, hidden: Hidden) -> int:
        """Six per weight, but four in the first layer, whose inputs need no gradient."""
        first, *rest = (fan_in * fan_out for fan_in, fan_out in self.layers(hidden))
        return 4 * first + 6 * sum(rest)

    def layers(self, hidden: Hidden) -> list[tuple[int, int]]:
        """The `(fan_in, fan_out)` of each layer of one member."""
        return list(pairwise((self.inputs, *hidden, self.outputs)))

    def data(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """X `(rows, inputs)` and y `(rows, outputs)`, a noisy tanh network's view of X."""
        rng = np.random.default_rng(0)
        X = _standardized(rng.normal(size=(self.rows, self.inputs)))
        features = np.tanh(X @ rng.normal(scale=2 / self.inputs**0.5, size=(self.inputs, 16)))
        signal = _standardized(features @ rng.normal(size=(16, self.outputs)))
        y = _standardized(signal + rng.normal(scale=0.1, size=signal.shape))
        return X.astype(np.float32), y.astype(np.float32)

    def mlps(self) -> list[vn.MLP]:
        """The members as settings for `vn.train`."""
        import vmapnets as vn

        return [
            vn.MLP(
                hidden=hidden,
                optimizer="adam",
                lr=LEARNING_RATE,
                batch_size=self.batch,
                epochs=self.epochs,
                seed=seed,
            )
            for seed, hidden in enumerate(self.hidden)
        ]

    def long(self) -> Workload:
        """With twenty times the epochs, which is nearer to real use."""
        return replace(self, name=f"{self.name}-long", epochs=20 * self.epochs)

    def subset(self, n: int) -> Workload:
        """At most `n` members, spread evenly over the sizes so that their time extrapolates."""
        if n < 1:
            raise ValueError(f"a subset needs at least one member, got {n}")
        if n >= self.members:
            return self
        by_size = sorted(self.hidden, key=self.flops_per_row)
        middles = ((2 * i + 1) * self.members // (2 * n) for i in range(n))
        return replace(self, hidden=tuple(by_size[i] for i in middles))


def _standardized(columns: NDArray[np.float64]) -> NDArray[np.float64]:
    return (columns - columns.mean(axis=0)) / columns.std(axis=0)


def _log_uniform(rng: np.random.Generator, low: int, high: int) -> int:
    return round(low * (high / low) ** rng.random())


def _mixed_shapes() -> tuple[Hidden, ...]:
    rng = np.random.default_rng(0)
    depths = rng.integers(1, 3, size=200, endpoint=True)
    return tuple(tuple(_log_uniform(rng, 8, 128) for _ in range(depth)) for depth in depths)


def _spread_shapes() -> tuple[Hidden, ...]:
    rng = np.random.default_rng(0)
    depths = rng.integers(2, 4, size=500, endpoint=True)
    return tuple((_log_uniform(rng, 30, 600),) * int(depth) for depth in depths)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("micro", ((2, 2),) * 1000, inputs=5, outputs=1, rows=10, batch=10, epochs=1000),
        Workload("tiny", ((16, 16),) * 1000, inputs=8, outputs=1, rows=1024, batch=32, epochs=10),
        Workload("small", ((32, 32),) * 1000, inputs=16, outputs=1, rows=2048, batch=64, epochs=5),
        Workload(
            "medium", ((128, 128),) * 64, inputs=64, outputs=10, rows=4096, batch=128, epochs=5
        ),
        Workload(
            "large", ((512, 512, 512),) * 4, inputs=64, outputs=10, rows=4096, batch=256, epochs=3
        ),
        Workload("mixed", _mixed_shapes(), inputs=16, outputs=1, rows=2048, batch=64, epochs=20),
        # Next to no training: what a call itself costs.
        Workload(
            "call",
            ((12, 9),) * 1000,
            inputs=7,
            outputs=1,
            rows=64,
            batch=64,
            epochs=1,
            validation="auto",
        ),
    )
}

LONG = {
    workload.name: workload
    for workload in (
        WORKLOADS[name].long() for name in ("tiny", "micro", "small", "medium", "large")
    )
}

# Apart from the others because it is sized for a GPU.
SPREAD = Workload("spread", _spread_shapes(), inputs=32, outputs=1, rows=4096, batch=128, epochs=3)
