"""The CUDA engine: a block of threads for each member, with its weights on chip."""
