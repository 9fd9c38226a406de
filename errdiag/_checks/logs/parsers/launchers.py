"""What launchers and shells say of the processes that they started."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from errdiag._blame.events import MOST_RANKS, Finality
from errdiag._blame.exits import memory_kill
from errdiag._checks.logs.incident import Incident, only_mentions, says_it_goes_on
from errdiag._checks.logs.lines import NOBODY, Line, Speaker
from errdiag._checks.logs.parsers.endings import SIGNAL_NUMBERS, exit_incident, stop_incident
from errdiag._checks.logs.parsers.liveness import Liveness
from errdiag._checks.logs.parsers.roster import Roster

PHRASES = (
    *("exitcode", "exit code", "with code", "return code", "exit status", "return status"),
    *("received signal", "caught signal", "on signal"),
)

CUES = (
    *SIGNAL_NUMBERS,
    *("srun:", "signal", "exit ?code", "exit status", "return (?:code|status)", "with code"),
    *("first observed", "process name", "local_rank"),
)

_WORDS = "|".join(name for name in SIGNAL_NUMBERS if not name.startswith("sig"))
_SIGNALLED = re.compile(
    r"(?:sending|terminating|killing sub|unable to shutdown) ?process (\d{1,9})"
)
_TORCHRUN_FAILED = re.compile(
    r"(?: (?P<agent>\d{1,9}) \S+\] )?failed \(exitcode: (?P<code>-?\d{1,3})\) "
    r"local_rank: (?P<local>\d{1,4}) \(pid: (?P<pid>\d{1,9})\)"
)
_TORCHRUN_STOPPED = re.compile(r"received (?:signals\.)?(\w{1,12}) death signal")
_SUMMARY_FIELD = re.compile(
    r"(?<!\S)(?:time\s+: (?P<time>\d\S+)|host\s+: (?P<host>\S+)"
    r"|rank\s+: (?P<rank>\d{1,6}) \(local_rank: (?P<local>\d{1,4})\)"
    r"|exitcode\s+: (?P<code>-?\d{1,3}) \(pid: (?P<pid>\d{1,9})\))"
)
_DEEPSPEED_EXIT = re.compile(r"exits with return code = (-?\d{1,3})")
_LIGHTNING_EXIT = re.compile(
    r"\[rank: (\d{1,6})\] child process with pid \d+ terminated with code (-?\d{1,3})"
)
_SRUN_EXIT = re.compile(r"srun: error: (\S+): tasks? ([\d,-]{1,2000}): (.+)")
_MPIRUN_EXIT = re.compile(r"noticed that process rank (\d{1,6}) with pid .* on signal (\d{1,2})")
_MPIRUN_FIELD = re.compile(r" +(?:process name: \[\[\d+,\d+\],(\d{1,6})\]|exit code: +(\d{1,3}))$")
_SHELL_EXIT = re.compile(
    rf"^(?:\S+: (?:line )?\d+: +\d+ |\[\d+\]\+? +(?:\d+ )?)?({_WORDS})(?:: \d+)?"
    r"(?: +\(core dumped\).*| {2,}\S.*|\s*)$"
)
#: A signal handler's words: the job's own, Lightning's, UCX's, Abseil's or XLA's.
_HANDLER = re.compile(
    r"(?:received|caught) (?:signal:? )?(sig[a-z12]{3,4})\b|(?:received|caught) signal:? (\d\d?)\b"
    r"|\*\*\* (sig[a-z]{3,4}) .{0,30}received|\] (sigterm) caught at"
)
_WRAPPER_EXIT = re.compile(
    r"(?:command terminated|process completed|container exited) with (?:exit )?code (\d{1,3})"
)
#: A script's or a job runner's remark, which may be about some lesser command.
_MENTIONED_EXIT = re.compile(
    r"(?:command|process|job|training|script) (?:terminated|exited|finished|failed|ended) "
    r"with (?:exit|return) (?:code|status):? (-?\d{1,3})\b"
)
_SIDECAR = re.compile(r"  (?:tensorboard|nvidia-smi|dcgmi|sleep|tail|watch)\b")


@dataclass
class SummaryEntry:
    """The failure in torchrun's summary whose fields are being read."""

    is_first: bool = False
    time: float | None = None
    host: str | None = None
    who: Speaker | None = None


