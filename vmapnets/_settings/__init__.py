"""Defines and checks what the user asks for: MLPs, search spaces and the options of `train`."""
