"""Reads X, y, keys and weights from any supported container into numeric matrices."""
