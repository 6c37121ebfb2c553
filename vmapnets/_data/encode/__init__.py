"""Fits the scaling and the encodings that turn the columns of X into a network's inputs."""