class Launchers:
    def __init__(self, roster: Roster, liveness: Liveness) -> None:
        self._roster = roster
        self._liveness = liveness
        self._signalled: set[tuple[object, int]] = set()  # by a launcher that was cleaning up
        self._agents: set[tuple[object, str | None]] = set()  # that have seen a failure
        self._entries: dict[Speaker, SummaryEntry] = {}
        self._step_is_ending = self._has_lost_task = False
        self._mpi_task: int | None = None  # whose exit code mpirun's next line gives

    def relayed_rank(self, speaker: Speaker) -> Speaker | None:
        """The process of which a traceback in torchrun's summary would be."""
        entry = self._entries.get(speaker)
        return entry.who if entry else None

    def note_teardown(self) -> None:
        self._step_is_ending = True

    def read(self, line: Line, lowered: str) -> list[Incident] | None:
        """The incidents of `line`, or None if no launcher wrote it."""
        for read in (
            self._torchrun,
            self._summary,
            self._deepspeed,
            self._lightning,
            self._srun,
            self._mpirun,
            self._others,
        ):
            if (incidents := read(line, lowered)) is not None:
                return incidents
        return None

    def _torchrun(self, line: Line, lowered: str) -> list[Incident] | None:
        speaker = line.speaker
        if "process " in lowered and (match := _SIGNALLED.search(lowered)):
            self._roster.has_launcher = True
            if len(self._signalled) < MOST_RANKS:
                self._signalled.add((speaker.node, int(match[1])))
            return []
        if "failed (exitcode" in lowered and (match := _TORCHRUN_FAILED.search(lowered)):
            self._roster.has_launcher = True
            agent = (speaker.node, match["agent"])
            self._liveness.launcher_saw_failure(line, again=agent in self._agents)

            # Older releases print no pid, and then two nodes' agents may look alike.
            if len(self._agents) < MOST_RANKS and (match["agent"] or speaker != NOBODY):
                self._agents.add(agent)
            who = speaker._replace(local_rank=int(match["local"]), pid=int(match["pid"]))
            self._roster.introduce(who, line)
            incident = exit_incident(int(match["code"]), who, line)
            incident.first_seen = True
            return [incident]
        if "death signal" in lowered and (match := _TORCHRUN_STOPPED.search(lowered)):
            self._roster.has_launcher = True
            name = match[1]
            return [
                stop_incident(int(name) if name.isdecimal() else SIGNAL_NUMBERS.get(name, 15), line)
            ]
        return None

    def _summary(self, line: Line, lowered: str) -> list[Incident] | None:
        speaker = line.speaker
        if "root cause (first observed" in lowered:
            self._entries[speaker] = SummaryEntry(is_first=True)
            return []
        if lowered.rstrip().endswith("=========="):
            self._entries.pop(speaker, None)
        if " : " not in lowered or not (match := _SUMMARY_FIELD.search(lowered, 0, 400)):
            return None
        if len(self._entries) > 4096:
            self._entries.clear()
        entry = self._entries.setdefault(speaker, SummaryEntry())
        if match["time"]:
            entry.time, entry.who = line.time, None
        elif match["host"]:
            entry.host = line.text.split()[-1]
        elif match["rank"]:
            entry.who = speaker._replace(rank=int(match["rank"]), local_rank=int(match["local"]))
        elif entry.who:
            return self._summarised_exit(entry, int(match["code"]), int(match["pid"]), line)
        return []

    def _summarised_exit(
        self, entry: SummaryEntry, code: int, pid: int, line: Line
    ) -> list[Incident]:
        who = entry.who = (entry.who or line.speaker)._replace(pid=pid)
        self._roster.has_launcher = True
        self._roster.introduce(who, line)
        self._liveness.tear_down(line)
        was_signalled = (who.node, pid) in self._signalled
        if not entry.is_first and (code == -15 or (code == -9 and not self._signalled)):
            return []  # the launcher's doing, even if its line about that is cut off
        if code in (-9, -15) and was_signalled:
            return []
        incident = exit_incident(code, who, line)
        incident.first_seen, incident.time, incident.host = entry.is_first, entry.time, entry.host
        # A handler of the launcher's SIGTERM may exit with any code, or crash.
        incident.relayed = was_signalled and not entry.is_first
        return [incident]

    def _deepspeed(self, line: Line, lowered: str) -> list[Incident] | None:
        if "return code" not in lowered or not (match := _DEEPSPEED_EXIT.search(lowered)):
            return None
        self._roster.has_launcher = True
        self._liveness.tear_down(line)
        # The command shown is always the last rank's, whichever of them failed.
        return [exit_incident(int(match[1]), line.speaker, line)] if int(match[1]) else []

    def _lightning(self, line: Line, lowered: str) -> list[Incident] | None:
        if "child process" not in lowered or not (match := _LIGHTNING_EXIT.search(lowered)):
            return None
        self._roster.has_launcher = True
        self._liveness.tear_down(line)
        incident = exit_incident(int(match[2]), line.speaker._replace(rank=int(match[1])), line)
        incident.first_seen = True
        return [incident]

    def _srun(self, line: Line, lowered: str) -> list[Incident] | None:
        if "srun: " not in lowered:
            return None
        if "terminat" in lowered.partition("srun: ")[2][:16] or "job step aborted" in lowered:
            self._step_is_ending = True
            return []
        if not (match := _SRUN_EXIT.search(lowered)):
            return None
        how = match[3].removesuffix(" (core dumped)").strip()
        number = re.fullmatch(r"exited with exit code (\d{1,3})", how)
        code = int(number[1]) if number else -SIGNAL_NUMBERS.get(how, 9)
        is_clearing_up = self._step_is_ending and self._liveness.has_failed
        own_signals = (-9, -15) if is_clearing_up else (-15,) if self._has_lost_task else ()
        incidents = []
        for task in _numbers(match[2]):
            self._roster.tasks.add(task)
            incident = exit_incident(code, Speaker(task=task), line)
            incident.host = match[1]
            if how == "out of memory":
                incident.failure = memory_kill()
            elif incident.exit_code in own_signals:
                continue
            incidents.append(incident)
        self._has_lost_task |= code != -15
        return incidents

    def _mpirun(self, line: Line, lowered: str) -> list[Incident] | None:
        if "noticed that" in lowered and (match := _MPIRUN_EXIT.search(lowered)):
            self._liveness.tear_down(line)
            return [exit_incident(-int(match[2]), Speaker(task=int(match[1])), line)]
        if not lowered.startswith("  ") or not (match := _MPIRUN_FIELD.match(lowered)):
            return None
        task, self._mpi_task = self._mpi_task, int(match[1]) if match[1] else None
        if task is None or not match[2]:
            return []
        self._liveness.tear_down(line)
        return [exit_incident(int(match[2]), Speaker(task=task), line)]

    def _others(self, line: Line, lowered: str) -> list[Incident] | None:
        if "sig" in lowered and (match := _HANDLER.search(lowered)):
            if only_mentions(lowered[: match.start()]):
                return None
            return self._handled_signal(line, match[match.lastindex or 0])
        if match := _SHELL_EXIT.match(lowered):
            if _SIDECAR.search(lowered) or (match[1] == "terminated" and self._liveness.finished):
                return []  # the script clears up what it started in the background
            return [exit_incident(-SIGNAL_NUMBERS[match[1]], line.speaker, line)]
        if " code " in lowered and (match := _WRAPPER_EXIT.search(lowered)) and int(match[1]):
            return [exit_incident(int(match[1]), line.speaker, line)]
        if " with " in lowered and (match := _MENTIONED_EXIT.search(lowered)) and int(match[1]):
            incident = exit_incident(int(match[1]), line.speaker, line)
            incident.finality = Finality.REPORTED
            return None if line.level == "W" or says_it_goes_on(lowered) else [incident]
        return None

    def _handled_signal(self, line: Line, name: str) -> list[Incident]:
        number = int(name) if name.isdecimal() else SIGNAL_NUMBERS.get(name)
        if number in (4, 6, 7, 8, 11):
            return [exit_incident(-number, line.speaker, line)]
        # Launchers and Ray end their own workers this way.
        is_routine = self._signalled or self._liveness.finished or line.speaker.pid is not None
        return [stop_incident(15, line)] if number == 15 and not is_routine else []


def _numbers(ranges: str) -> Iterator[int]:
    """`0-3,7`, up to a number that no real line reaches."""
    found = (
        number
        for first, last in re.findall(r"(\d{1,5})(?:-(\d{1,5}))?", ranges)
        for number in range(int(first), int(last or first) + 1)
    )
    return itertools.islice(found, 256)
