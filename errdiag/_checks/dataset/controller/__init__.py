"""Supervises a scan's workers. Nothing here imports the user's code."""
