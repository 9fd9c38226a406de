"""DeepSpeed's launcher, which reaches other nodes through pdsh."""

import re

from errdiag._checks.logs.endings import exit_incident
from errdiag._checks.logs.incident import Incident
from errdiag._checks.logs.launchers.interface import Launcher
from errdiag._checks.logs.lines import Line

_WORKER = re.compile(r"process (\d{1,9}) spawned with command.*?--local_rank=(\d{1,4})")
_EXIT = re.compile(r"exits with return code = (-?\d{1,3})")


class DeepSpeed(Launcher):
    prefix = (
        r"(?!python|slurm|step|epoch|iter|batch|fold|cuda|fp\d|bf\d)"
        r"(?P<host>(?=[a-z.-]{0,60}\d)[a-z\d][a-z\d.-]{1,60}(?<!\.py)(?<!\.sh)|localhost):(?: |$)"
    )
    cues = phrases = ("return code",)

    def read(self, line: Line, lowered: str) -> list[Incident] | None:
        if "return code" not in lowered or not (match := _EXIT.search(lowered)):
            return None
        self.roster.has_launcher = True
        self.liveness.tear_down(line)
        # The command shown is always the last rank's, whichever of them failed.
        return [exit_incident(int(match[1]), line.speaker, line)] if int(match[1]) else []

    def read_worker(self, line: Line, lowered: str) -> bool:
        if match := _WORKER.search(lowered):
            self.roster.has_launcher = True
            who = line.speaker._replace(pid=int(match[1]), local_rank=int(match[2]))
            self.roster.introduce(who, line)
        return match is not None
