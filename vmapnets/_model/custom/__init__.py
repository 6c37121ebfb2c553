"""Handles the user's own Networks, losses and optimizers: tracing, running and recognising them."""
