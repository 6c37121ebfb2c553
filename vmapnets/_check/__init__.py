"""`python -m vmapnets check`: whether the GPU engines agree with the CPU on this machine."""
