"""safetensors: the length of a JSON header, the header, and tensors end to end."""

from __future__ import annotations

import math
from typing import Any

from errdiag._checks.checkpoint.deep.jobs import raw_jobs
from errdiag._checks.checkpoint.faults import Damage, cut_short
from errdiag._checks.checkpoint.formats.interface import Contents, Foreign
from errdiag._checks.checkpoint.storage import imposters
from errdiag._checks.checkpoint.storage.entries import Entry
from errdiag._checks.checkpoint.storage.json_files import parse_json
from errdiag._checks.checkpoint.tensors import BITS, Span, Tensor, as_shape, row_of, show
from errdiag._core.text import counted

_LONGEST_HEADER = 100_000_000  # the format's own limit
_DTYPES = {
    "BOOL": "bool",
    "F4": "float4_e2m1fn",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def read(file: Entry) -> Contents:
    """Parses the header. `data` is the header's `__metadata__`."""
    spans, metadata = read_header(file)
    return Contents("safetensors", [s.tensor for s in spans], raw_jobs(file, spans), data=metadata)


def read_header(file: Entry) -> tuple[list[Span], dict[str, str]]:
    length = _header_length(file)
    header = parse_json(file.read(8, length), "has a header that is")
    if not isinstance(header, dict):
        raise Damage("corrupt", "has a header that is not a JSON object")
    metadata = header.pop("__metadata__", None)
    if metadata is not None and not (
        isinstance(metadata, dict) and all(isinstance(text, str) for text in metadata.values())
    ):
        raise Damage("corrupt", "has __metadata__ that is not a map of strings")
    spans = [_span(file, name, entry, 8 + length) for name, entry in header.items()]
    spans.sort(key=lambda span: (span.offset, span.length))
    _check_coverage(spans, 8 + length, file.size)
    return spans, metadata or {}


def _header_length(file: Entry) -> int:
    head = file.read(0, 9)
    if len(head) < 8:
        raise Damage("truncated", f"has only {counted(file.size, 'byte')}")
    length = int.from_bytes(head[:8], "little")
    if length > _LONGEST_HEADER:
        if other := imposters.other_format(head):
            raise Foreign(f"is {other}, not safetensors")
        text = f"is not safetensors: its header would take {length:,} bytes"
        raise Damage("corrupt", f"{text}, and the format allows {_LONGEST_HEADER:,}")
    if 8 + length > file.size:
        text = f"is cut short inside its header: it has {file.size:,} of the first {8 + length:,}"
        raise Damage("truncated", f"{text} bytes")
    return length


def _span(file: Entry, name: str, entry: Any, data_start: int) -> Span:
    fields = entry if isinstance(entry, dict) else {}
    shape, offsets = as_shape(fields.get("shape")), as_shape(fields.get("data_offsets"))
    if shape is None or offsets is None or len(offsets) != 2:
        raise Damage("corrupt", f"has no valid shape and offsets for {name}", name)
    code = fields.get("dtype")
    if not isinstance(code, str) or code not in _DTYPES:
        raise Damage("corrupt", f"gives {name} the unknown dtype {code!r}", name)
    dtype, length = _DTYPES[code], offsets[1] - offsets[0]
    if math.prod(shape) * BITS[dtype] != 8 * length:
        text = f"gives {name} {length:,} bytes, which is not the size of {dtype} {show(shape)}"
        raise Damage("corrupt", text, name)
    row = row_of(shape) if BITS[dtype] >= 8 else 0
    return Span(Tensor(file.path, name, dtype, shape), data_start + offsets[0], length, row)


def _check_coverage(spans: list[Span], position: int, size: int) -> None:
    for span in spans:
        if span.offset != position:
            name, fault = span.tensor.name, "a gap" if span.offset > position else "an overlap"
            raise Damage("corrupt", f"has {fault} in its data, before {name}", name)
        position += span.length
    if size < position:
        first_lost = next(span.tensor.name for span in spans if span.stop > size)
        raise cut_short(size, position, first_lost)
    if size > position:
        text = f"has {counted(size - position, 'byte')} after its last tensor"
        hint = "The loader rejects this. A resumed download may have appended: download it again."
        raise Damage("corrupt", text, hint=hint)
