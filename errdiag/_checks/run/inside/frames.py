"""Reads a running frame's variables, and leaves nothing behind."""

from __future__ import annotations

from types import FrameType
from typing import Any

_IS_FUNCTION = 1  # CO_OPTIMIZED


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Not for the frame of a profile event: Python writes its emptied copy back."""
    variables = frame.f_locals
    read = dict(variables)
    if frame.f_code.co_flags & _IS_FUNCTION and type(variables) is dict:
        variables.clear()  # a copy, which would keep the job's tensors alive
    return read
