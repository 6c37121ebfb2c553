"""Runs jobs on threads, GPUs or an executor, with progress, pruning and checkpoints."""
