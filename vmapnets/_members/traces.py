"""A user's function as JAX traced it, which no later change to its globals reaches."""

import hashlib
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def trace(function: Callable[..., Any], *shapes: Any) -> Any:
    """A jaxpr. The lambda keeps JAX from answering with an earlier one of this function."""
    return jax.make_jaxpr(lambda *arguments: function(*arguments))(*shapes)


def digest_of(jaxpr: Any) -> str:
    """Of its operations and constants, after the version of JAX and a colon."""
    # Whether an unused constant is listed depends on the garbage collector. A replay lists none.
    jaxpr = trace(jaxpr_as_fun(jaxpr), *jaxpr.in_avals)
    digest = hashlib.sha256(_ADDRESS.sub("", str(jaxpr)).encode(errors="backslashreplace"))
    for constant in jaxpr.consts:
        is_key = jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return f"{jax.__version__}:{digest.hexdigest()[:16]}"
