"""Ray and Ray Train. A worker's death reaches the log as an exception of the driver."""

import re

from errdiag._checks.logs.launchers.interface import Launcher
from errdiag._checks.logs.lines import Line, Speaker

_WORKER = re.compile(r"ip=([\w.:]{1,45}), pid=(\d{1,9})\) world_rank=(\d{1,6})")


class Ray(Launcher):
    prefix = r"\((?:[\w.<>]{1,80} )?pid=(?P<pid>\d{1,9})(?:, ip=(?P<host>[\w.:]{1,45}))?\) ?"
    cues = ("failurepolicy", "started distributed")
    restarts = (
        "[failurepolicy] retry",
        "started training worker group",
        "started distributed worker",
    )

    def read_worker(self, line: Line, lowered: str) -> bool:
        if match := _WORKER.search(lowered):
            self.roster.introduce(Speaker(int(match[3]), host=match[1], pid=int(match[2])), line)
        return match is not None
