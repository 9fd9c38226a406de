"""Says who waits for whom in a job that stands still, from its processes' records."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from errdiag._checks.run.records import THREAD, CollectiveCall, Look, ProcessRecord, RunFault
from errdiag._checks.run.roles import has_given_up
from errdiag._core.failure import Failure, Location
from errdiag._core.hint import Hint
from errdiag._core.ranges import IndexSet, format_ranges
from errdiag._core.text import counted, duration

RankedFault = tuple[int | None, RunFault]
Item = TypeVar("Item")

_MOST_PLACES = 3
_MOST_RUNS = 6
_HAS_ONE_SIZE = re.compile(r"all_reduce$|broadcast$|_base$")
_STUCK = Hint(
    "The line waits for something that does not come, or loops for ever.",
    "Find what it waits for, or raise --stall and --timeout if it is only slow.",
)
_BAD_SAMPLE = Hint(
    "Reading this sample does not return.",
    "Run the command under `errdiag scan --` to list every sample that hangs.",
    runs_errdiag=True,
)
_ALL_WAIT = Hint(
    "Every rank has entered the collective, and it does not finish.",
    "Check the network between the nodes, and each GPU with nvidia-smi.",
)
_LEFT = Hint(
    "The ranks must call the same collectives.",
    "Give every rank the same number of batches, and stop them all on the same condition.",
)


def diagnose_stall(
    trainers: Sequence[ProcessRecord], seconds: float, since: float
) -> list[RankedFault]:
    """The faults of those that the others wait for. None if a rank has died: that is the cause."""
    if odd_ones := desync(trainers, since):
        return odd_ones
    living = _present(trainers)
    waiting = [record for record in living if _wait_of(record)]
    late = [record for record in living if not _wait_of(record)]
    ranks = {record.rank for record in living}
    gone = [r for r in trainers if r.ended and r.rank is not None and r.rank not in ranks]
    lead = f"there was no progress for {duration(seconds)}"
    others = f", while {_places(waiting, _waiting_in)}" if waiting else ""
    if gone and waiting and not late:
        left = [record for record in gone if record.has_said_goodbye and not record.death]
        message = f"{lead}: {_subject(left, 'has', 'have')} finished{others}" if left else ""
        failure = Failure("hang", message, kind="left", hint=_LEFT)
        faults = [(r.rank, RunFault(failure=failure, time=since, step=r.steps)) for r in left]
        return faults if len(left) == len(gone) else []
    if not waiting and len(living) > 1:
        late = _odd_ones_out(living)
        rest = [record for record in living if record not in late]
        others = f", while {_places(rest, _standing_at)}" if rest else ""
    if not late:
        message = f"{lead}: {_places(waiting, _waiting_in)}"
        return [_hang(record, message, _ALL_WAIT, since) for record in waiting]
    message = f"{lead}: {_places(late, _standing_at)}{others}"
    return [_hang(record, message, _STUCK, since) for record in late]


def desync(trainers: Sequence[ProcessRecord], when: float) -> list[RankedFault]:
    """The ranks whose collective is not that of the others with the same number."""
    calls: dict[tuple[int, str], list[tuple[ProcessRecord, CollectiveCall]]] = defaultdict(list)
    for record in trainers:
        for call in record.collectives:
            if call.number:
                calls[call.number, call.group].append((record, call))
    for _, same_number in sorted(calls.items()):
        sides = _grouped(same_number, lambda pair: _form(pair[1]))
        if len(sides) > 1:
            usual, *odd = sorted(sides, key=_how_usual, reverse=True)
            return [fault for side in odd for fault in _desync(side, usual, when)]
    return []


def stack_lines(trainers: Sequence[ProcessRecord]) -> Iterator[str]:
    """Every rank's stack, once for all those that share it."""
    living = sorted(_present(trainers), key=lambda record: record.rank or 0)
    for alike in _grouped(living, lambda record: (_place(record), _wait_of(record) is None)):
        record = alike[0]
        wait = _wait_of(record)
        doing = f", in {wait[0]}" if wait else ", reading data" if _look(record).fetches else ""
        who = name_ranks(each.rank for each in alike)
        yield f"  {who}, after {counted(record.steps, 'step')}{doing}:"
        for at in _place(record):
            yield f"    {at} in {at.function}" + (f": {at.source}" if at.source else "")


def name_ranks(ranks: Iterable[int | None]) -> str:
    """`rank 2`, `ranks 0 and 2-7`, or `the job` if it has none."""
    indices = IndexSet(rank for rank in ranks if rank is not None)
    if not indices:
        return "the job"
    runs = [format_ranges([run]) for run in islice(indices.ranges(), _MOST_RUNS + 1)]
    runs[_MOST_RUNS:] = ["others"] * (len(runs) > _MOST_RUNS)
    listed = f"{', '.join(runs[:-1])} and {runs[-1]}" if len(runs) > 1 else runs[0]
    return f"rank{'s' * (len(indices) > 1)} {listed}"


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _present(trainers: Sequence[ProcessRecord]) -> list[ProcessRecord]:
    """Those that are there to look at, or have only just stopped waiting."""
    latest = max((record.started for record in trainers), default=0.0)
    gave_up = (r for r in trainers if has_given_up(r) and (r.ended or latest) >= latest)
    return [*gave_up, *(r for r in trainers if r.look and not (r.ended or has_given_up(r)))]


