"""Describes networks and predicts with them: architectures, members, weights and outputs."""
