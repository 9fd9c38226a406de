"""Which failures the job died of, and which of them came first."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from errdiag._checks.logs.fate import Fate
from errdiag._checks.logs.incident import Gravity
from errdiag._checks.logs.judging.folding import fold
from errdiag._checks.logs.judging.record import ECHOES, Record, records_of
from errdiag._checks.logs.judging.silence import Roll, silent_culprit
from errdiag._checks.logs.lines import Speaker
from errdiag._checks.logs.parsers.log import Log
from errdiag._diagnose.grouping import group_key

_NO_SIGN_OF_LIFE = "It was caught or only logged, but no training follows it in these logs."
_NO_SUMMARY = "torchrun printed no summary: it may have restarted workers that log elsewhere."
_OTHERS_TOO = "Other ranks failed in other ways; this failure is the earliest in the logs."
_OR_THE_PEER = "The same message appears if the process at the other end died first."
_BY_ELIMINATION = "It names no rank; this is the only one that is no victim."

#: A NaN does not lead to these, so they killed the job by themselves.
_BLIND_TO_VALUES = ("io", "out_of_memory", "hardware", "network", "preempted", "timer")
#: Most failures end in one of these, so they say little by themselves.
_COMMON_ENDINGS = ("SIGTERM", "SIGABRT", "exit 1")
_WORKER_DEATHS = ("worker-crash", "shared-memory")


@dataclass(frozen=True)
class Verdict:
    records: list[Record]
    root: Record | None
    rivals: list[Record]  # causes that cannot be put in order, if that is why there is no root
    roll: Roll


def judge(logs: Sequence[Log]) -> Verdict:
    records = list(records_of(logs))
    _revive(records)
    outlived = _outlived([record for record in records if not record.is_fatal])
    fatal = _with_one_stop(fold(record for record in records if record.is_fatal))
    for record in fatal:
        if record.is_mild:
            record.fate = Fate.SURVIVED
    outlived += [record for record in fatal if not record.is_fatal]
    fatal = [record for record in fatal if record.is_fatal]
    victims = [record for record in fatal if record.role in ECHOES]
    roll = Roll.of(logs, victims)
    suspects = next(filter(None, _suspects(fatal, victims, logs, roll)), [])
    root, rivals = _earliest(suspects)
    root = _loss_or(root, fatal)
    if root:
        if root.category == "hardware" and root.role == "fault" and not root.ranks:
            root.ranks = _on_the_bad_gpu(root, fatal, logs)
        _qualify(root, roll)
        fatal = [root, *_beside(root, fatal)]
    return Verdict(fatal + outlived, root, [] if root else rivals, roll)


def _revive(records: list[Record]) -> None:
    """If the job died and nothing says why, a failure that it seemed to survive was fatal."""
    fatal = [record for record in records if record.is_fatal and not record.is_loss]
    # A loader serves its prefetched batches for some steps after a worker has died.
    mourning = {record.log for record in fatal if record.kind in _WORKER_DEATHS}
    for record in records:
        is_notice = record.kind in _WORKER_DEATHS and not record.incident.has_traceback
        if is_notice and record.log in mourning and record.fate is not Fate.RESTARTED:
            record.fate = Fate.OPEN
    if not fatal or any(r.role in ("fault", "stop") and r.fate is Fate.DIED for r in fatal):
        return
    complained = {rank for record in fatal if record.role != "exit" for rank in record.ranks}
    exits = [record for record in fatal if record.role == "exit" and not record.ranks & complained]
    if any((r.incident.exit_code or 0) < 0 and r.kind != "SIGABRT" for r in exits):
        return
    quitters = {rank for record in exits for rank in record.ranks}
    has_quit = bool(quitters) or len(exits) == len(fatal)
    presumed = [record for record in records if record.fate is Fate.PRESUMED]
    grave = [record for record in presumed if record.incident.gravity >= Gravity.UNCAUGHT]
    caught = [r for r in presumed if has_quit and (not r.ranks or r.ranks & quitters)]
    for record in grave or sorted(caught, key=lambda r: r.number)[-1:]:
        record.fate = Fate.DIED


def _outlived(records: list[Record]) -> list[Record]:
    """A death that a restart made good was told many times too. A mere mention is dropped."""
    deaths, others = [], []
    for record in records:
        if record.fate is Fate.RESTARTED or record.incident.gravity >= Gravity.UNCAUGHT:
            deaths.append(record)
        elif record.failure.rule != "logged-error":
            others.append(record)
    return _with_one_stop(fold(deaths)) + others


def _with_one_stop(records: list[Record]) -> list[Record]:
    """The scheduler and each launcher tell of the same stop. Keep the one that gives a reason."""
    stops = [record for record in records if record.role == "stop"]
    stops.sort(key=lambda record: (record.kind in ("cancelled", "signal", None), record.number))
    for other in stops[1:]:
        stops[0].absorb(other)
    return [record for record in records if record.role != "stop"] + stops[:1]


def _suspects(
    fatal: list[Record], victims: list[Record], logs: Sequence[Log], roll: Roll
) -> Iterator[list[Record]]:
    """The possible causes, from the strongest kind of evidence to the weakest."""
    stops = [record for record in fatal if record.role == "stop"]
    early = [r for r in fatal if not r.is_loss and not any(stop.precedes(r) for stop in stops)]
    own = [r for r in early if r.role in ("fault", "exit") and not r.is_side_issue]
    remarks = {record for record in own if record.is_remark and victims and not record.ranks}
    own = [record for record in own if record not in remarks]
    telling = [r for r in own if r.role == "fault" or r.kind not in _COMMON_ENDINGS]
    symptoms = [r for r in early if r.role == "symptom" and not (victims and r.kind == "SIGABRT")]
    links = [record for record in early if record.role == "suspect"]
    has_hung = any(record.role == "timeout" for record in early)

    yield [r for r in fatal if r.role in ("fault", "stop") and r.category == "hardware"]
    # No other rank's exception gets a process killed.
    yield [r for r in telling if r.kind in ("SIGKILL", "memory-kill") and r.first_seen]
    yield [record for record in telling if record.fate is Fate.DIED]
    yield [record for record in fatal if record.kind == "memory-kill"]
    if not has_hung and not links:
        has_died = any(record.role != "stop" and record.fate is Fate.DIED for record in early)
        yield [stop for stop in stops if stop.kind in ("time-limit", "preempted") or not has_died]
    yield telling
    yield links
    yield [record for record in symptoms if record.ranks]
    yield own
    culprit = silent_culprit(logs, victims, roll)
    yield [culprit] if culprit else []
    yield [record for record in early if record in remarks and not has_hung]
    yield [record for record in fatal if record.is_side_issue]
    yield symptoms
    yield [] if has_hung else stops


def _earliest(suspects: list[Record]) -> tuple[Record | None, list[Record]]:
    """The first of `suspects`, or None and one of each group if they cannot be put in order."""
    firsts: dict[Hashable, Record] = {}
    for record in suspects:
        key = group_key(record.failure)
        if key not in firsts or record.precedes(firsts[key]):
            firsts[key] = record
    rivals = list(firsts.values())
    if not rivals:
        return None, []
    first = rivals[0]
    for record in rivals:
        first = record if record.precedes(first) else first
    named = [record for record in rivals if record.first_seen]
    is_ordered = all(record.log is first.log or first.precedes(record) for record in rivals)
    # An exit stands in the log only where the launcher noticed it, which is late.
    if len(named) == 1 and (named[0].role == "exit" or not is_ordered):
        first = named[0]
    elif not is_ordered:
        return None, rivals
    if any(record.process != first.process for record in rivals):
        first.doubts.append(_OTHERS_TOO)
    return first, []


def _loss_or(root: Record | None, fatal: list[Record]) -> Record | None:
    """A loss that had already stayed non-finite is the cause of what it could lead to."""
    losses = [record for record in fatal if record.is_loss]
    loss = min(losses, key=lambda record: record.time or 0, default=None)
    if loss is None or root is None:
        return loss or root
    has_stayed = len(loss.incident.evidence) > 1
    # To resume after a stop is of no use if the checkpoints hold the NaN.
    comes_first = root.role == "stop" or root.category not in _BLIND_TO_VALUES
    return loss if has_stayed and comes_first else root


def _on_the_bad_gpu(root: Record, fatal: list[Record], logs: Sequence[Log]) -> set[int]:
    """The kernel's log names at most a pid. Failing that, the rank whose kernel failed, if one."""
    pid = root.incident.who.pid
    by_pid = {log.roster.rank_of(Speaker(pid=pid)) for log in logs} if pid else set()
    by_fault = {rank for r in fatal if r.kind == "device-fault" for rank in r.ranks}
    ranks = {rank for rank in by_pid if rank is not None} or by_fault
    return ranks if len(ranks) == 1 else set()


