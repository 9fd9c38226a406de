"""Runs each benchmark beside its peers, and prints the tables of docs/performance.md.

Exits with 1 if a limit is exceeded. Every bench_*.py beside this file is an area.
"""

from __future__ import annotations

import argparse
import compileall
import importlib
import itertools
import operator
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import Growth, Row
from turns import in_turns

import errdiag

AREAS = sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")
)
HEADS = {
    "rows": ("Work", "errdiag", "Peer", "Peer's time", "Ratio", "Middle half", "At most"),
    "growth": ("Work", "Time", "Time at 10x", "Peak", "Peak at 10x", "At most"),
}
Line = tuple[tuple[str, ...], bool]  # the cells, and whether the limit held


def compare(row: Row, scratch: Path, repeats: int | None) -> Iterator[Line]:
    jobs = [row.ours, *(peer for peer, _ in row.peers)]
    # The machine drifts, so a ratio is taken within a round, and every other round is reversed.
    orders = itertools.islice(itertools.cycle((1, -1)), repeats or row.repeats)
    race = in_turns if row.takes_turns else lambda jobs, folder: [job.run(folder) for job in jobs]
    rounds = [[run.seconds for run in race(jobs[::way], scratch)][::way] for way in orders]
    ours, *theirs = zip(*rounds, strict=True)
    for (peer, limit), times in zip(row.peers, theirs, strict=True):
        ratios = sorted(map(operator.truediv, ours, times))
        ratio, quarter = statistics.median(ratios), len(ratios) // 4
        own, other = (f"{statistics.median(each):.2f} s" for each in (ours, times))
        spread = f"{ratios[quarter]:.2f} to {ratios[-1 - quarter]:.2f}"
        cells = (row.ours.name, own, peer.name, other, f"{ratio:.2f}", spread)
        yield (*cells, str(limit or "")), limit is None or ratio <= limit


def grow(growth: Growth, scratch: Path) -> Iterator[Line]:
    usual, tenfold = growth.usual.run(scratch), growth.tenfold.run(scratch)
    limits = {}
    if limit := growth.peak_limit_bytes:
        limits[f"{limit / 1e6:.0f} MB"] = tenfold.peak_bytes <= limit
    if ratio := growth.peak_limit_ratio:
        limits[f"{ratio}x"] = tenfold.peak_bytes <= ratio * usual.peak_bytes
    times = (f"{run.seconds:.2f} s" for run in (usual, tenfold))
    peaks = (f"{run.peak_bytes / 1e6:.0f} MB" for run in (usual, tenfold))
    yield (growth.name, *times, *peaks, ", ".join(limits)), all(limits.values())


def measure(table: str, area: str, options: argparse.Namespace) -> Iterator[Line]:
    cases = getattr(importlib.import_module(f"bench_{area}"), table, None)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for case in cases(scratch, options.scale) if cases else ():
            is_row = isinstance(case, Row)
            yield from compare(case, scratch, options.repeats) if is_row else grow(case, scratch)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("areas", nargs="*", default=AREAS, help=f"of {', '.join(AREAS)}")
    parser.add_argument("--only", choices=HEADS, help="one of the two tables")
    parser.add_argument("--repeats", type=int, help="rounds, in place of each row's own number")
    parser.add_argument("--scale", type=float, default=1.0, help="shrinks the inputs, for a trial")
    options = parser.parse_args()
    if unknown := set(options.areas) - set(AREAS):
        parser.error(f"no such area: {', '.join(sorted(unknown))}")
    compileall.compile_dir(Path(errdiag.__file__).parent, quiet=1)  # as an install does
    all_held = True
    for table in [options.only] if options.only else HEADS:
        print(f"\n| {' | '.join(HEADS[table])} |\n{'|---' * len(HEADS[table])}|")
        for area in options.areas:
            for cells, held in measure(table, area, options):
                print(f"| {' | '.join(cells)}{'' if held else ' (missed)'} |", flush=True)
                all_held &= held
    return 0 if all_held else 1


if __name__ == "__main__":
    sys.exit(main())
