"""What goes into a call: X, y, weights, folds, keys and settings."""
