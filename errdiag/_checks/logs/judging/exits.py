"""Joins what launchers saw, an exit code or a signal, to what the process itself said."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable

from errdiag._checks.logs.fate import Fate
from errdiag._checks.logs.incident import Gravity
from errdiag._checks.logs.judging.record import ECHOES, Record
from errdiag._checks.logs.parsers.endings import memory_kill

_SIGABRT, _SIGKILL, _SIGTERM = -6, -9, -15
_MOST_UNRANKED = 64
_RANK_BY_LAUNCHER = "The traceback names no rank; this is the one that the launcher saw fail first."


def match_exits(exits: list[Record], told: list[Record]) -> list[Record]:
    """Let the records in `told` absorb the exits that they explain, and return the others."""
    return _match_unranked(_match_by_rank(_once_each(exits), told), told)


def _once_each(exits: list[Record]) -> list[Record]:
    kept: dict[Hashable, Record] = {}
    for record in sorted(exits, key=lambda r: r.kind != "memory-kill"):
        key = record.process if record.ranks else (record.process, record.kind)
        if kept.setdefault(key, record) is not record:
            kept[key].absorb(record)
    return list(kept.values())


def _explains(record: Record, ending: Record) -> bool:
    """Whether a process that said `record` would end as `ending` says."""
    code, own_code = ending.incident.exit_code or 0, record.incident.exit_code
    if record.is_job_wide:
        return False
    if own_code is not None:
        return own_code == code
    if code > 0:
        return record.role not in ECHOES or code == 1 or bool(record.ranks)
    if record.ranks and (record.fate is Fate.DIED or record.role in ECHOES):
        return True
    return code == _SIGABRT and record.incident.gravity > Gravity.MILD


def _match_by_rank(exits: list[Record], told: list[Record]) -> list[Record]:
    by_rank: dict[Hashable, list[Record]] = defaultdict(list)
    for record in told:
        by_rank[record.process].append(record)
    left = []
    for ending in exits:
        own = by_rank.get(ending.process, ()) if ending.ranks else ()
        if fitting := [record for record in own if _explains(record, ending)]:
            max(fitting, key=lambda r: (r.incident.gravity, r.number)).absorb(ending)
        else:
            left.append(ending)
    return left


def _match_unranked(exits: list[Record], told: list[Record]) -> list[Record]:
    """Give a traceback that names no rank one that the launcher saw fail without a word."""
    waiting: dict[Hashable, list[Record]] = defaultdict(list)
    for ending in sorted(exits, key=lambda r: (not r.first_seen, r.incident.retold, r.number)):
        if ending.ranks:
            waiting[ending.log.roster].append(ending)
    unranked = [record for record in told if not record.ranks and record.log.roster in waiting]
    unranked.sort(key=lambda r: (r.fate is Fate.OPEN, r.role in (*ECHOES, "symptom"), r.number))
    matched: set[Record] = set()
    for record in unranked[:_MOST_UNRANKED]:
        tasks = record.incident.line.speaker.task
        fitting = [
            ending
            for ending in waiting[record.log.roster]
            if ending not in matched
            and tasks in (None, ending.incident.who.task)
            and _explains(record, ending)
        ]
        taken = fitting[: record.incident.count] if record.incident.has_traceback else fitting
        if len(taken) < len(fitting) and record.role not in ECHOES:
            record.doubts.append(_RANK_BY_LAUNCHER)
        for ending in taken:
            record.ranks |= ending.ranks
            record.absorb(ending)
            matched.add(ending)
    return [ending for ending in exits if ending not in matched]


def newsworthy(exits: list[Record], told: list[Record]) -> list[Record]:
    """Those of the unmatched `exits` that are failures of their own.

    One of no rank is often that of a node's launcher, which only passes on a worker's failure.
    """
    in_order = sorted(told, key=lambda r: (r.incident.gravity, r.number))
    last_words = {r.log.roster: r for r in in_order if not r.is_loss and not r.is_mild}
    ranked = [ending for ending in exits if ending.ranks and not ending.incident.retold]
    codes = {record.incident.exit_code for record in (*told, *ranked)}
    is_stopped = any(record.role == "stop" for record in told)
    news = []
    for ending in exits:
        code = ending.incident.exit_code or 0
        is_ordered = is_stopped and code in (_SIGKILL, _SIGTERM) and ending.kind != "memory-kill"
        if ending.incident.retold or is_ordered:
            continue
        witness = last_words.get(ending.log.roster) or next(iter(ranked), None)
        if witness and not ending.ranks and (code > 0 or code == _SIGABRT):
            witness.absorb(ending)
        elif ending.ranks or code not in codes or ending.kind == "memory-kill":
            news.append(ending)
    return news


def with_memory_kills(records: list[Record]) -> list[Record]:
    """The scheduler's or the kernel's word on memory explains a bare SIGKILL."""
    notices = [r for r in records if r.kind == "memory-kill" and not r.incident.has_traceback]
    killed = [r for r in records if r.kind in ("SIGKILL", "worker-killed")]
    killed = killed or [r for r in notices if r.ranks] or notices[:1]
    spent = set(notices) - set(killed)
    if not spent:
        return records
    notice = min(spent, key=lambda record: record.number)
    verdict = memory_kill()
    for record in killed:
        record.absorb(notice)
        if record.kind == "worker-killed":
            record.failure = dataclasses.replace(record.failure, category=verdict.category)
        elif record.kind == "SIGKILL":
            record.failure = verdict
    return [record for record in records if record not in spent]
