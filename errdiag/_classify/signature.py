"""The shape of a row in the tables of known messages."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Signature:
    """A fault that is known by its message, or by its exception's name.

    Failures of different `kind` never share a group. A row matches if one of its `needles`
    (lower case) is in `Type: message`, and `pattern`, if given, is found there too.
    """

    kind: str
    category: str
    needles: tuple[str, ...]
    hint: str
    pattern: str | None = None
