"""Looks into the user's values, without importing the libraries that made them."""
