"""The side of a scan that runs the user's code. It needs only the standard library."""
