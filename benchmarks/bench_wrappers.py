"""What a wrapper adds to a healthy fetch. The limit is one microsecond.

In the table, the peer makes the same fetches with no wrapper and then sleeps a microsecond for
each, so a ratio under 1.0 means that the limit holds. Run as a script, this file prints the
nanoseconds themselves.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import Job, Row, Run

KINDS = ("map-style", "map-style with skip=", "stream", "MapDataPipe", "IterDataPipe")
FETCHES = 3_000_000
LIMIT_SECONDS = 1e-6


def rows(scratch: Path, scale: float) -> Iterator[Row]:
    fetches = int(FETCHES * scale)

    def is_right(run: Run) -> bool:
        return run.exit_code == 0 and run.stdout.strip() == str(sum(range(fetches)))

    for kind in ("map-style with skip=", "stream"):
        command = [sys.executable, Path(__file__).resolve(), kind, str(fetches)]
        ours = Job(f"{fetches:,} wrapped fetches, {kind}", [*command, "wrapped"], is_right)
        peer = Job("unwrapped, plus 1 µs each", [*command, "bare"], is_right)
        yield Row(ours, [(peer, 1.0)])


def make(kind: str, fetches: int) -> tuple[Any, Any]:
    """A dataset of numbers, and the same one wrapped."""
    from torch.utils.data.datapipes.iter import IterableWrapper
    from torch.utils.data.datapipes.map import SequenceWrapper

    import errdiag

    class Stream:
        def __iter__(self) -> Iterator[int]:
            yield from range(fetches)

    # The skipped index lies past those fetched, so that every fetch is healthy.
    datasets = {
        "stream": Stream(),
        "MapDataPipe": SequenceWrapper(range(fetches)),
        "IterDataPipe": IterableWrapper(range(fetches)),
    }
    bare = datasets.get(kind, range(fetches + 1))
    return bare, errdiag.error_handling_dataset(bare, skip=[fetches] if "skip" in kind else None)


def fetch_all(kind: str, dataset: Any, fetches: int) -> int:
    if kind in ("stream", "IterDataPipe"):
        return sum(dataset)
    return sum(dataset[index] for index in range(fetches))


def added_seconds(kind: str, fetches: int = 200_000, repeats: int = 7) -> float:
    def cpu_seconds(dataset: Any) -> float:
        started = time.process_time()
        assert fetch_all(kind, dataset, fetches) == sum(range(fetches))
        return time.process_time() - started

    pair = make(kind, fetches)
    rounds = [[cpu_seconds(dataset) for dataset in pair] for _ in range(repeats)]
    bare, wrapped = (sorted(times)[repeats // 2] for times in zip(*rounds, strict=True))
    return (wrapped - bare) / fetches


def main() -> int:
    if len(sys.argv) == 1:
        added = {kind: added_seconds(kind) for kind in KINDS}
        print("| Wrapper | Added to a fetch |\n|---|---|")
        for kind, seconds in added.items():
            print(f"| {kind} | {seconds * 1e9:.0f} ns |")
        return int(max(added.values()) >= LIMIT_SECONDS)
    kind, fetches, is_wrapped = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "wrapped"
    print(fetch_all(kind, make(kind, fetches)[is_wrapped], fetches))
    if not is_wrapped:
        time.sleep(fetches * LIMIT_SECONDS)
    return 0


if __name__ == "__main__":
    sys.exit(main())
