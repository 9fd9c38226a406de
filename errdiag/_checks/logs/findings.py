"""From the verdict to the report's findings."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from itertools import islice

from errdiag._checks.logs.advice import as_advice, general_hint
from errdiag._checks.logs.fate import Fate
from errdiag._checks.logs.judging.blame import Verdict
from errdiag._checks.logs.judging.record import ECHOES, Record
from errdiag._core.report import Finding
from errdiag._core.rules import RULES
from errdiag._diagnose.grouping import group_key, rank_findings, to_finding

_ROOT_EVIDENCE = 3
_FIX_THE_LINE = "Fix the line shown, or the value that reached it."


def findings_of(verdict: Verdict) -> list[Finding]:
    groups: dict[Hashable, list[Record]] = {}
    for record in verdict.records:  # the root comes first
        groups.setdefault((group_key(record.failure), record.is_fatal), []).append(record)
    # Of two groups that differ only in severity, the error keeps the plain fingerprint.
    return rank_findings(_finding(records, verdict.root) for records in groups.values())


def _finding(records: list[Record], root: Record | None) -> Finding:
    first = records[0]
    failure = dataclasses.replace(first.failure, severity="error" if first.is_fatal else "warning")
    finding = to_finding(failure, sum(record.incident.count for record in records))
    finding.root_cause = first is root
    finding.ranks = sorted({rank for record in records for rank in record.ranks}) or None
    evidence = dict.fromkeys((*first.evidence, *(record.evidence[0] for record in records)))
    finding.evidence = list(islice(evidence, _ROOT_EVIDENCE if first is root else 1))
    if finding.hint == RULES["exception"].hint:
        finding.hint = _FIX_THE_LINE
    command = first.incident.next_command
    finding.hint = general_hint(failure, command, was_outlived=not first.is_fatal) or finding.hint
    if command and first.is_fatal and first.role not in ECHOES and "errdiag " not in finding.hint:
        advice = as_advice(command)
        finding.hint += f" {advice[0].upper()}{advice[1:]}."
    context = {"outcome": _outcome(first, root), "host": first.host if first is root else None}
    finding.context = {name: value for name, value in context.items() if value} or None
    return finding


def _outcome(record: Record, root: Record | None) -> str | None:
    if not record.is_fatal:
        return "restarted" if record.fate is Fate.RESTARTED else "survived"
    return "victim" if record.role in ECHOES and record is not root else None
