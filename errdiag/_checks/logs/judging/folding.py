"""One death is told many times: by the rank, its libraries and its launcher. This joins them."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterable

from errdiag._checks.logs.fate import Fate
from errdiag._checks.logs.incident import Gravity
from errdiag._checks.logs.judging.exits import match_exits, newsworthy, with_memory_kills
from errdiag._checks.logs.judging.record import ECHOES, Record
from errdiag._diagnose.grouping import group_key


def fold(records: Iterable[Record]) -> list[Record]:
    """What is left of `records` when each failure of each process stands once."""
    records = list(records)
    told = _without_repeats([record for record in records if record.role != "exit"])
    exits = match_exits([record for record in records if record.role == "exit"], told)
    stories: dict[Hashable, list[Record]] = defaultdict(list)
    for record in told:
        stories[record if record.is_job_wide else record.process].append(record)
    told = [record for story in stories.values() for record in _point_of(story)]
    return with_memory_kills(told + newsworthy(exits, told))


def _without_repeats(records: list[Record]) -> list[Record]:
    """A traceback takes in its copies and the messages of its kind; a rank's, those of no rank."""
    kept: list[Record] = []
    index: dict[tuple[Hashable, Hashable], Record] = {}  # by topic, and by process, roster or None
    for record in sorted(records, key=_fullest_first):
        incident, roster = record.incident, record.log.roster
        group = group_key(record.failure)
        topic = group if incident.has_traceback else record.kind or group
        keeper = index.get((topic, record.process))
        if keeper is None and not record.ranks:
            keeper = index.get(
                (topic, None if incident.retold or record.role == "stop" else roster)
            )
        elif keeper is None and not incident.has_traceback:
            unranked = index.get((topic, (roster, incident.line.speaker.channel)))
            if unranked and not unranked.ranks:  # only the message names the rank
                keeper, unranked.ranks = unranked, set(record.ranks)
        if keeper:
            keeper.absorb(record)
            continue
        kept.append(record)
        for topic in filter(None, (group, record.kind)):
            for scope in (record.process, None, roster if record.ranks else None):
                index.setdefault((topic, scope), record)
    return kept


def _fullest_first(record: Record) -> tuple[bool, bool, bool, bool, int]:
    incident = record.incident
    is_mild = incident.gravity <= Gravity.MILD
    return not incident.has_traceback, not record.ranks, incident.retold, is_mild, record.number


def _point_of(story: list[Record]) -> list[Record]:
    """Of all that one process said, what it failed of. That absorbs what merely followed."""
    story.sort(key=lambda record: (record.incident.retold, record.number))
    echoes = [record for record in story if record.role in ECHOES]
    echo = min(echoes, key=lambda r: (not r.incident.has_traceback, r.number), default=None)
    faults = _own_faults(story, echo)
    main = faults[0] if faults else echo or next((r for r in story if not r.is_mild), story[0])
    is_one_process = _is_one_process(story[0])
    kept, distinct = [main], set(faults)
    for record in story:
        if record is main:
            continue
        if record.role in ECHOES:  # with no rank to go by, each may be another process's
            stands = not story[0].ranks and record.incident.has_traceback
            stands |= record is echo and not is_one_process
        else:
            is_consequence = is_one_process and main.category == "hardware"
            is_vague = record.failure.rule == "logged-error"
            stands = record.is_side_issue or record.is_mild
            stands |= record in distinct and not is_vague and not is_consequence
        if stands:
            kept.append(record)
        else:
            locations = main.failure.locations or record.failure.locations
            main.failure = dataclasses.replace(main.failure, locations=locations)
            main.absorb(record)
    return kept


def _own_faults(story: list[Record], echo: Record | None) -> list[Record]:
    """The likeliest first. Marks the exceptions that the process got past."""
    faults = [r for r in story if r.role in ("fault", "suspect") and not r.is_mild]
    if not all(record.is_remark or record.is_mild for record in story):
        faults = [record for record in faults if not record.is_remark]
    last = story[-1]
    if _is_one_process(last) and last.role != "symptom" and last.failure.rule != "logged-error":
        for record in faults:
            is_caught = record.fate is Fate.OPEN and record.failure.rule != "system-fault"
            record.is_side_issue = is_caught and record.number < last.number
    if echo and echo.ranks and echo.fate is Fate.DIED:  # what follows is a failed cleaning up
        faults = [r for r in faults if r.kind or not echo.precedes(r)]
    faults = [record for record in faults if not record.is_side_issue]
    return sorted(
        faults, key=lambda r: (r.category != "hardware", r.failure.rule == "logged-error")
    )


def _is_one_process(record: Record) -> bool:
    return bool(record.ranks) or not record.log.roster.is_shared(record.incident.who)
