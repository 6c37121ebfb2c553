"""Exports a fitted model as a JAX function or as an ONNX file."""
