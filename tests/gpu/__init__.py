"""The engines for GPUs, and how a card is found, tested and given up. Most need no card."""
