"""The `gate` section."""

from __future__ import annotations

from dataclasses import dataclass, field

from errdiag._failure import Severity


@dataclass(frozen=True)
class GateConfig:
    max_failures: str | None = None  # a count, or a share such as "0.1%"
    fail_on: Severity = "error"
    ignore: list[str] = field(default_factory=list)  # rule ids and fingerprints
    baseline: str | None = None
