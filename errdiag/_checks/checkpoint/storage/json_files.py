"""Reads JSON metadata as strictly as the loaders do, within the limits."""

from __future__ import annotations

import json
import re
from itertools import accumulate
from typing import Any

from errdiag._checks.checkpoint.faults import HEADER_LIMIT, NESTING_LIMIT, Damage, require_within
from errdiag._checks.checkpoint.storage.entries import Entry
from errdiag._core.failure import Json

_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_CHANGE = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)


def read_json(file: Entry) -> Any:
    require_within(HEADER_LIMIT, file.size, "is a JSON file")
    return parse_json(file.read(0, file.size))


def read_object(file: Entry) -> Json:
    value = read_json(file)
    if not isinstance(value, dict):
        raise Damage("bad-metadata", "does not hold a JSON object")
    return value


def parse_json(data: bytes, subject: str = "is") -> Any:
    """Parses, or raises `Damage` whose text begins with `subject`, as in "has a header that is"."""
    encoding = json.detect_encoding(data)
    if encoding != "utf-8" and any(data[:4]):  # A zeroed file would pass for UTF-32.
        how = "with a byte order mark" if encoding == "utf-8-sig" else "as UTF-16 or -32"
        text = f"{subject} saved {how}, which the loader rejects"
        raise Damage("corrupt", text, hint="Save it as plain UTF-8, with no byte order mark.")
    require_within(NESTING_LIMIT, _depth(data), "has a nesting", "level")
    try:
        return json.loads(data.decode())
    except ValueError as error:
        if isinstance(error, json.JSONDecodeError) and (
            error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
        ):
            raise Damage("truncated", f"{subject} cut off in the middle of its JSON") from None
        raise Damage("corrupt", f"{subject} not valid JSON: {error}") from None


def _depth(data: bytes) -> int:
    """How deep brackets nest. Python's parser recurses, to a depth that depends on its release."""
    marks = re.sub(rb"(?s)\\.", b"", data).translate(None, _ALL_BUT_BRACKETS)
    outside_strings = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    return max(accumulate(map(_DEPTH_CHANGE.__getitem__, outside_strings)), default=0)
