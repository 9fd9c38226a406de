"""Finds the logs, and picks out the lines that are worth parsing."""
