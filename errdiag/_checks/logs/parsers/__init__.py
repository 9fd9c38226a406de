"""Makes incidents of the lines of one log."""
