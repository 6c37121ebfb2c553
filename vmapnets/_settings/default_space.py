"""What the scikit-learn estimators search over when they are given no MLPs."""

from vmapnets._rules.activations import ActivationName
from vmapnets._settings.mlp import MLP

# A greedy ensemble gains more from unlike candidates than from many. These run from heavily
# regularised, for noisy data, to nearly interpolating, for clean data. They were chosen on the
# tuning half of bench/quality.py.
_CANDIDATES: tuple[tuple[tuple[int, ...], ActivationName, float, float, float, int], ...] = (
    # hidden, activation, lr, weight decay, dropout, epochs at 1000 rows
    ((), "relu", 0.02, 0.1, 0.0, 40),
    ((64, 64), "relu", 0.003, 0.1, 0.0, 10),
    ((64, 64), "gelu", 0.003, 0.1, 0.2, 30),
    ((128,), "relu", 0.01, 1.0, 0.3, 30),
    ((64,), "tanh", 0.01, 0.3, 0.0, 100),
    ((64, 64), "relu", 0.01, 0.5, 0.0, 100),
    ((64, 64), "sigmoid", 0.05, 0.01, 0.05, 300),
    ((64, 64), "tanh", 0.02, 0.03, 0.1, 400),
    ((64, 64), "relu", 0.01, 0.05, 0.0, 400),
    ((64, 64, 64), "relu", 0.005, 0.1, 0.05, 300),
    ((128, 128), "relu", 0.01, 0.03, 0.03, 300),
)


def default_space(rows: int, inputs: int) -> list[MLP]:
    """Work grows as the data's size to the power 0.7. No clock is read, so that a fit repeats.

    Each follows a cosine to its end rather than stopping early: the folds then choose how long
    to train, and no rows are spent on validation.
    """
    # The later layers cost about as much as 100 inputs, so a row with few counts as one.
    size = rows * max(1, (100 + inputs) / 150)
    length = (1000 / max(size, 100)) ** 0.3
    # Larger batches keep the count of steps, and so the pull of weight decay, much the same.
    batch_size = 32 if rows < 2000 else 64 if rows < 6000 else 128
    return [
        MLP(
            hidden=hidden,
            activation=activation,
            dropout=dropout,
            lr=lr,
            schedule="cosine",
            betas=(0.9, 0.99),
            weight_decay=weight_decay,
            batch_size=batch_size,
            epochs=max(1, round(epochs * length)),
            patience=None,
            seed=seed,
        )
        for seed, (hidden, activation, lr, weight_decay, dropout, epochs) in enumerate(_CANDIDATES)
    ]
