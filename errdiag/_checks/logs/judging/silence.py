"""When every rank that spoke is a victim, the cause is the rank that did not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from errdiag._checks.logs.fate import Fate
from errdiag._checks.logs.incident import Gravity, Incident, quoted
from errdiag._checks.logs.judging.record import Record
from errdiag._checks.logs.parsers.accusations import Charge
from errdiag._checks.logs.parsers.log import Log
from errdiag._checks.logs.parsers.roster import ATTEMPT_FOLDER, MOST_RANKS
from errdiag._core.failure import Failure
from errdiag._core.report import Evidence

_STUCK = (
    "It never reached the collective: it was stuck reading data (errdiag scan finds a sample that "
    "hangs), in a loop or on a lock, or it took another branch. Take its stack with py-spy dump "
    "when it stalls again."
)
_VANISHED = (
    "Its output just stops, as when a process is killed, its node goes down, or it runs out of "
    "batches before the others. Look for an oom-kill in that node's dmesg, or in the scheduler's "
    "accounting."
)
_BAD_LINK = (
    "It lost a connection while the other ranks were still running. Check the network of its node."
)
_MISMATCH = (
    "The ranks must call the same collectives in the same order. Look for a branch that only "
    "this rank takes, or for uneven numbers of batches."
)


@dataclass(frozen=True)
class Roll:
    """The job's ranks: all of them, those whose output the logs hold, and the victims."""

    everyone: set[int]
    present: set[int]
    victims: set[int]

    @classmethod
    def of(cls, logs: Sequence[Log], victims: Sequence[Record]) -> Roll:
        rosters = {log.roster for log in logs}
        complained = {rank for record in victims for rank in record.ranks}
        present = complained.union(*(roster.members() for roster in rosters))
        size = max([*(roster.world_size or 0 for roster in rosters), max(present, default=-1) + 1])
        if size % 8 == 7 and not any(roster.world_size for roster in rosters):
            size += 1  # nothing else tells of a last rank that never spoke
        return cls(set(range(min(size, MOST_RANKS))), present, complained)

    @property
    def silent(self) -> set[int]:
        return self.everyone - self.victims


def silent_culprit(logs: Sequence[Log], victims: Sequence[Record], roll: Roll) -> Record | None:
    """A record for the rank that the victims waited for, if they single one out."""
    if not victims or any(log.forgotten for log in logs):
        return None
    timeouts = [record for record in victims if record.role == "timeout"]
    if dead := _accused(logs, "dead"):
        return _culprit(logs, dead, victims[0], waited=False)
    culprit = _by_elimination(logs, victims, timeouts, roll)
    late = _accused(logs, "late")
    if late and not (culprit and culprit.ranks <= late) and timeouts:
        culprit = _culprit(logs, late, timeouts[0], waited=True)
        if late & roll.victims:
            culprit.doubts.append(
                "The others may have left early, rather than this rank come late."
            )
    return culprit


def _accused(logs: Sequence[Log], charge: Charge) -> set[int]:
    return {
        rank
        for log in logs
        for rank, number in log.accusations.lines[charge].items()
        if number > log.vitals.restart_line
    }


def _by_elimination(
    logs: Sequence[Log], victims: Sequence[Record], timeouts: list[Record], roll: Roll
) -> Record | None:
    if any(not record.ranks and record.incident.has_traceback for record in victims):
        return None  # any rank may be among those that spoke
    silent, absent = roll.silent, roll.silent - roll.present
    if not silent:
        return _odd_one_out(logs, victims, timeouts)
    # A rank that is simply missing from the files given is no evidence, unless it is a lone gap.
    if absent and not (len(silent) == 1 and len(roll.victims) > 1):
        return None
    if len(silent) > 1 and (
        len(silent) > len(roll.victims) or not _may_fail_together(logs, silent, timeouts)
    ):
        return None
    culprit = _culprit(logs, silent, (timeouts or victims)[0], waited=bool(timeouts))
    if len(silent) > 1:
        culprit.doubts.append("Some of these ranks may have been ended before they could complain.")
    elif absent:
        culprit.doubts.append(
            "The logs hold nothing of this rank, so its file may just be missing."
        )
    return culprit


def _may_fail_together(logs: Sequence[Log], silent: set[int], timeouts: list[Record]) -> bool:
    """The ranks of one node may; but a launcher also ends those that had not timed out yet."""
    are_neighbours = max(silent) - min(silent) == len(silent) - 1 and min(silent) % len(silent) == 0
    if are_neighbours or len(silent) * 2 <= len(timeouts):
        return True
    return not timeouts and any(log.roster.members() == silent for log in logs)


def _odd_one_out(
    logs: Sequence[Log], victims: Sequence[Record], timeouts: list[Record]
) -> Record | None:
    """Every rank complained. One may have been in another collective, or have come too late."""
    collectives = Counter(record.incident.collective for record in timeouts)
    if len(collectives) == 2 and None not in collectives:
        (usual, many), (odd, few) = collectives.most_common()
        if few * 2 <= many:
            odd_ones = [record for record in timeouts if record.incident.collective == odd]
            message = f"Timed out in {odd}, while the other ranks were in {usual}."
            culprit = odd_ones[0]
            culprit.failure = Failure("hang", message, kind="mismatch", hint=_MISMATCH)
            for record in odd_ones:
                record.failure, record.role = culprit.failure, "fault"
            return culprit
    stuck = [record for record in timeouts if record.kind == "watchdog-stuck"]
    if stuck and 2 * len(stuck) <= len(timeouts):
        return stuck[0]
    others = [record for record in victims if record.role != "timeout"]
    if timeouts and len(others) == 1 and len(others[0].ranks) == 1:
        if all(others[0].precedes(record) for record in timeouts):
            link = others[0]
            link.failure, link.role = replace(link.failure, hint=_BAD_LINK), "suspect"
            return link
        culprit = _culprit(logs, others[0].ranks, timeouts[0], waited=True)
        culprit.doubts.append("It is the only rank that did not time out, so it likely came late.")
        return culprit
    return None


def _culprit(logs: Sequence[Log], ranks: set[int], witness: Record, *, waited: bool) -> Record:
    if waited:
        message = "Went silent, and the other ranks timed out waiting."
        failure = Failure("hang", message, kind="silent", hint=_STUCK)
    else:
        message = "Vanished without a word, and the other ranks lost their connections."
        failure = Failure("crash", message, kind="silent", hint=_VANISHED)
    incident = Incident(failure=failure, gravity=Gravity.FATAL, evidence=witness.incident.evidence)
    record = Record.of(incident, witness.log, Fate.DIED)
    record.ranks, record.evidence = set(ranks), witness.evidence[:1]
    for log in logs:
        # The files of an attempt's folder share a roster, so the line may be any one's.
        line = log.roster.heard.get(min(ranks))
        if line and line.text and not ATTEMPT_FOLDER.match(log.path):
            record.evidence.append(Evidence(log.path, line.number, quoted(line).text))
            break
    return record
