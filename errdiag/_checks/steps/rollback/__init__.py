"""Keeps the last good state of training, and sets it back."""
