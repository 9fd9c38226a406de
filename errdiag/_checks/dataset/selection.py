"""Which indices a scan is asked for: `--only`, then `--sample`, then `--limit`, then `--shard`."""

from __future__ import annotations

import bisect
import random
import re
import sys
from dataclasses import dataclass

from errdiag._checks.dataset.controller.ledger import Backlog
from errdiag._checks.dataset.job import TargetInfo
from errdiag._core.index_list import IndexList, read_index_list
from errdiag._core.ranges import IndexSet, merge_ranges, parse_ranges
from errdiag._core.text import counted
from errdiag._settings import ScanConfig
from errdiag.errors import ConfigError


@dataclass(frozen=True)
class Shard:
    number: int  # from 1
    count: int

    @classmethod
    def parse(cls, text: str) -> Shard:
        match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise ConfigError(
                f"--shard {text} is not K/N with K from 1 to N",
                hint="The first of four is 1/4. Number a job array from 1: --array=1-4.",
            )
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"


class Selection:
    """Whether an index is among sorted runs; None selects everything."""

    def __init__(self, runs: list[range] | None) -> None:
        self._runs = runs
        self._stops = [run.stop for run in runs or ()]
        self.end = self._stops[-1] if self._stops else None

    def __contains__(self, index: int) -> bool:
        if self._runs is None:
            return True
        position = bisect.bisect_right(self._stops, index)
        return position < len(self._runs) and index in self._runs[position]


def read_only(text: str | None) -> IndexList | None:
    """The indices of `--only`, read before any work starts."""
    if text is None:
        return None
    is_file = text.startswith("@")
    listed = read_index_list(text[1:]) if is_file else IndexList(parse_ranges(text, "--only"))
    if not listed.runs:
        raise ConfigError(
            f"--only {text} names no index, so nothing would be checked",
            hint="Leave out --only to scan everything.",
        )
    return listed


def select(listed: IndexList | None, config: ScanConfig, info: TargetInfo) -> list[range] | None:
    """Sorted runs, or None for all of a stream."""
    only = listed.runs if listed else None
    if listed and listed.has_header and info.unit != "sample":
        raise ConfigError(
            f"--only {config.only} lists samples, and {info.name} is scanned by the {info.unit}",
            hint="Scan the dataset itself: pass --no-step, or name it as file.py:LOADER.dataset.",
        )
    if listed and len({listed.length, info.length} - {None}) > 1:
        raise ConfigError(
            f"--only {config.only} was made for a dataset of length {listed.length:,}, and "
            f"{info.name} has {counted(info.length or 0, 'sample')}",
            hint="Its indices now name other samples. Scan the whole dataset again.",
        )
    if only and info.is_indexed and info.length is not None and only[-1].stop > info.length:
        raise ConfigError(
            f"--only names index {only[-1].stop - 1}, but {info.name} has "
            f"{counted(info.length, info.unit)}",
            hint="Indices count from 0. Check that the list was made for this dataset.",
        )
    runs = only
    if runs is None and (info.is_indexed or config.sample):
        if info.length is None:
            raise ConfigError(
                f"--sample needs a length, and {info.name} is a stream without one",
                hint="Use --limit to read its first items.",
            )
        runs = [range(info.length)]
    if runs and config.sample:
        runs = _sample(runs, config.sample, config.seed or 0)
    if config.limit:
        runs = Backlog(runs or [range(sys.maxsize)]).take(config.limit)
    return runs


def share_of(runs: list[range], shard: Shard) -> list[range]:
    """The shard's stretch of the selection."""
    backlog = Backlog(runs)
    start, stop = (backlog.size * n // shard.count for n in (shard.number - 1, shard.number))
    if start == stop:
        raise ConfigError(
            f"shard {shard} of {counted(backlog.size, 'sample')} is empty", hint="Use fewer shards."
        )
    backlog.take(start)
    return backlog.take(stop - start)


def size_of(runs: list[range]) -> int:
    return sum(map(len, runs))


def without(runs: list[range], indices: IndexSet) -> list[range]:
    """The sorted `runs` less `indices`. The runs may be too long to make a set of."""
    rest: list[range] = []
    holes = indices.ranges()
    hole = next(holes, None)
    for run in runs:
        while run and hole is not None and hole.start < run.stop:
            rest.append(range(run.start, hole.start))
            run = range(max(run.start, hole.stop), run.stop)
            if run:
                hole = next(holes, None)
        rest.append(run)
    return [run for run in rest if run]


def _sample(runs: list[range], count: int, seed: int) -> list[range]:
    backlog = Backlog(runs)
    if count >= backlog.size:
        return runs
    picked, passed = [], 0
    for position in sorted(random.Random(seed).sample(range(backlog.size), count)):
        backlog.take(position - passed)
        picked += backlog.take(1)
        passed = position + 1
    return merge_ranges(picked)
