"""Counts NaN and infinities by comparing raw bits as integers, and says which are a fault."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from errdiag._checks.checkpoint.faults import Fault
from errdiag._checks.checkpoint.tensors import Span, Tensor, item_size
from errdiag._core.failure import Severity
from errdiag._core.text import counted

# The bytes of one real number, the least magnitude that is not finite, and whether that one is
# an infinity. The dtypes that are absent have neither NaN nor infinities.
_FLOATS = {
    "float8_e3m4": (1, 0x70, True),
    "float8_e4m3": (1, 0x78, True),
    "float8_e4m3fn": (1, 0x7F, False),
    "float8_e5m2": (1, 0x7C, True),
    "float16": (2, 0x7C00, True),
    "bfloat16": (2, 0x7F80, True),
    "float32": (4, 0x7F80 << 16, True),
    "float64": (8, 0x7FF0 << 48, True),
}
_FLOATS |= {f"complex{2 * bits}": _FLOATS[f"float{bits}"] for bits in (16, 32, 64)}
_FLOATS["bcomplex32"] = _FLOATS["bfloat16"]
_ONLY_NAN = {
    "float8_e4m3fnuz": 0x80,
    "float8_e4m3b11fnuz": 0x80,
    "float8_e5m2fnuz": 0x80,
    "float8_e5m3fnu": 0xFF,
    "float8_e8m0fnu": 0xFF,
}
_INTEGERS = {
    (size, big_endian): tuple(np.dtype(f"{'<>'[big_endian]}{kind}{size}") for kind in "iu")
    for size in (1, 2, 4, 8)
    for big_endian in (False, True)
}
_largest = np.maximum.reduce

_LEARNED = re.compile(r"(?i)(weight|kernel|embedding|exp_avg\w*|\b(mu|nu)\..*)$")
_MASK = re.compile(r"(?i)(masks?|causal|alibi)(_?(bias|buffer|cache|value|\d+))?$")
_MAYBE_MASK = re.compile(r"(?i)mask|causal|alibi")  # as are `mask_token` and `mask_decoder.bias`
# Records of the best or the extreme so far start at infinity, and hold NaN until first set.
_RECORD = re.compile(r"(?i)best|kth_value|metric|score|loss|early_?stop")
_HISTORY = re.compile(r"(?i)history|losses|metrics|per_class")
_BOUND = re.compile(r"\b((min|max)_vals?|low|high)$")  # of an observer, or of a Gym space
_OF_A_LAYER = re.compile(r"(?i)(bias|scale|gamma|beta|running_\w+)$|\bparams\.")
_SMALL = 64
_HINT = (
    "Training diverged or overflowed before this save, or the bytes were damaged. Resume from an "
    "earlier step (--latest-good finds one), and look for the cause with `errdiag scan`."
)


@dataclass
class NonFiniteCount:
    """The values of one tensor that are not finite. `path` is the first file that has one."""

    path: str
    nan: int = 0
    positive: int = 0
    negative: int = 0
    ordinary: int = 0  # finite and not zero, in the blocks that have the others

    def add(self, other: NonFiniteCount) -> None:
        self.path = min(self.path, other.path)
        self.nan += other.nan
        self.positive += other.positive
        self.negative += other.negative
        self.ordinary += other.ordinary


def has_values_to_check(dtype: str) -> bool:
    return dtype in _FLOATS or dtype in _ONLY_NAN


def count_non_finite(
    block: memoryview, span: Span, position: int, path: str
) -> NonFiniteCount | None:
    """Counts in `block`, which starts at an element, `position` bytes into `span`."""
    dtype = span.tensor.dtype
    if dtype in _ONLY_NAN:
        nan = np.count_nonzero(np.frombuffer(block, np.uint8) == _ONLY_NAN[dtype])
        return NonFiniteCount(path, int(nan)) if nan else None
    if dtype not in _FLOATS or not block:
        return None
    size, least, has_infinity = _FLOATS[dtype]
    signed, unsigned = _INTEGERS[size, span.big_endian]
    sign = 1 << 8 * size - 1
    bits = np.frombuffer(block, unsigned)
    # Below 2, as most weights are, the top bit of the exponent is clear, and one pass shows that.
    if not int(np.bitwise_or.reduce(bits)) & sign >> 1:
        return None
    # Read as signed, the largest is the largest positive value; as unsigned, the most negative.
    if int(_largest(bits.view(signed))) < least and int(_largest(bits)) < sign | least:
        return None
    if span.axes:
        bits = bits[_in_view(span, position // size, len(bits), item_size(dtype) // size)]
    magnitudes = bits & unsigned.type(sign - 1)
    special = int(np.count_nonzero(magnitudes >= unsigned.type(least)))
    tally = NonFiniteCount(path, ordinary=int(np.count_nonzero(magnitudes)) - special)
    if has_infinity:
        tally.positive = int(np.count_nonzero(bits == unsigned.type(least)))
        tally.negative = int(np.count_nonzero(bits == unsigned.type(sign | least)))
    tally.nan = special - tally.positive - tally.negative
    return tally if special else None


def judge_values(tensor: Tensor, tally: NonFiniteCount) -> Fault | None:
    """The fault for values that are not finite, or None where they are there by design."""
    name, infinite = tensor.name, tally.positive + tally.negative
    severity = _severity(tensor, tally)
    if severity is None:
        return None
    counts = [f"{n:,} {kind}" for n, kind in ((tally.nan, "NaN"), (infinite, "infinite")) if n]
    total = counted(tensor.elements, f"{tensor.dtype} value")
    text = f"has values that are not finite in {name}: {' and '.join(counts)} of {total}"
    return Fault("non-finite", tally.path, text, name, severity, "tensor", _HINT)


def _severity(tensor: Tensor, tally: NonFiniteCount) -> Severity | None:
    name = tensor.name
    if _LEARNED.search(name):
        return "error"
    is_small_record = tensor.elements <= _SMALL and len(tensor.shape) < 2 and _RECORD.search(name)
    is_record = is_small_record or _HISTORY.search(name)
    if _BOUND.search(name) or (is_record and not _OF_A_LAYER.search(name)):
        return "warning" if tally.nan else None
    if tally.nan:
        return "error"
    # Overflow has both signs and spares most values. The rest of a mask is zeros, or a bias.
    masks = not tally.positive and (not tally.ordinary or 4 * tally.negative >= tensor.elements)
    if _MASK.search(name) or (masks and _MAYBE_MASK.search(".".join(name.split(".")[-2:]))):
        return None
    if masks and tally.negative < tensor.elements:
        if len(tensor.shape) > 1:
            return None
        if not tally.ordinary:
            return "warning"
    return "warning" if tensor.elements == 1 and not _OF_A_LAYER.search(name) else "error"


def _in_view(span: Span, first: int, count: int, per_element: int) -> Any:
    """Which numbers belong to a strided view, and not to the rest of its storage."""
    rest = np.arange(first, first + count) // per_element
    for stride, size in span.axes:
        rest -= np.minimum(rest // stride, size - 1) * stride
    return rest == 0
