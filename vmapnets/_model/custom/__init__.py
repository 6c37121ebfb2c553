"""Traces, runs and recognises custom Networks, losses and optimizers."""
