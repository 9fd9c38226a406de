"""The `checkpoint` section."""

from __future__ import annotations

from dataclasses import dataclass

from errdiag._config.bounds import require_at_least


@dataclass(frozen=True)
class CheckpointConfig:
    deep: bool = False
    all_steps: bool = False
    against: str | None = None
    world_size: int | None = None
    manifest: str | None = None
    workers: int | None = None  # threads that read tensor data
    ray: str | None = None

    def __post_init__(self) -> None:
        require_at_least(self, world_size=1, workers=1)
