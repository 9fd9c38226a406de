"""The shape of a row in the rule table."""

from __future__ import annotations

import shlex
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
    exemption: str | None = None  # the words that lead to its --exempt flag, if it has one

    def hint_for(self, field: str | None = None) -> str:
        """The hint, with the flag that would exempt `field`."""
        if self.exemption is None:
            return self.hint
        flag = shlex.quote(f"{self.id}:{'FIELD' if field is None else field}")
        return f"{self.hint} {self.exemption} --exempt {flag}."
