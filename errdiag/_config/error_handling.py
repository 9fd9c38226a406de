"""The `error_handling` section, which the wrappers and the scan share."""

from __future__ import annotations

from dataclasses import dataclass

from errdiag._config.bounds import require_at_least

#: Set in a scan's workers and their children. A wrapper then lets failures through to the scan.
SCANNING_VARIABLE = "ERRDIAG_SCANNING"

_LONGEST_SLEEP = 3600.0


@dataclass
class ErrorHandlingConfig:
    """How failures are retried and summarised.

    Attributes:
        enabled: If false, errors propagate, and a scan stops at its first failure.
        maximum_exceptions: Attempts at one fetch before giving up.
        backoff_after: Failures at one fetch after which each further attempt waits.
        sleep_backoff: The first wait, in seconds.
        sleep_backoff_power: Each next wait is this many times longer.
        log_full_exception: Log every traceback.
        flush_exception_summary_every: Log and reset the summary every so many fetches.
        report_top_n_exception_types: Rows of the summary and of the live table.
        exception_location_traceback_depth: Frames in a location.
    """

    enabled: bool = True
    maximum_exceptions: int = 10
    backoff_after: int = 5
    sleep_backoff: float = 0.1
    sleep_backoff_power: float = 2.0
    log_full_exception: bool = False
    flush_exception_summary_every: int = 500
    report_top_n_exception_types: int = 5
    exception_location_traceback_depth: int = 3

    def __post_init__(self) -> None:
        require_at_least(
            self,
            maximum_exceptions=1,
            backoff_after=0,
            flush_exception_summary_every=1,
            report_top_n_exception_types=1,
            exception_location_traceback_depth=1,
        )
        require_at_least(self, whole=False, sleep_backoff=0, sleep_backoff_power=0)


def backoff_seconds(config: ErrorHandlingConfig, failures: int) -> float:
    """How long to wait before the next attempt, after `failures` of them at one fetch."""
    sleeps_so_far = failures - max(config.backoff_after, 1)
    if sleeps_so_far < 0 or not config.sleep_backoff:
        return 0.0
    try:
        seconds = config.sleep_backoff * float(config.sleep_backoff_power) ** sleeps_so_far
    except OverflowError:
        return _LONGEST_SLEEP
    return min(float(seconds), _LONGEST_SLEEP)
