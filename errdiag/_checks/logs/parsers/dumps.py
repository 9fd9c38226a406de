"""Reads the stacks that faulthandler dumps at a fatal signal or a timeout."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from errdiag._blame.events import Finality
from errdiag._checks.logs.advice import next_command
from errdiag._checks.logs.endings import SIGNAL_NUMBERS, exit_incident
from errdiag._checks.logs.incident import Activity, Incident, quoted, user_locations
from errdiag._checks.logs.lines import TRACEBACK, Line, Speaker
from errdiag._core.failure import Failure
from errdiag._core.hint import Hint
from errdiag._diagnose.stack_text import Dump

CUES = ("fatal", r"timeout \(")

_MOST_OPEN = 1 << 9
_MOST_FRAMES = 60
_START = re.compile(
    r"(?:Fatal Python error|Windows fatal exception): (.{1,200})|^Timeout \(\d.*\)!"
)
_FILLER = re.compile(r"\s*$|  \S|Python runtime state|Current thread's C stack")
_CRASHED = Hint("Native code crashed under this line.", "Check the input that it was given.")
_STUCK = Hint(
    "A thread did not get past this line in time.", "Look for a lock, a loop or a read here."
)


@dataclass
class _OpenDump:
    start: Line
    reason: str | None  # None for a timeout
    last_number: int
    activity: Activity
    stacks: Dump = field(default_factory=lambda: Dump(1, _MOST_FRAMES))


class Dumps:
    def __init__(
        self, depth: int, on_start: Callable[[Line], Activity], on_close: Callable[[Incident], None]
    ) -> None:
        self._depth = depth
        self._on_start = on_start
        self._on_close = on_close
        self._open: dict[Speaker, _OpenDump] = {}

    def unfinished(self) -> Iterator[Incident]:
        return map(self._incident, self._open.values())

    def read(self, line: Line) -> bool:
        """Return whether `line` is part of a dump."""
        text, speaker = line.text, line.speaker
        if ("atal " in text or text.startswith("Timeout (")) and (match := _START.search(text)):
            if speaker in self._open or len(self._open) >= _MOST_OPEN:
                self._close(speaker if speaker in self._open else next(iter(self._open)))
            self._open[speaker] = _OpenDump(line, match[1], line.number, self._on_start(line))
            return True
        dump = self._open.get(speaker)
        if dump is None:
            return False
        is_near = line.number - dump.last_number < 5  # another process may print in between
        if not dump.stacks.read(text) and not (is_near and _FILLER.match(text)):
            if TRACEBACK in text or text.startswith("Extension modules") or not is_near:
                self._close(speaker)
            return False
        dump.last_number = line.number
        return True

    def _close(self, speaker: Speaker) -> None:
        self._on_close(self._incident(self._open.pop(speaker)))

    def _incident(self, dump: _OpenDump) -> Incident:
        # Without a current thread, the main one is listed last.
        frames = next(s for s in (dump.stacks.current, *dump.stacks.threads, []) if s is not None)
        locations = user_locations(frames, self._depth)
        if dump.reason is None:
            waits = any("/distributed/" in frame.file for frame in frames[:2])
            return Incident(
                failure=Failure("hang", dump.start.text.strip(), locations=locations, hint=_STUCK),
                role="timeout" if waits else "fault",
                finality=Finality.REPORTED,
                lines=[quoted(dump.start)],
                who=dump.start.speaker,
                activity=dump.activity,
                has_traceback=True,
            )
        reason = dump.reason.strip()
        signal = SIGNAL_NUMBERS.get(reason.lower(), 11 if "access violation" in reason else 6)
        incident = exit_incident(-signal, dump.start.speaker, dump.start)
        incident.failure = dataclasses.replace(
            incident.failure, message=f"{reason} ({incident.failure.kind}).", locations=locations
        )
        if signal != 6:
            incident.failure = dataclasses.replace(incident.failure, hint=_CRASHED)
        # An abort follows the message of whatever called it.
        incident.role, incident.has_traceback = "symptom" if signal == 6 else "fault", True
        incident.activity, incident.time = dump.activity, dump.start.time
        incident.next_command = next_command(incident.failure, frames[::-1])
        return incident
