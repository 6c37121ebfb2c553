"""Reads and writes files and pickles, including those of older releases, and exports models."""
