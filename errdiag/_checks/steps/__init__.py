"""Runs train steps, and finds the operation that made a NaN."""
