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
from errdiag._core.failure import Failure, Location
from errdiag._core.hint import Hint

CUES = ("fatal", r"timeout \(")

_MOST_OPEN = 1 << 9
_MOST_FRAMES = 60
_START = re.compile(
    r"(?:Fatal Python error|Windows fatal exception): (.{1,200})|^Timeout \(\d.*\)!"
)
_THREAD = re.compile(r"(Current thread|Thread|Stack) .{0,80}\(most recent call first\)")
_FRAME = re.compile(r'"([^"]{1,1000})", line (\d{1,9}) in (\S{1,200})')
_FILLER = re.compile(r"\s*$|  \S|Python runtime state|Current thread's C stack")
_CRASHED = Hint("Native code crashed under this line.", "Check the input that it was given.")
_STUCK = Hint(
    "A thread did not get past this line in time.", "Look for a lock, a loop or a read here."
)


@dataclass
class _Dump:
    start: Line
    reason: str | None  # None for a timeout
    last_number: int
    activity: Activity
    frames: list[Location] = field(default_factory=list)  # innermost first
    has_current: bool = False
    is_chosen: bool = True  # the thread being read


class Dumps:
    def __init__(
        self, depth: int, on_start: Callable[[Line], Activity], on_close: Callable[[Incident], None]
    ) -> None:
        self._depth = depth
        self._on_start = on_start
        self._on_close = on_close
        self._open: dict[Speaker, _Dump] = {}

    def unfinished(self) -> Iterator[Incident]:
        return map(self._incident, self._open.values())

    def read(self, line: Line) -> bool:
        """Return whether `line` is part of a dump."""
        text, speaker = line.text, line.speaker
        if ("atal " in text or text.startswith("Timeout (")) and (match := _START.search(text)):
            if speaker in self._open or len(self._open) >= _MOST_OPEN:
                self._close(speaker if speaker in self._open else next(iter(self._open)))
            self._open[speaker] = _Dump(line, match[1], line.number, self._on_start(line))
            return True
        dump = self._open.get(speaker)
        if dump is None:
            return False
        if thread := _THREAD.match(text):
            # Without a current thread, the main one is listed last.
            dump.is_chosen = not dump.has_current
            dump.has_current |= thread[1] == "Current thread"
            dump.frames = [] if dump.is_chosen else dump.frames
        elif frame := _FRAME.search(text):  # a progress bar may have been drawn into the line
            if dump.is_chosen and len(dump.frames) < _MOST_FRAMES:
                dump.frames.append(Location(frame[1], int(frame[2]), frame[3]))
        elif not (_FILLER.match(text) and _is_near(dump, line)):
            if (
                TRACEBACK in text
                or text.startswith("Extension modules")
                or not _is_near(dump, line)
            ):
                self._close(speaker)
            return False
        dump.last_number = line.number
        return True

    def _close(self, speaker: Speaker) -> None:
        self._on_close(self._incident(self._open.pop(speaker)))

    def _incident(self, dump: _Dump) -> Incident:
        locations = user_locations(dump.frames, self._depth)
        if dump.reason is None:
            waits = any("/distributed/" in frame.file for frame in dump.frames[:2])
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
        incident.next_command = next_command(incident.failure, dump.frames[::-1])
        return incident


def _is_near(dump: _Dump, line: Line) -> bool:
    """Another process may print a few lines in the middle of a dump."""
    return line.number - dump.last_number < 5
