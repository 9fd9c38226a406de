"""Replays JAX steps. Imported only once the user's code has imported JAX."""
