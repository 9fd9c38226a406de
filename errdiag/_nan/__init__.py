"""Follows each non-finite element from the operation that made it."""
