"""The findings of a job: blame's verdict with steps and samples, and all that it lived past."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from errdiag._blame.case import Case
from errdiag._blame.events import Fate
from errdiag._blame.verdict import Verdict
from errdiag._checks.run.events import RecordedEvent
from errdiag._checks.run.records import (
    NON_FINITE,
    SHUFFLED,
    THREAD,
    NodeRecord,
    RunFault,
    caught_topic,
)
from errdiag._core.hint import Hint
from errdiag._core.ranges import IndexSet
from errdiag._core.report import INDEX_LIMIT, Finding
from errdiag._core.rules import RULES
from errdiag._diagnose.grouping import group_key, specific_hint, to_finding

_MOST_NAMED = 20
_MOST_EVIDENCE = 3
_TRACE = "Run the command under `reproduce` to find the operation and the sample."


def blamed(verdict: Verdict, nodes: Sequence[NodeRecord]) -> Iterator[Finding]:
    """A finding for each group of blame's cases. What the job outlived is a warning."""
    groups: dict[tuple[Hashable, bool], list[Case]] = defaultdict(list)
    for is_fatal, cases in ((True, verdict.fatal), (False, verdict.outlived)):
        for case in cases:
            groups[group_key(case.failure), is_fatal].append(case)
    for (_, is_fatal), alike in groups.items():
        first = alike[0]
        failure = replace(first.failure, severity="error" if is_fatal else "warning")
        finding = to_finding(failure, sum(case.event.count for case in alike))
        finding.root_cause = first is verdict.root
        finding.ranks = sorted({rank for case in alike for rank in case.ranks}) or None
        finding.evidence = first.evidence[:_MOST_EVIDENCE] or None
        finding.hint = str(advice_for(first, is_fatal=is_fatal))
        if first.is_victim or first.fate is Fate.RESTARTED:
            outcome = "victim" if is_fatal else "restarted"
            finding.context = {**failure.context, "outcome": outcome}
        faults = [case.event.fault for case in alike if isinstance(case.event, RecordedEvent)]
        if faults and not first.is_victim:
            _place(finding, faults, nodes)
        yield finding


def advice_for(case: Case, *, is_fatal: bool = True) -> str:
    if isinstance(case.event, RecordedEvent) and (hint := hint_for(case.event.fault)):
        return hint
    from errdiag._checks.logs import advice

    return advice.hint_for(case, is_fatal=is_fatal)


def lived_past(nodes: Sequence[NodeRecord], *, has_failed: bool) -> Iterator[Finding]:
    """The faults that ended no process, and the damaged checkpoints."""
    groups: dict[Hashable, list[tuple[int | None, RunFault]]] = defaultdict(list)
    for node in nodes:
        for record in node.processes:
            for topic, fault in record.faults.items():
                is_blamed = topic == NON_FINITE and fault.failure.severity != "warning"
                is_blamed |= bool(record.death and topic == caught_topic(record.death.failure))
                if not is_blamed and (topic != THREAD or (has_failed and record.is_trainer)):
                    groups[group_key(fault.failure)].append((record.rank, fault))
    for alike in groups.values():
        faults = [fault for _, fault in alike]
        finding = to_finding(faults[0].failure, sum(fault.count for fault in faults))
        finding.ranks = sorted({rank for rank, _ in alike if rank is not None}) or None
        finding.hint = str(hint_for(faults[0]) or finding.hint)
        _place(finding, faults, nodes)
        yield finding
    damaged = {save.path: save for node in nodes for save in node.saves if save.errors}
    for save in damaged.values():
        for failure in save.errors:
            context = {"checkpoint": save.path, "saved_after_step": save.step}
            finding = to_finding(replace(failure, context=context))
            finding.reproduce = shlex.join(["errdiag", "check-ckpt", save.path])
            yield finding


def hint_for(fault: RunFault) -> Hint | None:
    """None leaves the hint that the same failure would have in a log."""
    failure = fault.failure
    if failure.rule == "non-finite" and not failure.hint:
        return Hint("The line that made the value is not known yet.", _TRACE, runs_errdiag=True)
    if failure.phase == "data" and fault.samples and failure.rule != "hang":
        own = specific_hint(failure) if failure.rule == "exception" else None
        step = (
            f"Repair or remove {'the sample' if fault.is_pinned else 'the bad one of the batch'}."
        )
        return Hint(
            *filter(None, [own, step]), aside="errdiag scan -- COMMAND lists every bad one."
        )
    own = failure.hint or (RULES[failure.rule].hint if failure.rule != "exception" else None)
    return Hint(own) if own else None


def _place(finding: Finding, faults: Sequence[RunFault], nodes: Sequence[NodeRecord]) -> None:
    """Give `finding` its steps and samples, and the command that takes it further."""
    finding.indices = sorted({fault.step for fault in faults if fault.step is not None})
    samples = IndexSet(index for fault in faults for index in fault.samples)
    finding.sample_indices = samples.lowest(INDEX_LIMIT) or None
    first = faults[0]
    failure, flags = first.failure, None
    if failure.phase == "data" and first.samples:
        only = ",".join(map(str, first.samples))
        # After another draw of a split, these indices would be sound samples, and would pass.
        is_drawn = any(SHUFFLED in record.shared for node in nodes for record in node.processes)
        is_named = len(first.samples) <= _MOST_NAMED and not is_drawn
        flags = ["scan", "--only", only] if is_named else ["scan"]
    elif failure.rule in ("non-finite", "exception") and first.step is not None:
        is_traced = first.is_pinned or (failure.rule == "non-finite" and failure.locations)
        has_more = failure.rule == "non-finite" or len(first.samples) > 1
        trace = ["--trace-step", str(first.step)] if first.is_step_known else ["--trace"]
        flags = ["run", *trace] if has_more and not is_traced else None
    command = nodes[0].command_line
    finding.reproduce = f"errdiag {' '.join(flags)} -- {command}" if flags else None
