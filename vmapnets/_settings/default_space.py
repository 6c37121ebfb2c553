"""Defines the MLPs that the scikit-learn estimators search over when they are given none."""

from dataclasses import replace
from typing import NamedTuple

from vmapnets._rules.activations import ActivationName
from vmapnets._settings.mlp import MLP, CategoriesName, OptimizerName

_MOST_RAMPS = 2048  # inputs from bins. A wide table gets fewer bins, down to two for a column.
_MOST_MEANS = 2**24  # target means, which take 64 MB for each fold


class InputWidths(NamedTuple):
    """The numbers of inputs that X makes under each encoding."""

    numbers: int  # one for each numeric column
    one_hot: int  # from all the other columns, under `categories="one_hot"`
    target: int  # the same under `categories="target"`
    means: int  # the target means that each fold keeps under `categories="target"`


class _Candidate(NamedTuple):
    hidden: tuple[int, ...]
    activation: ActivationName
    optimizer: OptimizerName
    lr: float
    weight_decay: float
    dropout: float
    bins: int | None  # None for robust numbers
    categories: CategoriesName
    batch_size: int  # at 1000 rows
    epochs: int  # at 1000 rows


# A greedy ensemble gains more from diverse candidates than from many. These were chosen together on
# the tuning half of bench/datasets. None uses standard scaling, which one outlier can distort.
# Under "adam" the weight decay is an L2 penalty, which is why it is so much smaller.
# fmt: off
_CANDIDATES = (
    _Candidate((),           "relu", "adamw", 0.02,  0.1,  0.0,  None, "one_hot", 32, 40),
    _Candidate((64, 64),     "gelu", "adamw", 0.01,  0.1,  0.2,  None, "target",  32, 60),
    _Candidate((64, 64),     "tanh", "adamw", 0.02,  0.03, 0.1,  None, "target",  32, 300),
    _Candidate((32, 32, 32), "tanh", "adam",  0.005, 3e-4, 0.0,  2,    "one_hot", 32, 60),
    _Candidate((64, 64),     "gelu", "adamw", 0.01,  0.1,  0.1,  4,    "target",  32, 200),
    _Candidate((64,),        "relu", "adamw", 0.01,  1.0,  0.05, 8,    "one_hot", 32, 100),
    _Candidate((64, 64),     "relu", "adamw", 0.02,  0.1,  0.05, 8,    "target",  64, 150),
    _Candidate((64, 64),     "gelu", "adam",  0.003, 1e-4, 0.0,  16,   "one_hot", 32, 200),
    _Candidate((64, 64),     "relu", "adam",  0.003, 1e-4, 0.0,  32,   "one_hot", 32, 150),
    _Candidate((64, 64),     "relu", "adam",  0.002, 3e-5, 0.0,  48,   "target",  32, 200),
)
# fmt: on


def default_space(rows: int, widths: InputWidths, tries_means: bool = True) -> list[MLP]:
    """Return the candidates, sized for the data. No clock is read, so that a fit is repeatable.

    Each follows a cosine schedule to its end rather than stopping early. The folds then choose how
    long to train, and no rows are spent on validation.
    """
    # Target means do not help if no column has many levels, or if classes are as many as levels.
    means_pay = tries_means and widths.target < widths.one_hot and widths.means <= _MOST_MEANS
    return [_sized(each, rows, widths, means_pay, seed) for seed, each in enumerate(_CANDIDATES)]


def _sized(
    candidate: _Candidate, rows: int, widths: InputWidths, means_pay: bool, seed: int
) -> MLP:
    has_means = candidate.categories == "target" and means_pay
    most_bins = max(2, _MOST_RAMPS // max(widths.numbers, 1))
    bins = min(candidate.bins, most_bins) if candidate.bins else None
    inputs = widths.numbers * (bins or 1) + (widths.target if has_means else widths.one_hot)
    # Larger batches keep the number of steps, and so the effect of weight decay, much the same.
    growth = 1 if rows < 2000 else 2 if rows < 6000 else 4
    mlp = MLP(
        hidden=candidate.hidden,
        activation=candidate.activation,
        dropout=candidate.dropout,
        optimizer=candidate.optimizer,
        lr=candidate.lr,
        schedule="cosine",
        betas=(0.9, 0.99),
        weight_decay=candidate.weight_decay,
        batch_size=candidate.batch_size * growth,
        epochs=max(1, round(candidate.epochs * _epoch_factor(rows, inputs))),
        patience=None,
        numbers="robust",
        categories="target" if has_means else "one_hot",
        seed=seed,
    )
    return replace(mlp, numbers="bins", bins=bins) if bins else mlp


def _epoch_factor(rows: int, inputs: int) -> float:
    """Return the factor on the epochs that makes work grow as the data's size to the power 0.7."""
    # The later layers cost about as much as 100 inputs, so a row of up to 50 inputs counts as one.
    size = rows * max(1, (100 + inputs) / 150)
    return (1000 / max(size, 100)) ** 0.3
