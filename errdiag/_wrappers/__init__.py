"""Datasets that survive a bad sample, and say what they skipped.

The four classes derive from torch's if it is installed, so they are imported on first use:
`get_loc` and `ExceptionSummary` never load torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from errdiag._wrappers.choice import error_handling_dataset
from errdiag._wrappers.skipping import skipped_in_scan
from errdiag._wrappers.summary import ExceptionSummary, get_loc

if TYPE_CHECKING:
    from errdiag._wrappers.map_style import ErrorHandlingDataset, ErrorHandlingMapDataPipe
    from errdiag._wrappers.streams import ErrorHandlingIterableDataset, ErrorHandlingIterDataPipe

__all__ = [
    "ErrorHandlingDataset",
    "ErrorHandlingIterDataPipe",
    "ErrorHandlingIterableDataset",
    "ErrorHandlingMapDataPipe",
    "ExceptionSummary",
    "error_handling_dataset",
    "get_loc",
    "skipped_in_scan",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "streams" if "Iter" in name else "map_style"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
