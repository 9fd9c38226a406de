"""Finds the lines that hold any of the parsers' cues, in one pass over a block."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from errdiag._logs.parsing.log import CUES

_FOLD_DIGITS = bytes.maketrans(b"123456789", b"000000000")
_FOLD = _FOLD_DIGITS.lower()
_MULTIPLIER = np.uint32(0x9E3779B1)
_SHIFT = np.uint32(16)


def _by_first_four_bytes() -> dict[bytes, re.Pattern[bytes]]:
    cues = defaultdict(list)
    for cue in (text.encode().translate(_FOLD_DIGITS) for text in CUES):
        cues[cue.replace(b"\\", b"")[:4]].append(cue)
    return {start: re.compile(b"|".join(each)) for start, each in cues.items()}


_PATTERNS = _by_first_four_bytes()
_STARTS = np.zeros(1 << 16, np.bool_)
_STARTS[np.frombuffer(b"".join(_PATTERNS), np.uint32) * _MULTIPLIER >> _SHIFT] = True


def lines_with_cues(lines: Sequence[bytes]) -> set[int]:
    """The indices of those of `lines` that hold a cue."""
    text = b"\n".join(lines).translate(_FOLD) + b"\n" * 4
    every_four = np.ndarray(len(text) - 3, np.uint32, text, strides=1)
    found = [
        start
        for start in _STARTS.take(every_four * _MULTIPLIER >> _SHIFT).nonzero()[0].tolist()
        if (pattern := _PATTERNS.get(text[start : start + 4])) and pattern.match(text, start)
    ]
    return set(np.cumsum([len(line) + 1 for line in lines]).searchsorted(found, "right").tolist())
