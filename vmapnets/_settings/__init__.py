"""What the user asks for: MLPs, search spaces and options, checked when made."""
