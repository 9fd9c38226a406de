"""The shape of a row in the rule table."""

from __future__ import annotations

from dataclasses import dataclass

from errdiag._core.failure import Severity


@dataclass(frozen=True)
class Rule:
    """`severity`, `category` and `hint` are defaults: a finding may know better."""

    id: str
    severity: Severity
    category: str
    summary: str
    hint: str
