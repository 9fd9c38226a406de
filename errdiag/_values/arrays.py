"""What kind of array or table a value is, and what it holds. Imports only what it brought along."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

from errdiag._values.classes import has_base, is_user_class

_MOST_COLUMNS = 256  # a wider DataFrame is a matrix
_LARGEST_LAZY = 1 << 26  # elements; an array on disk may be larger than memory
_LIBRARIES = (
    ("numpy", "ndarray", "numpy"),
    ("numpy", "generic", "numpy"),
    ("torch", "Tensor", "torch"),
    ("pyarrow", "Array", "arrow"),
    ("pyarrow", "ChunkedArray", "arrow"),
    ("pyarrow", "Scalar", "arrow"),
    ("polars", "Series", "polars"),
)


def library_of(value: object) -> str | None:
    """Which library's array `value` is, if it is one. "other" is any that NumPy can convert."""
    for package, name, library in _LIBRARIES:
        if has_base(value, package, name):
            return library
    if "jax" in sys.modules and isinstance(value, getattr(sys.modules["jax"], "Array", ())):
        return "jax"
    if has_base(value, "scipy") and hasattr(value, "tocoo"):
        return "scipy"
    cls = type(value)
    converts = hasattr(cls, "__array__") and not is_user_class(cls) and hasattr(value, "shape")
    return "other" if converts and not _is_table(value) else None


def columns_of(value: Any) -> dict[Any, Any] | None:
    """The columns of an Arrow, polars or pandas table."""
    if not _is_table(value):
        return None
    if has_base(value, "pyarrow"):
        pairs = zip(value.schema.names, value.columns, strict=True)
    elif has_base(value, "polars"):
        pairs = zip(value.columns, value.get_columns(), strict=True)
    else:
        pairs = value.items()
    columns: dict[Any, Any] = {}
    for position, (name, column) in enumerate(pairs):
        columns[f"{name}#{position}" if name in columns else name] = column
    return columns


def _is_table(value: Any) -> bool:
    if has_base(value, "pandas", "DataFrame"):
        return len(value.columns) <= _MOST_COLUMNS
    is_arrow = has_base(value, "pyarrow", "Table") or has_base(value, "pyarrow", "RecordBatch")
    return is_arrow or has_base(value, "polars", "DataFrame")


def shape_of(value: Any, library: str) -> tuple[int, ...]:
    if library == "arrow":
        return () if has_base(value, "pyarrow", "Scalar") else (len(value),)
    if library == "torch" and value.is_nested:
        return (value.size(0),)
    return tuple(value.shape)


def dtype_of(value: Any, library: str) -> Any:
    """None for a column of nothing but nulls, which has no type of its own."""
    if library not in ("arrow", "polars"):
        return getattr(value, "dtype", "")
    name = str(value.type if library == "arrow" else value.dtype)
    # What is nested may be inferred anew for each batch, from the values that it happens to hold.
    return None if name.lower() == "null" else re.split(r"[<(]", name)[0]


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
    """The values as a NumPy array, without nulls or masked ones. None if they are not to be had."""
    import numpy as np

    if library == "torch":
        return _tensor_values(value)
    if library == "scipy":
        return value.tocoo().data
    if library in ("arrow", "polars"):
        parts = list(_arrow_parts(value) if library == "arrow" else _polars_parts(value))
        if len(parts) == 1:
            return parts[0]
        return np.fromiter(parts, object, len(parts))
    if has_base(value, "numpy", "MaskedArray"):
        return value.compressed()
    if library == "jax" and str(value.dtype).startswith("key<"):
        value = sys.modules["jax"].random.key_data(value)
    try:
        if library == "other" and math.prod(value.shape) > _LARGEST_LAZY:
            return None
        return np.asarray(value)
    except (TypeError, RuntimeError):  # it is on a device, or refuses to be made dense
        return None


def _arrow_parts(column: Any) -> Iterator[Any]:
    """The flat arrays inside a column, however its lists and structs are nested."""
    import numpy as np

    arrow = sys.modules["pyarrow"]
    if isinstance(column, arrow.Scalar):
        column = arrow.repeat(column, 1)
    if isinstance(column, arrow.ChunkedArray):
        inner = column.chunks
    elif isinstance(column, arrow.ExtensionArray):
        inner = [column.storage]
    elif isinstance(column, arrow.DictionaryArray):
        inner = [column.dictionary_decode()]
    elif isinstance(column, arrow.StructArray):
        inner = column.flatten()
    elif hasattr(column, "flatten") and not isinstance(column, arrow.MapArray):
        inner = [column.flatten()]  # unlike `values`, this heeds a slice's bounds
    elif column.type.num_fields:
        yield np.fromiter(column.to_pylist(), object, len(column))
        return
    else:
        yield column.drop_null().to_numpy(zero_copy_only=False)
        return
    for part in inner:
        yield from _arrow_parts(part)


def _polars_parts(column: Any) -> Iterator[Any]:
    column = column.drop_nulls()
    if not column.dtype.is_nested():
        yield column.to_numpy()
    elif hasattr(column.dtype, "fields"):
        for part in column.struct.unnest().get_columns():
            yield from _polars_parts(part)
    else:
        yield from _polars_parts(column.explode())


def _tensor_values(tensor: Any) -> Any:
    with contextlib.suppress(TypeError, RuntimeError):
        return tensor.numpy()
    if tensor.is_meta:
        return None
    if tensor.is_quantized:
        return tensor.int_repr().numpy()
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
