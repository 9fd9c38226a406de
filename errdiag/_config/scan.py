"""The `scan` section."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from errdiag._config.bounds import require_at_least
from errdiag.errors import ConfigError

EXEMPTABLE_RULES = ("non-finite", "schema-drift", "collate")


@dataclass(frozen=True)
class ScanConfig:
    workers: int | None = None
    timeout: float = 60.0  # 0 turns it off
    load_timeout: float = 0.0
    retries: int = 1
    seed: int | None = None
    only: str | None = None
    limit: int | None = None
    sample: int | None = None
    batch_size: int | None = None
    args: dict[str, Any] = field(default_factory=dict)
    checks: list[str] = field(default_factory=list)
    exempt: dict[str, list[str]] = field(default_factory=dict)  # field patterns, by rule
    step: str | None = None
    init: str | None = None
    replay_timeout: float = 120.0  # 0 turns the replay off

    def __post_init__(self) -> None:
        require_at_least(self, workers=1, retries=0, seed=0, limit=1, sample=1, batch_size=1)
        require_at_least(self, whole=False, timeout=0, load_timeout=0, replay_timeout=0)
        for rule in self.exempt:
            if rule not in EXEMPTABLE_RULES:
                raise ConfigError(
                    f"a field cannot be exempted from {rule!r}",
                    hint=f"Name one of these rules: {', '.join(EXEMPTABLE_RULES)}.",
                )
