"""Draws conclusions from trained members: score gaps, importance, greedy selection, intervals."""
