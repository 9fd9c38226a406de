"""Finds the `for` and `while` statements that a job trains in."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from types import CodeType, FrameType

from errdiag._diagnose.source_loops import loops_in

#: The lines at which the user's frames have asked for a batch, or taken gradients.
KnownLines = Mapping[CodeType, Iterable[int]]


def loop_around(known: KnownLines, frame: FrameType, line: int) -> range | None:
    """The lines of the training loop that has this line of `frame`, if one has."""
    code = frame.f_code
    loops = (_innermost_loop(code.co_filename, at) for at in known.get(code, ()))
    return next((loop for loop in loops if line in loop), None)


@functools.lru_cache(maxsize=256)
def _innermost_loop(file: str, line: int) -> range:
    spans = (range(node.lineno, (node.body[-1].end_lineno or 0) + 1) for node in loops_in(file))
    return min((span for span in spans if line in span), key=len, default=range(0))
