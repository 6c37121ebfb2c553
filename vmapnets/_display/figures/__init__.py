"""Draws the figures of `study.plot`. No other package imports Matplotlib at the top."""