def _look(record: ProcessRecord) -> Look:
    return record.look or Look()


def _place(record: ProcessRecord) -> tuple[Location, ...]:
    if record.death:
        return record.death.failure.locations
    look = _look(record)
    return look.fetches[0].failure.locations if look.fetches else look.locations


def _wait_of(record: ProcessRecord) -> tuple[str, Location | None] | None:
    """The collective that it has entered and not left, and from which line."""
    look = _look(record)
    pending = next((call for call in record.collectives if not call.is_done), None)
    pending = record.collectives[-1] if has_given_up(record) else pending
    name = pending.name if pending else look.waits_in
    lines = (pending.locations if pending else ()) or look.locations
    return (name, next(iter(lines), None)) if name and not look.fetches else None


def _odd_ones_out(living: list[ProcessRecord]) -> list[ProcessRecord]:
    """With no word of collectives: those that read data, are behind, or stand apart."""
    if reading := [record for record in living if _look(record).fetches]:
        return reading
    fewest = min(record.steps for record in living)
    behind = [record for record in living if record.steps == fewest]
    groups = _grouped(behind, lambda record: _place(record)[:1])
    smallest = min(map(len, groups))
    return [record for group in groups if len(group) == smallest for record in group]


def _subject(records: Sequence[ProcessRecord], singular: str, plural: str) -> str:
    ranks = {record.rank for record in records}
    return f"{name_ranks(ranks)} {plural if len(ranks) > 1 else singular}"


def _places(records: Sequence[ProcessRecord], phrase: Callable[[list[ProcessRecord]], str]) -> str:
    groups = _grouped(records, lambda record: _wait_of(record) or _place(record)[:1])
    more = ", and others elsewhere" * (len(groups) > _MOST_PLACES)
    return " and ".join(map(phrase, groups[:_MOST_PLACES])) + more


def _standing_at(alike: list[ProcessRecord]) -> str:
    where = f"at {place[0]}" if (place := _place(alike[0])) else "in code that shows no stack"
    pinned = [f for record in alike for f in _look(record).fetches if f.is_pinned]
    what = f"reading sample {pinned[0].samples[0]} " if pinned else ""
    return f"{_subject(alike, 'is', 'are')} {what}{where}"


def _waiting_in(alike: list[ProcessRecord]) -> str:
    name, at = _wait_of(alike[0]) or ("", None)
    return f"{_subject(alike, 'waits', 'wait')} in {name}" + (f" at {at}" if at else "")


def _hang(record: ProcessRecord, message: str, hint: Hint, since: float) -> RankedFault:
    fetches = _look(record).fetches
    failure = Failure("hang", message, locations=_place(record), hint=hint, context=_clues(record))
    fault = RunFault(failure=failure, time=since, step=record.steps)
    if fetches:
        is_pinned = all(fetch.is_pinned for fetch in fetches)
        samples = sorted({index for fetch in fetches for index in fetch.samples})
        failure = replace(failure, hint=_BAD_SAMPLE, phase="data", path=fetches[0].failure.path)
        fault = replace(fault, failure=failure, samples=samples, is_pinned=is_pinned)
    return record.rank, fault


def _clues(record: ProcessRecord) -> dict[str, str]:
    """What happened earlier, and may be the reason."""
    clues = {}
    if thread := record.faults.get(THREAD):
        failure = thread.failure
        where = f" at {failure.locations[0]}" if failure.locations else ""
        clues["dead_thread"] = f"{failure.exception_type}{where}: {failure.message:.200}"
    return clues


def _form(call: CollectiveCall) -> Hashable:
    return call.name, call.sizes if _HAS_ONE_SIZE.search(call.name) else None


def _how_usual(side: list[tuple[ProcessRecord, CollectiveCall]]) -> tuple[int, ...]:
    """The majority. Of two halves, the one that skipped fewer batches, or repeats itself."""
    record, call = side[0]
    repeats = sum(_form(earlier) == _form(call) for earlier in record.collectives)
    return len(side), record.backwards - record.batches, repeats, -(record.rank or 0)


def _desync(
    odd: list[tuple[ProcessRecord, CollectiveCall]],
    usual: list[tuple[ProcessRecord, CollectiveCall]],
    when: float,
) -> Iterator[RankedFault]:
    def doing(side: list[tuple[ProcessRecord, CollectiveCall]]) -> str:
        call = side[0][1]
        sizes = f" of size {call.sizes}" if odd[0][1].name == usual[0][1].name else ""
        where = f" at {call.locations[0]}" if call.locations else ""
        return (
            f"{_subject([record for record, _ in side], 'is', 'are')} in {call.name}{sizes}{where}"
        )

    message = f"the ranks are in different collectives: {doing(odd)}, while {doing(usual)}"
    others = usual[0][0]
    for record, call in odd:
        context = _clues(record)
        if record.batches != others.batches or record.backwards != others.backwards:
            context["work_done"] = f"{_work(record)}, against {_work(others)} on rank {others.rank}"
        failure = Failure("desync", message, locations=call.locations, context=context)
        yield record.rank, RunFault(failure=failure, time=when, step=record.steps)


def _work(record: ProcessRecord) -> str:
    return f"{counted(record.batches, 'batch')} and {record.backwards:,} backward passes"
