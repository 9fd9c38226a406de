"""Loaders from `Accelerator.prepare` and Fabric's `setup_dataloaders`.

Both are generators around a DataLoader, so they die at its first error, and accelerate's raises it
a batch early. The DataLoader is therefore read itself, and each batch is treated as they would.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from errdiag._values.classes import has_base

#: Takes a batch and whether it is the last, and gives what the training loop would get.
Delivery = Callable[[Any, bool], Any]


def delivery_of(value: Any) -> Delivery | None:
    """Begins an epoch of a prepared loader. None for anything else."""
    if inner_loader(value) is value:
        return None
    if has_base(value, "accelerate"):
        return _as_accelerate(value)
    fabric = type(value).__module__.rpartition(".")[0]  # it is published under two names
    move = importlib.import_module(f"{fabric}.utilities").move_data_to_device
    return lambda batch, is_last: batch if value.device is None else move(batch, value.device)


def inner_loader(value: Any) -> Any:
    """The DataLoader inside a prepared one, or else `value` itself."""
    if has_base(value, "accelerate", "DataLoaderAdapter"):
        return value.base_dataloader
    return value._dataloader if type(value).__name__ == "_FabricDataLoader" else value


def _as_accelerate(loader: Any) -> Delivery:
    utils = importlib.import_module("accelerate.utils")
    dispatches = has_base(loader, "accelerate", "DataLoaderDispatcher")
    loader.set_epoch(loader.iteration)
    loader.begin()  # `accumulate` and `gather_for_metrics` ask the active loader where it is

    def deliver(batch: Any, is_last: bool) -> Any:
        loader.end_of_dataloader = is_last
        if dispatches:  # this refuses a batch with text in it, as in training
            utils.get_data_structure(batch if loader.split_batches else utils.concatenate([batch]))
        device = loader.state.device if dispatches else loader.device
        return batch if device is None else utils.send_to_device(batch, device)

    return deliver
