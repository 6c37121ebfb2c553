"""Each rule of training, written once for NumPy, JAX, the fused kernel and C.

`language.py` says what a rule may hold.
"""
