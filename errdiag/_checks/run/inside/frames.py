"""Reads a running frame's variables, and leaves nothing behind."""

from __future__ import annotations

import sys
import traceback
from types import FrameType
from typing import Any

_IS_FUNCTION = 1  # CO_OPTIMIZED


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Not for the frame of a profile event: Python writes its emptied copy back."""
    variables = frame.f_locals
    read = dict(variables)
    if frame.f_code.co_flags & _IS_FUNCTION and type(variables) is dict and not frame.f_trace:
        variables.clear()  # a copy, which would keep the job's tensors alive
    return read


def is_in_a_debugger() -> bool:
    """Its prompt prints from within the job's frames, and works on their copied variables."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") in ("bdb", "pdb") for frame, _ in frames)
