"""Checks that the GPU engines agree with the CPU: the self-test and `python -m vmapnets check`."""
