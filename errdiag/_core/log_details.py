"""The `logs` that a reading of logs adds to `Report.details`."""

from typing import TypedDict


class LogFile(TypedDict):
    path: str
    lines: int


class LogDetails(TypedDict):
    files: list[LogFile]
    finished: bool  # the logs say that training finished
    next_command: str | None
    doubts: list[str]  # why the root cause is uncertain
