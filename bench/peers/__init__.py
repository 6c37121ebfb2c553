"""Other ways of training many networks, each in a module of its own so that imports stay apart.

A peer's `prepare(workload, device)` returns a `Run`. Calling it initialises the networks, moves
the data, trains, fetches the weights as NumPy arrays, and returns the mean over members of the
last epoch's mean training MSE. The first call compiles; later calls are warm.
"""

from collections.abc import Callable
from typing import Literal

Device = Literal["cpu", "gpu"]
Run = Callable[[], float]
