"""Whether the job outlived an incident, going by what its own log shows afterwards."""

from __future__ import annotations

import enum

from errdiag._checks.logs.incident import Gravity, Incident
from errdiag._checks.logs.parsers.roster import Roster
from errdiag._checks.logs.parsers.vitals import CONVINCING_BEATS, Vitals
from errdiag._diagnose.stacks import looks_like_library


class Fate(enum.Enum):
    DIED = enum.auto()
    OPEN = enum.auto()  # it need not have been fatal, but no sign of life follows
    PRESUMED = enum.auto()  # survived, unless the job then died and nothing else explains that
    SURVIVED = enum.auto()
    RESTARTED = enum.auto()


LIVED = (Fate.PRESUMED, Fate.SURVIVED, Fate.RESTARTED)


def fate_of(incident: Incident, vitals: Vitals, roster: Roster) -> Fate:
    line, then = incident.line, incident.pulse
    now = vitals.pulse(line.speaker)
    beats, own_beats = now.beats - then.beats, now.own_beats - then.own_beats
    has_finished = now.finishes > then.finishes
    buffer = incident.buffer or (0 if then.beats else incident.early_buffer)
    if buffer and not has_finished and vitals.may_be_flushed(line.number, buffer):
        beats = own_beats = 0
    if incident.gravity is Gravity.IGNORED:
        return Fate.SURVIVED
    if incident.gravity <= Gravity.REPORTED and beats >= CONVINCING_BEATS:
        return Fate.SURVIVED
    if line.number < vitals.restart_line and vitals.went_on_after_restart:
        return Fate.RESTARTED
    if incident.gravity <= Gravity.REPORTED:
        if own_beats >= 1 and not roster.is_shared(line.speaker):
            return Fate.SURVIVED
        return Fate.PRESUMED if own_beats >= 1 or has_finished or vitals.finished else Fate.OPEN
    if line.number < vitals.relaunch_line:
        return Fate.PRESUMED
    # Other ranks may train on for a while, and only a restart brings this one back.
    if incident.role == "stop" or incident.retold or incident.who != incident.who.channel:
        is_handled = incident.logged and incident.gravity is Gravity.UNCAUGHT
        return Fate.PRESUMED if is_handled and beats >= CONVINCING_BEATS else Fate.DIED
    if incident.role == "exit" and incident.who != line.speaker:
        return Fate.DIED
    if incident.logged and not incident.flushes_late and own_beats >= 1:
        return Fate.SURVIVED if own_beats >= CONVINCING_BEATS else Fate.PRESUMED
    if then.beats and not vitals.carried_on_past(line.number):
        return Fate.DIED  # the script went on to its next command
    if has_finished and own_beats >= 1:
        return Fate.PRESUMED
    if own_beats >= CONVINCING_BEATS and not _may_be_older_output(incident):
        return Fate.PRESUMED
    return Fate.DIED


def _may_be_older_output(incident: Incident) -> bool:
    """Standard output is buffered, or pasted below standard error, so its steps can come last."""
    failure = incident.failure
    is_optional_import = failure.exception_type in ("ImportError", "ModuleNotFoundError") or (
        failure.locations and looks_like_library(failure.locations[0].file)
    )
    return incident.flushes_late or not (incident.pulse.beats or is_optional_import)
