"""Where a row of a dataset on disk came from, and which file broke the building of one."""

from __future__ import annotations

import bisect
import itertools
import traceback
from collections.abc import Callable
from typing import Any

from errdiag._core.items import Address
from errdiag._diagnose.capture import chain_of
from errdiag._sources.hugging_face.bad_lines import BadLines
from errdiag._sources.interface import ReadFault
from errdiag._values.classes import has_base


def locator_of(dataset: Any) -> Callable[[int], Address] | None:
    """Its Arrow file: the library keeps no record of the files that it was built from."""
    if not has_base(dataset, "datasets", "Dataset"):
        return None
    files, lengths = _arrow_files(dataset.data)
    ends = list(itertools.accumulate(lengths))

    def locate(index: int) -> Address:
        row = index if dataset._indices is None else dataset._indices.column(0)[index].as_py()
        if not files:
            return Address() if dataset._indices is None else Address(row=row)
        number = bisect.bisect_right(ends, row)
        return Address(files[number], row - (ends[number - 1] if number else 0))

    return locate


def _arrow_files(table: Any) -> tuple[list[str], list[int]]:
    """None of them if a table has been sliced, or lies in memory."""
    blocks = [block[0] for block in getattr(table, "blocks", [[table]])]
    are_whole = all(
        hasattr(block, "path")
        and not any(name in ("slice", "filter") for name, *_ in block.replays)
        for block in blocks
    )
    return ([block.path for block in blocks], list(map(len, blocks))) if are_whole else ([], [])


def broken_file(error: BaseException) -> tuple[str, str | None] | None:
    """The file that a builder was reading, and its first bad line."""
    for link in chain_of(error):
        for frame, _ in traceback.walk_tb(link.__traceback__):
            names = frame.f_locals
            is_builder = frame.f_globals.get("__name__", "").startswith("datasets.packaged_modules")
            if is_builder and isinstance(path := names.get("file"), str):
                file = path.get_origin() if hasattr(path, "get_origin") else path
                arguments = {n: [file] for n in ("base_files", "original_files") if n in names}
                read = getattr(names.get("self"), "_generate_tables", None)
                lines = BadLines.of(read, arguments | {"files_iterables": [[path]]})
                faults = (
                    (item for item in lines.after(0) if type(item) is ReadFault) if lines else ()
                )
                return str(file), next((fault.message for fault in faults), None)
    return None
