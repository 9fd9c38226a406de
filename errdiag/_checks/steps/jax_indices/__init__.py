"""Finds the indices out of range that JAX clamps or drops in silence."""
