"""The small objects that arguments of `train` take."""

from dataclasses import dataclass

from vmapnets._settings import checks


@dataclass(frozen=True)
class Halving:
    """Successive halving, for `prune=`.

    After `min_epochs`, then `factor` times as many, and so on, only the best `1 / factor` of the
    configurations go on, judged on validation rows within each problem and fold.
    """

    min_epochs: int = 5
    factor: float = 3

    def __post_init__(self) -> None:
        object.__setattr__(self, "min_epochs", checks.integer("min_epochs", self.min_epochs, 1))
        object.__setattr__(self, "factor", checks.number("factor", self.factor))
        if self.factor <= 1:
            raise ValueError(f"factor must be above 1; got {self.factor}.")


@dataclass(frozen=True)
class Last:
    fraction: float


def last(fraction: float) -> Last:
    """For `validation=`: the last `fraction` of each key's and fold's rows, in their order."""
    return Last(checks.number("The fraction in vn.last", fraction, below=1, positive=True))
