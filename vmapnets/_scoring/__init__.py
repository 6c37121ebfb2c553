"""Defines the scores, computes them, and ranks configurations by them."""
