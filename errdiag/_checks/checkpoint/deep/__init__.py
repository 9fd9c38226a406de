"""Reads tensor data: checksums, NaN and overflow, and zeroed holes."""
