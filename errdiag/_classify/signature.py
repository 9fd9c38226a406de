"""The shape of a row in the tables of known messages."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

#: What a message says of the process that printed it, in a job of several:
#: fault      it failed by itself
#: suspect    its link failed, which the death of the process at the other end would also explain
#: symptom    it reports the end of a helper, whose own message says more
#: lost-peer  another process vanished
#: timeout    it waited in vain for another
#: stop       the job was ended from outside
Role = Literal["fault", "suspect", "symptom", "lost-peer", "timeout", "stop"]


@dataclass(frozen=True)
class Signature:
    """A fault that is known by its message, or by its exception's name.

    Failures of different `kind` never share a group. A row matches if one of its `needles`
    (lower case) is in `Type: message`, and `pattern`, if given, is found there too.

    A `standalone` row is also a failure on a line of a log with no traceback around it. In a
    large log such a line is found only by a needle of 15 characters or more.
    """

    kind: str
    category: str
    needles: tuple[str, ...]
    hint: str
    pattern: str | None = None
    role: Role = "fault"
    standalone: bool = False
