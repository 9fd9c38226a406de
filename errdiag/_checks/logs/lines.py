"""A line of a log, with who wrote it, when, and at which level."""

from __future__ import annotations

import re
from typing import NamedTuple

from errdiag._core.redaction import redact

TRACEBACK = "Traceback (most recent call last)"

TIME = re.compile(
    r"(?:\d{4}[-/](\d\d)[-/](\d\d)[T _]|(?<!\w)[IWEF](\d\d?)(\d\d) )"
    r"(\d\d):(\d\d):(\d\d(?:[.,]\d{1,9})?)"
)
_LEVEL = re.compile(
    r"(?<!NCCL )(?<![\w=-])(DEBUG|INFO|WARN|ERROR|CRITICAL|FATAL)(?:ING)?(?![\w=-])"
    r"|^\[?([IWEF])(?:\d{3,4} \d\d:| \w+\.cpp:)|: ([IWEF]) \w+/|\blevel=(\w)"
)


class Speaker(NamedTuple):
    """Who wrote a line, as far as its prefixes say. All is None for a line that has none."""

    rank: int | None = None
    local_rank: int | None = None
    task: int | None = None  # srun's or mpirun's number: a rank, or a node that runs a launcher
    host: str | None = None
    pid: int | None = None

    @property
    def channel(self) -> Speaker:
        """The stream that the line came through. A process writes its rank on some lines only."""
        return self if self.rank is None else Speaker(None, *self[1:])

    @property
    def node(self) -> tuple[int | None, str | None]:
        return self.task, self.host


NOBODY = Speaker()


class Line(NamedTuple):
    number: int
    text: str
    speaker: Speaker = NOBODY
    stamp: str = ""  # a time from the prefix
    replayed: bool = False  # Ray prints lines that it held back as duplicates out of order

    @property
    def time(self) -> float | None:
        """Seconds into the year, since glog leaves the year out. Good for ordering only."""
        match = TIME.search(self.stamp or self.text, 0, 120)
        if not match:
            return None
        month, day = int(match[1] or match[3]), int(match[2] or match[4])
        minutes = ((month * 31 + day) * 24 + int(match[5])) * 60 + int(match[6])
        return minutes * 60 + float(match[7].replace(",", "."))

    @property
    def level(self) -> str | None:
        """The first letter of the logging level, with F for critical."""
        match = _LEVEL.search(self.text, 0, 100)
        return match and match[match.lastindex or 0][0].upper().replace("C", "F")


def start_of(text: str, limit: int) -> str:
    """At most `limit` characters of `text`. A secret goes first, as half of one cannot be found."""
    return text if len(text) <= limit else redact(text)[:limit]
