"""Names the root cause among the failures of a job's processes. Start at `verdict.judge`."""
