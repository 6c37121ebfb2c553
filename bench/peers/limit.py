"""The machine's limit: the rate of one large float32 matrix product."""

import timeit
from collections.abc import Callable

import numpy as np

from bench.peers import Device

_REPEATS = 7


def flops_per_second(device: Device) -> float:
    """The best of a few products: NumPy's on the CPU, JAX's at full precision on a GPU."""
    size, make_product = {"cpu": (2048, _numpy_product), "gpu": (8192, _jax_product)}[device]
    product = make_product(size)
    product()
    return 2 * size**3 / min(timeit.repeat(product, number=1, repeat=_REPEATS))


def _numpy_product(size: int) -> Callable[[], object]:
    a, b, out = np.random.default_rng(0).standard_normal((3, size, size), dtype=np.float32)
    return lambda: np.matmul(a, b, out=out)


def _jax_product(size: int) -> Callable[[], object]:
    import jax
    import jax.numpy as jnp

    factors = np.random.default_rng(0).standard_normal((2, size, size), dtype=np.float32)
    a, b = jax.device_put(tuple(factors), jax.devices("gpu")[0])
    return lambda: jnp.matmul(a, b, precision="highest").block_until_ready()
