"""errdiag finds what would kill a training run, or what did.

The public interface is the names in `__all__` and the module `errdiag.errors`. They are imported
on first use, so that neither the command line nor a scan's workers pay for what they do not need.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from errdiag import errors
from errdiag._version import __version__

if TYPE_CHECKING:
    from errdiag._api import check_checkpoint, read_logs, scan
    from errdiag._core.report import Finding, Report
    from errdiag._settings.error_handling import ErrorHandlingConfig
    from errdiag._wrappers import (
        ErrorHandlingDataset,
        ErrorHandlingIterableDataset,
        ErrorHandlingIterDataPipe,
        ErrorHandlingMapDataPipe,
        ExceptionSummary,
        error_handling_dataset,
        get_loc,
    )

__all__ = [
    "ErrorHandlingConfig",
    "ErrorHandlingDataset",
    "ErrorHandlingIterDataPipe",
    "ErrorHandlingIterableDataset",
    "ErrorHandlingMapDataPipe",
    "ExceptionSummary",
    "Finding",
    "Report",
    "__version__",
    "check_checkpoint",
    "error_handling_dataset",
    "errors",
    "get_loc",
    "read_logs",
    "scan",
]

_HOMES = {
    "ErrorHandlingConfig": "_settings.error_handling",
    "ErrorHandlingDataset": "_wrappers",
    "ErrorHandlingIterDataPipe": "_wrappers",
    "ErrorHandlingIterableDataset": "_wrappers",
    "ErrorHandlingMapDataPipe": "_wrappers",
    "ExceptionSummary": "_wrappers",
    "Finding": "_core.report",
    "Report": "_core.report",
    "check_checkpoint": "_api",
    "error_handling_dataset": "_wrappers",
    "get_loc": "_wrappers",
    "read_logs": "_api",
    "scan": "_api",
}

if not TYPE_CHECKING:  # hidden from type checkers, which would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'errdiag' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"errdiag.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted(__all__)