def _qualify(root: Record, roll: Roll) -> None:
    if not root.ranks and not root.is_job_wide and roll.victims and len(roll.silent) == 1:
        root.ranks = set(roll.silent)
        root.doubts += [_BY_ELIMINATION] if root.incident.has_traceback else []
    if root.role == "suspect" and root.kind != "nccl":
        root.doubts.append(_OR_THE_PEER)
    elif root.fate is Fate.OPEN and not roll.victims:
        root.doubts.append(_NO_SIGN_OF_LIFE)
    elif root.role == "exit" and root.log.vitals.unexplained_failure:
        root.doubts.append(_NO_SUMMARY)


def _beside(root: Record, fatal: list[Record]) -> Iterator[Record]:
    """The other records. What was caught need not be fatal, once the death has another cause."""
    root_key = group_key(root.failure)
    is_settled = root.fate is Fate.DIED and not root.is_loss
    for record in fatal:
        if record is root or (record.kind == "SIGABRT" and not record.ranks):
            continue
        if record.kind == "cancelled" and "*** STEP" in record.failure.message:
            continue  # srun ends the step when one of its tasks has failed
        is_caught = is_settled and record.fate is Fate.OPEN and record.role == "fault"
        if is_caught and record.failure.rule == "logged-error":
            continue
        is_cleared = record.is_side_issue or (is_caught and record.incident.has_traceback)
        if is_cleared and group_key(record.failure) != root_key:
            record.fate = Fate.SURVIVED
        yield record
