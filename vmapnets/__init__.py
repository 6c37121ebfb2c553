"""Train thousands of small MLPs at once, each as it would train alone.

Describe networks with `MLP`, `grid` or `sample`, and pass them to `train`. The `Study` that it
returns ranks them, and gives a `Net` or an `Ensemble` that predicts.
"""

from vmapnets._concat import concat
from vmapnets._ensemble import Ensemble
from vmapnets._load import load
from vmapnets._net import Net
from vmapnets._pickling import publish as _publish
from vmapnets._settings.losses import Loss, Quantiles
from vmapnets._settings.mlp import MLP
from vmapnets._settings.network import Network
from vmapnets._settings.options import ALL, EACH, Halving, last
from vmapnets._settings.spaces import grid, sample
from vmapnets._study import Study
from vmapnets._train import plan, train

__version__ = "0.1.0"

__all__ = [
    "ALL",
    "EACH",
    "MLP",
    "Ensemble",
    "Halving",
    "Loss",
    "Net",
    "Network",
    "Quantiles",
    "Study",
    "concat",
    "grid",
    "last",
    "load",
    "plan",
    "sample",
    "train",
]

_publish(globals())
