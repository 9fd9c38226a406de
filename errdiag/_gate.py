"""Decides which findings a report may pass with."""

from __future__ import annotations

from errdiag._config import GateConfig
from errdiag._report import Report


class Gate:
    """Made before the work starts, so that a bad setting is refused at once."""

    def __init__(self, config: GateConfig, command: str) -> None:
        self._config = config
        self._command = command

    def apply(self, report: Report) -> Report:
        """Mark the findings that are tolerated."""
        report.fail_on = self._config.fail_on
        return report
