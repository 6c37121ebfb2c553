"""The CUDA engine trains each member with its own GPU threads, and keeps its weights on chip."""
