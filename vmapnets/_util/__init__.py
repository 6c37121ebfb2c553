"""Helpers that know nothing of networks: array types, checks, grouping, files and JAX's start."""
