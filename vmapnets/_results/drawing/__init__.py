"""The figures of `study.plot`. Only this package imports Matplotlib at the top."""
