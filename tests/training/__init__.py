"""How members train: losses, networks of the user's, pruning, callbacks and training on."""
