"""The JAX engine maps one network's step over a *stack* of members padded to one shape."""
