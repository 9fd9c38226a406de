"""Arrow, polars and pandas tables: their columns, and the values in a column."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from errdiag._values.classes import has_base

_MOST_COLUMNS = 256  # a wider DataFrame is a matrix


def has_columns(value: Any) -> bool:
    if has_base(value, "pandas", "DataFrame"):
        return len(value.columns) <= _MOST_COLUMNS
    is_arrow = has_base(value, "pyarrow", "Table") or has_base(value, "pyarrow", "RecordBatch")
    return is_arrow or has_base(value, "polars", "DataFrame")


def columns_of(value: Any) -> dict[Any, Any] | None:
    """The columns of an Arrow, polars or pandas table."""
    if not has_columns(value):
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


def column_values(column: Any) -> Any:
    """An Arrow or polars column as a NumPy array without nulls, or an array of its flat parts."""
    import numpy as np

    parts = list(_arrow_parts(column) if has_base(column, "pyarrow") else _polars_parts(column))
    return parts[0] if len(parts) == 1 else np.fromiter(parts, object, len(parts))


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
