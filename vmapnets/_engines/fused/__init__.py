"""The CPU engine: one Numba kernel, with shapes as run-time values, for every network."""
