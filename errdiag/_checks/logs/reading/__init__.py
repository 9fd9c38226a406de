"""Finds the logs, and passes over the lines that only repeat others."""
