"""Everything that Numba compiles, and the records that it reads. `loop.run` is the entry point."""
