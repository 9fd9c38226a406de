"""`--batch-size` for train steps: stacks samples as the step's framework would."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

from errdiag._values.arrays import library_of


def collate(samples: list[Any]) -> Any:
    """Tensors for a step in torch, and NumPy arrays for any other."""
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: collate([sample[key] for sample in samples]) for key in first}
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        names = [field.name for field in dataclasses.fields(first) if field.init]
        stacked = {name: collate([getattr(sample, name) for sample in samples]) for name in names}
        return dataclasses.replace(first, **stacked)
    is_numbers = isinstance(first, list) and all(isinstance(x, int | float | list) for x in first)
    if isinstance(first, tuple | list) and not is_numbers:
        columns = [collate(list(column)) for column in zip(*samples, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else tuple(columns)
    if library_of(first) == "torch":
        return sys.modules["torch"].stack(samples)
    if not (is_numbers or library_of(first) or isinstance(first, int | float)):
        return samples
    import numpy as np

    batch = np.stack([np.asarray(sample) for sample in samples])
    if "torch" in sys.modules and "jax" not in sys.modules and batch.dtype.kind in "biufc":
        return sys.modules["torch"].from_numpy(batch)
    return batch
