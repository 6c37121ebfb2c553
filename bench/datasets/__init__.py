"""Real data for the benchmarks of quality."""
