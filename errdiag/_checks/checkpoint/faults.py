"""What can be wrong with a checkpoint, and the limits on what is parsed."""

from __future__ import annotations

from typing import NamedTuple

from errdiag._core.failure import Severity
from errdiag._core.text import counted

HEADER_LIMIT = 100_000_000  # bytes of a JSON file or a zip directory
PICKLE_LIMIT = 2_000_000_000  # bytes; large strings in it are skipped, not loaded
ITEM_LIMIT = 50_000_000  # opcodes of a pickle, or values of a msgpack file
NESTING_LIMIT = 200


class Fault(NamedTuple):
    """`text` continues a sentence whose subject is the file or folder at `path`."""

    rule: str
    path: str
    text: str
    tensor: str | None = None
    severity: Severity | None = None
    category: str | None = None
    hint: str | None = None


class Damage(Exception):
    """Raised by a parser, which need not know the name of what it reads."""

    def __init__(
        self, rule: str, text: str, tensor: str | None = None, hint: str | None = None
    ) -> None:
        super().__init__(rule, text, tensor, hint)  # all of them, so that it can be pickled
        self.rule, self.text, self.tensor, self.hint = rule, text, tensor, hint

    def at(self, path: str) -> Fault:
        return Fault(self.rule, path, self.text, self.tensor, hint=self.hint)


class OverLimit(Exception):
    """The file may be healthy, but is more than errdiag will parse."""

    def __init__(self, what: str, limit: int, unit: str) -> None:
        super().__init__(what, limit, unit)
        self.text = f"{what} of more than {counted(limit, unit)}"


class Stopped(Exception):
    """Ctrl-C or SIGTERM asked the check to stop."""


def cut_short(size: int, needed: int, tensor: str | None = None) -> Damage:
    text = f"is cut short by {counted(needed - size, 'byte')}: it has {size:,} of {needed:,}"
    return Damage("truncated", text, tensor)


def require_within(limit: int, amount: int, what: str, unit: str = "byte") -> None:
    if amount > limit:
        raise OverLimit(what, limit, unit)


def too_deep() -> OverLimit:
    return OverLimit("has a nesting", NESTING_LIMIT, "level")
