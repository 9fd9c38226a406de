"""How a place inside a value is named, and which names a pattern covers."""

from __future__ import annotations

import re
from collections.abc import Iterable

ROOT = "(sample)"


def child_name(parent: str, key: str | int | None) -> str:
    """`audio.rate`, `[0]` for a position, and `boxes[]` for every item of a list."""
    parent = "" if parent == ROOT else parent
    if isinstance(key, str):
        return f"{parent}.{key}" if parent else key
    return f"{parent}[{'' if key is None else key}]"


def is_exempt(name: str, patterns: Iterable[str]) -> bool:
    """A pattern covers a field and all that lies inside it; `*` stands for any text."""
    expressions = (re.escape(pattern).replace(r"\*", ".*") for pattern in patterns)
    return any(re.match(rf"{expression}($|[.\[])", name, re.S) for expression in expressions)
