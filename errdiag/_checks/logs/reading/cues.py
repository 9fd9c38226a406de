"""Finds the lines that hold any of the parsers' cues, in one pass over a block."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from errdiag._checks.logs.parsers.log import CUES, ROUTINE_CUES

_FOLD_DIGITS = bytes.maketrans(b"123456789", b"000000000")
_FOLD = _FOLD_DIGITS.lower()
_MULTIPLIER = np.uint32(0x9E3779B1)
_SHIFT = np.uint32(16)
#: The rest of a routine cue's line up to its number, and what shows that to be one of a total.
_TO_THE_NUMBER = r"(?:(?<=\d)|[^\d\n]*)[\d., ]*(?:/|of |out of )?"


def _by_first_four_bytes() -> dict[bytes, re.Pattern[bytes]]:
    """The patterns, in which a routine cue comes last and is a group."""
    cues = defaultdict(list)
    for cue in sorted(CUES, key=ROUTINE_CUES.__contains__):
        pattern = f"({cue}{_TO_THE_NUMBER})" if cue in ROUTINE_CUES else cue
        start = cue.replace("\\", "")[:4].encode().translate(_FOLD_DIGITS)
        cues[start].append(pattern.encode().translate(_FOLD_DIGITS))
    return {start: re.compile(b"|".join(each)) for start, each in cues.items()}


_PATTERNS = _by_first_four_bytes()
_STARTS = np.zeros(1 << 16, np.bool_)
_STARTS[np.frombuffer(b"".join(_PATTERNS), np.uint32) * _MULTIPLIER >> _SHIFT] = True


def lines_with_cues(lines: Sequence[bytes]) -> dict[int, int]:
    """The indices of those of `lines` that hold a cue, and how much of each one's start matters."""
    text = b"\n".join(lines).translate(_FOLD) + b"\n" * 4
    every_four = np.ndarray(len(text) - 3, np.uint32, text, strides=1)
    starts = _STARTS.take(every_four * _MULTIPLIER >> _SHIFT).nonzero()[0]
    offsets = np.cumsum([0, *(len(line) + 1 for line in lines)])
    indices, offsets = offsets.searchsorted(starts, "right") - 1, offsets.tolist()
    lengths: dict[int, int] = {}
    for start, index in zip(starts.tolist(), indices.tolist(), strict=True):
        pattern = _PATTERNS.get(text[start : start + 4])
        if pattern and (match := pattern.match(text, start)):
            end = match.end() if match.lastindex else len(text)
            lengths[index] = max(lengths.get(index, 0), end - offsets[index])
    return lengths
