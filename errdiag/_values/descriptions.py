"""An array or a number in words."""

from __future__ import annotations

from typing import Any

import numpy as np

from errdiag._values.arrays import to_host, widened
from errdiag._values.non_finite import count_on_host


def type_text(value: Any) -> str:
    """`float32[8,4]`."""
    dtype = str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
    return f"{dtype}[{','.join(map(str, getattr(value, 'shape', ())))}]".removesuffix("[]")


def describe(value: Any) -> str:
    """`float32[8,4] from -1.5 to 3 with 2 NaN`."""
    host = widened(to_host(value))
    if host.size == 1:
        return f"{type_text(value)} {number_text(host.item())}"
    finite = host[np.isfinite(host)] if host.dtype.kind in "biuf" else np.empty(0)
    parts = [type_text(value)]
    if finite.size:
        parts.append(f"from {number_text(finite.min())} to {number_text(finite.max())}")
    if any(count := count_on_host(host)):
        parts.append(f"with {count}")
    return " ".join(parts)


def number_text(number: Any) -> str:
    if isinstance(number, bool | int | np.bool_ | np.integer):
        return str(number)
    return f"{number:.4g}".replace("nan", "NaN")
