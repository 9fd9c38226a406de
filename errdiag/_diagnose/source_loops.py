"""Finds the loops in a source file."""

from __future__ import annotations

import ast
import linecache


def loops_in(file: str) -> list[ast.For | ast.While]:
    """Empty if it cannot be parsed, as when it has been edited since the process began."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While)]
