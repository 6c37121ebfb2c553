"""Divides the rows of each key into folds, and into training, validation and test rows."""
