"""An incident in the light of all the job's logs: with its ranks, and its final fate."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from errdiag._checks.logs.fate import LIVED, Fate
from errdiag._checks.logs.incident import Gravity, Incident
from errdiag._checks.logs.parsers.log import Log
from errdiag._checks.logs.parsers.roster import ATTEMPT_FOLDER, number_by_analogy
from errdiag._core.failure import Failure
from errdiag._core.report import Evidence
from errdiag._diagnose.classify import diagnose
from errdiag._diagnose.grouping import to_finding

ECHOES = ("lost-peer", "timeout")


@dataclass(eq=False)
class Record:
    """Starts as a copy of the incident's facts, and gains those of the records that it absorbs."""

    incident: Incident
    log: Log
    fate: Fate
    failure: Failure
    role: str
    ranks: set[int]
    evidence: list[Evidence]
    number: int  # of its line
    time: float | None
    host: str | None
    first_seen: bool
    doubts: list[str] = field(default_factory=list)
    is_side_issue: bool = False  # its process lived on, to fail of something else

    @classmethod
    def of(cls, incident: Incident, log: Log, fate: Fate) -> Record:
        rank = None if incident.role == "stop" else log.roster.rank_of(incident.who)
        return cls(
            incident=incident,
            log=log,
            fate=fate,
            failure=incident.failure,
            role=incident.role,
            ranks=set() if rank is None else {rank},
            evidence=[Evidence(log.path, line.number, line.text) for line in incident.evidence],
            number=incident.line.number,
            time=incident.time,
            host=incident.host,
            first_seen=incident.first_seen,
            doubts=list(incident.doubts),
        )

    @property
    def process(self) -> Hashable:
        """Equal for records of one rank, or of one stream if their ranks are unknown."""
        return min(self.ranks) if self.ranks else (self.log.roster, self.incident.line.speaker)

    @property
    def kind(self) -> str | None:
        failure = self.failure
        if failure.kind or failure.exception_type is None:
            return failure.kind
        return diagnose(failure.exception_type, failure.message).kind

    @property
    def is_fatal(self) -> bool:
        return self.fate not in LIVED

    @property
    def is_loss(self) -> bool:
        return self.failure.rule == "non-finite"

    @property
    def is_job_wide(self) -> bool:
        """It befell the whole job, and not the process that happened to print it."""
        return self.is_loss or self.role == "stop"

    @property
    def is_mild(self) -> bool:
        """Logged as a warning, and nothing has shown it to be more."""
        return self.incident.gravity <= Gravity.MILD and self.fate is Fate.OPEN

    @property
    def is_remark(self) -> bool:
        """The program's own words on giving up, which a victim logs too."""
        is_logged = self.failure.rule == "logged-error" and self.failure.exception_type is None
        return is_logged and self.incident.gravity <= Gravity.REPORTED

    @property
    def category(self) -> str:
        return self.failure.category or to_finding(self.failure).category

    def precedes(self, other: Record) -> bool:
        """By the clock if both lines have one, or else by place in one log; False if unknown."""
        are_timed = self.incident.time and other.incident.time and self.time != other.time
        if self.log is other.log and not are_timed:
            return self.number < other.number
        return bool(self.time and other.time and self.time < other.time)

    def absorb(self, other: Record) -> None:
        """Take `other` as a further sign of the same failure."""
        if self.incident.retold and not other.incident.retold and other.incident.has_traceback:
            self.evidence[:0] = other.evidence[:1]
            self.log, self.number = other.log, other.number
        elif len(self.evidence) < 3 and (other.log, other.number) != (self.log, self.number):
            self.evidence += other.evidence[:1]
        self.time = self.time or other.time
        self.host = self.host or other.host
        self.first_seen |= other.first_seen
        if self.fate is Fate.OPEN and other.fate is Fate.DIED:
            self.fate = Fate.DIED


def records_of(logs: Sequence[Log]) -> Iterator[Record]:
    """A log that shows no training of its own takes its signs of life from the others."""
    number_by_analogy(log.roster for log in logs)
    last_attempts: dict[str, int] = {}
    for path in filter(None, (ATTEMPT_FOLDER.match(log.path) for log in logs)):
        run = path["run"]
        last_attempts[run] = max(last_attempts.get(run, 0), int(path["attempt"]))
    clock = max((log.vitals.clock or 0 for log in logs), default=0)
    has_finished = any(log.vitals.finished for log in logs)
    has_restarted = any(log.vitals.restarts and log.vitals.went_on_after_restart for log in logs)
    for log in logs:
        vitals, folder = log.vitals, ATTEMPT_FOLDER.match(log.path)
        restart_line = vitals.restart_line if has_restarted and not vitals.beats else 0
        if failure := vitals.unexplained_failure:
            went_on = clock > failure.time + 1 if failure.time and clock else has_restarted
            restart_line = failure.number + 1 if went_on and not vitals.beats else restart_line
        is_superseded = folder and int(folder["attempt"]) < last_attempts[folder["run"]]
        for incident, fate in log.incidents():
            if fate not in LIVED and (is_superseded or incident.line.number < restart_line):
                fate = Fate.RESTARTED
            elif fate is Fate.OPEN and (has_finished or clock > (incident.time or clock) + 1):
                fate = Fate.PRESUMED
            yield Record.of(incident, log, fate)
