"""Makes the Record that a call trains or returns: `train`, `train_more`, `refit` and `concat`."""
