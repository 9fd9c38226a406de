"""Open MPI's mpirun."""

import re

from errdiag._checks.logs.endings import exit_incident
from errdiag._checks.logs.incident import Incident
from errdiag._checks.logs.launchers.interface import Launcher
from errdiag._checks.logs.lines import Line, Speaker

_EXIT = re.compile(r"noticed that process rank (\d{1,6}) with pid .* on signal (\d{1,2})")
_FIELD = re.compile(r" +(?:process name: \[\[\d+,\d+\],(\d{1,6})\]|exit code: +(\d{1,3}))$")


class Mpi(Launcher):
    prefix = r"\[\d{1,9},(?:mpirank:)?(?P<task>\d{1,6})(?:,[\w.-]{1,60})?\] ?<std(?:out|err)>:"
    cues = ("signal", "process name", "exit ?code")
    phrases = ("on signal", "exit code")
    _task: int | None = None  # whose exit code the next line gives

    def read(self, line: Line, lowered: str) -> list[Incident] | None:
        if "noticed that" in lowered and (match := _EXIT.search(lowered)):
            self.liveness.tear_down(line)
            return [exit_incident(-int(match[2]), Speaker(task=int(match[1])), line)]
        if not lowered.startswith("  ") or not (match := _FIELD.match(lowered)):
            return None
        task, self._task = self._task, int(match[1]) if match[1] else None
        if task is None or not match[2]:
            return []
        self.liveness.tear_down(line)
        return [exit_incident(int(match[2]), Speaker(task=task), line)]
