"""The package as a whole: its names, types, manual, benchmark and scikit-learn estimators."""
