"""The CPU engine: one Numba kernel, which takes shapes at run time, trains every network."""
