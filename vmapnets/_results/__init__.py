"""What the user gets back: Study, Ensemble and Net. None of it needs JAX or Numba."""
