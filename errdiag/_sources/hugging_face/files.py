"""Reads one file of a stream with the library's own builder, and goes on where that gives up."""

from __future__ import annotations

import copy
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from errdiag._sources.hugging_face.bad_lines import BadLines
from errdiag._sources.interface import ReadFault

#: The arguments of the packaged builders that hold a shard's path, the most telling first.
_PATH_ARGUMENTS = ("original_files", "base_files", "files", "tar_paths")


def reader_name(leaf: Any) -> str:
    """The attribute that holds a leaf's generator."""
    return "generate_tables_fn" if hasattr(leaf, "generate_tables_fn") else "generate_examples_fn"


def shard_arguments(leaf: Any) -> list[dict[str, Any]]:
    split = sys.modules["datasets.utils.sharding"]._split_gen_kwargs
    return list(split(leaf.kwargs, max_num_jobs=leaf.num_shards))


def file_of(arguments: dict[str, Any]) -> str | None:
    """A generator of the user's names its arguments as it likes."""
    names = [name for name in _PATH_ARGUMENTS if name in arguments] or list(arguments)
    for value in (arguments[name] for name in names):
        if isinstance(value, list) and len(value) == 1:
            path = value[0][0] if isinstance(value[0], tuple) else value[0]
            if isinstance(path, str | os.PathLike):
                return os.fspath(path)
    return None


def name_of(arguments: dict[str, Any]) -> str:
    """With no file, a shard is known by its objects, which no shuffle or split copies."""
    own = (value[0] for value in arguments.values() if isinstance(value, list) and value)
    return file_of(arguments) or f"shard of {[id(value) for value in own]}"


def rows_before(read: Any, arguments: dict[str, Any]) -> int:
    """In the file, for a shard that `reshard` has made of one row group of it."""
    (groups,) = arguments.get("row_groups_list") or [None]
    if not groups:
        return 0
    with read.__globals__.get("open", open)(file_of(arguments), "rb") as file:
        metadata = sys.modules["pyarrow.parquet"].read_metadata(file)
    return sum(metadata.row_group(number).num_rows for number in range(groups[0]))


def read_tables(read: Callable[..., Any], arguments: dict[str, Any]) -> Iterator[Any]:
    """A shard's tables, with a `ReadFault` for each bad line, and one for a file that gives out."""
    builder, count = getattr(read, "__self__", None), 0
    config = getattr(builder, "config", None)
    is_lenient = getattr(config, "on_bad_files", "error") != "error"
    if is_lenient:
        strict: Any = object.__new__(type(builder))  # a copy would share its attributes
        vars(strict).update(vars(builder), config=copy.copy(config))
        strict.config.on_bad_files = "error"
        read = getattr(strict, read.__name__)
    try:
        for _, table in read(**arguments):
            count += len(table)
            yield table
        return
    except Exception as error:
        is_hidden = is_lenient and isinstance(error, ValueError)
        fault = ReadFault(error, is_of_the_file=True, handling="dropped" if is_hidden else None)
    lines = BadLines.of(read, arguments)
    if lines is not None:
        yield from lines.after(count)
    if lines is None or lines.error or not lines.found:
        yield dataclasses.replace(fault, error=lines.error) if lines and lines.error else fault
