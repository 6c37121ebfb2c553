"""The JAX engine: the step of one network, mapped over a stack of them, on any device."""
