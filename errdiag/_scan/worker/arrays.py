"""Looks inside NumPy, torch and JAX arrays, importing only what the sample has brought along."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any

from errdiag._scan.worker.discovery import has_base


def library_of(value: object) -> str | None:
    """Which library's array `value` is, if it is one."""
    if has_base(value, "numpy", "ndarray") or has_base(value, "numpy", "generic"):
        return "numpy"
    if has_base(value, "torch", "Tensor"):
        return "torch"
    if "jax" in sys.modules and isinstance(value, getattr(sys.modules["jax"], "Array", ())):
        return "jax"
    if has_base(value, "scipy") and hasattr(value, "tocoo"):
        return "scipy"
    is_table = has_base(value, "pandas", "NDFrame")
    return "other" if is_table or has_base(value, "tensorflow", "EagerTensor") else None


@functools.lru_cache(maxsize=256)
def is_inexact(dtype: Any) -> bool:
    """Whether a NumPy dtype can hold NaN. bfloat16 and float8 are no `np.floating`."""
    return dtype.kind in "fc" or "float" in dtype.name


def dtype_name(dtype: Any) -> str:
    kind = getattr(dtype, "kind", None)
    if kind in ("U", "S", "T"):  # the width of a string is a size
        return "bytes" if kind == "S" else "str"
    return str(getattr(dtype, "name", dtype))


def as_numpy(value: Any, library: str) -> Any:
    """The values as a NumPy array, or None if they are not to be had, as of a PRNG key."""
    import numpy as np

    if library == "torch":
        return _tensor_values(value)
    if library == "scipy":
        return value.tocoo().data
    if has_base(value, "numpy", "MaskedArray"):
        return value.compressed()
    try:
        return np.asarray(value)
    except TypeError:
        return None


def _tensor_values(tensor: Any) -> Any:
    with contextlib.suppress(TypeError, RuntimeError):
        return tensor.numpy()
    if tensor.is_meta or tensor.is_quantized:
        return None
    torch = sys.modules["torch"]
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    elif tensor.layout != torch.strided:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    tensor = tensor.cpu().resolve_conj().resolve_neg()
    with contextlib.suppress(TypeError):
        return tensor.numpy()
    with contextlib.suppress(TypeError, RuntimeError):  # a packed dtype, or a tensor subclass
        return tensor.to(torch.complex64 if tensor.is_complex() else torch.float32).numpy()
    return None


def count_non_finite(values: Any) -> tuple[int, int]:
    """How many of a NumPy array's values are NaN, and how many infinite."""
    import numpy as np

    if values.dtype.names:
        counts = [count_non_finite(values[name]) for name in values.dtype.names]
        return sum(nans for nans, _ in counts), sum(infinities for _, infinities in counts)
    if not is_inexact(values.dtype):
        return 0, 0
    return int(np.isnan(values).sum()), int(np.isinf(values).sum())
