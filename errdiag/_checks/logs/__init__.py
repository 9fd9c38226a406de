"""`errdiag logs`: groups the failures in the logs of a job, and names the root cause."""

from errdiag._checks.logs.engine import check_logs

__all__ = ["check_logs"]
