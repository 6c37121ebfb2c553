"""Helpers that know nothing of networks: array types, argument checks, memory, grouping."""
