"""The `error_handling` section, which the wrappers and the scan share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from errdiag._settings.setting import Setting, check_bounds

#: Set in a scan's workers and their children. A wrapper then lets failures through to the scan.
SCANNING_VARIABLE = "ERRDIAG_SCANNING"

_LONGEST_SLEEP = 3600.0


@dataclass
class ErrorHandlingConfig:
    """How failures are retried and summarised, by the wrappers and by a scan."""

    enabled: Annotated[bool, Setting("If off, stop at the first failure.")] = True
    maximum_exceptions: Annotated[
        int, Setting("Attempts at a sample, or failed steps in a row.", "N", at_least=1)
    ] = 10
    backoff_after: Annotated[
        int, Setting("Failed attempts after which to sleep.", "N", at_least=0)
    ] = 5
    sleep_backoff: Annotated[float, Setting("The first sleep.", "SECONDS", at_least=0)] = 0.1
    sleep_backoff_power: Annotated[
        float, Setting("How many times longer each next sleep is.", "X", at_least=0)
    ] = 2.0
    log_full_exception: Annotated[bool, Setting("Print every traceback.")] = False
    flush_exception_summary_every: Annotated[
        int, Setting("Samples between plain summaries.", "N", at_least=1)
    ] = 500
    report_top_n_exception_types: Annotated[
        int, Setting("Rows of the summary or live table.", "N", at_least=1)
    ] = 5
    exception_location_traceback_depth: Annotated[
        int, Setting("Frames in a location.", "N", at_least=1)
    ] = 3

    def __post_init__(self) -> None:
        check_bounds(self)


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
