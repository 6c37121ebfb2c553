"""Trained networks as a function of JAX, or as an ONNX file."""
