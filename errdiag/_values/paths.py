"""How a place inside a value is named, and which names a pattern covers."""

from __future__ import annotations

import re
from collections.abc import Iterable

ROOT = "(sample)"


def child_name(parent: str, key: str | int | None) -> str:
    """`audio.rate`, `[0]` for a position, and `boxes[]` for every item of a list."""
    if not isinstance(key, str):
        return item_name(parent, "" if key is None else key)
    return f"{parent}.{key}" if parent and parent != ROOT else key


def item_name(parent: str, label: object) -> str:
    """`state[label]`."""
    return f"{'' if parent == ROOT else parent}[{label}]"


def is_exempt(name: str, patterns: Iterable[str]) -> bool:
    """A pattern covers a field and all that lies inside it. `*` is any text, `[]` any position."""
    expressions = (
        re.escape(pattern).replace(r"\*", ".*").replace(r"\[\]", r"\[-?\d*\]")
        for pattern in patterns
    )
    return any(re.match(rf"{expression}($|[.\[])", name, re.S) for expression in expressions)
