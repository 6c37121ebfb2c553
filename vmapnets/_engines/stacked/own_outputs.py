"""A user's Network outside training, on the CPU."""

from functools import lru_cache, partial

import jax
import numpy as np

from vmapnets import _hashing
from vmapnets._arrays import INPUTS, MEMBERS, OUTPUTS, PARAMETERS, ROWS, Floats, N
from vmapnets._engines.device import CPU
from vmapnets._engines.stacked import devices
from vmapnets._engines.stacked.compiled import tracing_for
from vmapnets._engines.stacked.spec import bucket
from vmapnets._members.architecture import Architecture

_LEAST_ROWS, _PROBED_ROWS = 16, 4
_NUDGE, _SLACK = 1e-6, 1e-4  # both relative


def outputs(
    architecture: Architecture, weights: Floats[MEMBERS, PARAMETERS], x: Floats[ROWS, INPUTS]
) -> Floats[MEMBERS, ROWS, OUTPUTS]:
    """Members and rows are padded to few sizes, since each is a compile."""
    members, rows, handle = len(weights), len(x), devices.handle(CPU)
    weights = np.resize(weights, (bucket(members, 1), weights.shape[1]))
    x = np.resize(x.astype(np.float32), (bucket(max(rows, _LEAST_ROWS), 1), x.shape[1]))
    with tracing_for(handle), jax.debug_nans(False), jax.debug_infs(False):
        found = _outputs(architecture, *devices.send((weights, x), handle))
        return devices.fetch(found)[:members, :rows]


@partial(jax.jit, static_argnums=0)
def _outputs(architecture: Architecture, weights: jax.Array, x: jax.Array) -> jax.Array:
    return jax.vmap(architecture.own.forward, (0, None))(architecture.views(weights), x)


def probe(architecture: Architecture) -> tuple[float, ...]:
    """Some outputs for fixed weights and rows. Files hold these, so the numbers cannot change."""
    return tuple(_probes(architecture)[0].tolist())


def gives(architecture: Architecture, expected: tuple[float, ...]) -> bool:
    """Whether that is its probe, but for what rounding may grow to in this network."""
    found, nudged = _probes(architecture)
    if len(expected) != len(found):
        return False
    allowed = _SLACK * np.abs(found).max() + 30 * np.abs(nudged - found).max()
    return bool((np.abs(found - expected) <= allowed).all())


@lru_cache(maxsize=1024)
def _probes(architecture: Architecture) -> Floats[N, N]:
    """For the fixed weights, and for nearly those. Vectors are positive, as a variance must be."""

    def drawn(stream: int, count: int) -> Floats[N]:
        places = np.arange(count, dtype=np.uint32)
        return _hashing.initial_weight(np.zeros(1, np.uint32), np.uint32(stream), places)

    weights, x = drawn(0, architecture.size), drawn(1, _PROBED_ROWS * architecture.inputs)
    for block in architecture.blocks:
        own = weights[block.start : block.end]
        own[:] = own * np.sqrt(3 / max(*block.shape, 1)) if block.decays else 0.5 + own / 4
    both = np.array([weights, weights * np.float32(1 + _NUDGE)])
    found = outputs(architecture, both, 2 * x.reshape(_PROBED_ROWS, -1))[..., :8]
    return np.nan_to_num(found.reshape(2, -1).astype(np.float64), posinf=0, neginf=0)
