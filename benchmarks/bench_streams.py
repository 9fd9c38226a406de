"""`errdiag scan` of a sharded stream, beside one epoch of it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import ERRDIAG, Job, Row, Run

STREAM = """
from datasets import load_dataset

dataset = load_dataset(
    "parquet", data_files="tokens/*.parquet", split="train", streaming=True, cache_dir="cache"
).with_format("torch")
"""
EPOCH = """
from torch.utils.data import DataLoader
from token_stream import dataset
print(sum(len(batch["input_ids"]) for batch in DataLoader(dataset, 256, num_workers=2)))
"""
FILES, TOKENS = 8, 256


def rows(scratch: Path, scale: float) -> Iterator[Row]:
    each = int(200_000 * scale) // FILES
    count = each * FILES
    _write_tokens(scratch / "tokens", each)
    (scratch / "token_stream.py").write_text(STREAM)

    def is_right(run: Run) -> bool:
        return (run.report()["checked"], run.report()["passed"]) == (count, True)

    name = f"`scan`, {count:,} rows of {TOKENS} tokens streamed from {FILES} Parquet files"
    scan = Job(name, [ERRDIAG, "scan", "token_stream.py", "--format", "json"], is_right)
    epoch = Job(
        "a DataLoader epoch, 2 workers, batches of 256",
        [sys.executable, "-c", EPOCH],
        lambda run: run.stdout.strip() == str(count),
    )
    yield Row(scan, [(epoch, 0.9)])


def _write_tokens(folder: Path, each: int) -> None:
    folder.mkdir()
    generator = np.random.default_rng(0)
    offsets = np.arange(each + 1, dtype=np.int32) * TOKENS
    for number in range(FILES):
        ids = generator.integers(0, 50_000, each * TOKENS, np.int32)
        columns = {"input_ids": ids, "attention_mask": np.ones_like(ids, np.int8)}
        table = pa.table({k: pa.ListArray.from_arrays(offsets, v) for k, v in columns.items()})
        pq.write_table(table, folder / f"{number}.parquet", row_group_size=5000)
