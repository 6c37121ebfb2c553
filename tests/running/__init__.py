"""Where a run takes place and how it ends: workers, memory, checkpoints and interrupts."""
