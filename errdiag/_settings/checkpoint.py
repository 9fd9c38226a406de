"""The `checkpoint` section."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from errdiag._settings.setting import Setting, check_bounds


@dataclass(frozen=True)
class CheckpointConfig:
    deep: Annotated[bool, Setting("Read every byte: checksums, NaN, zeroed ranges.")] = False
    all_steps: Annotated[bool, Setting("Go on past the newest good step of a run.")] = False
    against: Annotated[
        str | None, Setting("Compare tensor names, shapes and dtypes with this one.", "OTHER")
    ] = None
    world_size: Annotated[
        int | None, Setting("Check that N ranks can load it.", "N", at_least=1)
    ] = None
    manifest: Annotated[str | None, Setting("Verify the SHA-256 sums in this file.", "FILE")] = None
    workers: Annotated[int | None, Setting("Threads that read tensors.", "N", at_least=1)] = None
    ray: Annotated[
        str | None, Setting("Read tensor data on this Ray cluster, or on `local`.", "ADDRESS")
    ] = None

    def __post_init__(self) -> None:
        check_bounds(self)
