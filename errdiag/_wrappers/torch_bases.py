"""torch's base classes, or empty stand-ins where torch is not installed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, TypeVar

__all__ = [
    "Dataset",
    "IterDataPipe",
    "IterableDataset",
    "MapDataPipe",
    "Sample",
    "get_worker_info",
]

Sample = TypeVar("Sample", covariant=True)

try:
    from torch.utils.data import (
        Dataset,
        IterableDataset,
        IterDataPipe,
        MapDataPipe,
        get_worker_info,
    )
except (ImportError, OSError):  # OSError: installed, but a shared library of it is missing
    if not TYPE_CHECKING:

        class Dataset(Generic[Sample]):
            pass

        class IterableDataset(Dataset[Sample]):
            pass

        class MapDataPipe(Dataset[Sample]):
            pass

        class IterDataPipe(IterableDataset[Sample]):
            pass

        def get_worker_info() -> None:
            return None
