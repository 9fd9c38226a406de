"""One package for each check. Each takes settings and a monitor, and returns a report."""
