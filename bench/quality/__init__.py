"""Measures how good the results are, where the other benchmarks measure speed."""
