"""The processor's vectors, known without importing Numba or JAX."""

import os


def _vector_width() -> int:
    if asked := os.environ.get("VMAPNETS_VECTOR_WIDTH"):
        if asked not in ("4", "8", "16"):
            raise ValueError(f"VMAPNETS_VECTOR_WIDTH must be 4, 8 or 16; got {asked!r}.")
        return int(asked)
    if os.environ.get("NUMBA_CPU_NAME") == "generic":
        return 4
    from numpy._core._multiarray_umath import __cpu_features__ as has

    return 16 if has.get("AVX512F") else 8 if has.get("AVX2") else 4


# Float32 values in one vector register.
LANES = _vector_width()


def round_up(count: int, multiple: int = LANES) -> int:
    return -(-count // multiple) * multiple
