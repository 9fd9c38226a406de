"""Starts other processes, hears them, and describes how they died."""
