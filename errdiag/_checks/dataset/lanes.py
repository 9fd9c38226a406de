"""Whether the workers of a stream share it out, or each yield all of it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from errdiag._core.failure import Failure
from errdiag._core.text import counted

_REMEMBERED = 1000


@dataclass
class Lane:
    """What one worker yielded, whatever the order."""

    count: int = 0
    checksum: int = 0
    first_digests: set[int] = field(default_factory=set)
    may_be_split: bool = True  # false if the stream never asked which worker reads it

    def add(self, digest: int) -> None:
        self.count += 1
        self.checksum += digest
        if self.count <= _REMEMBERED:
            self.first_digests.add(digest)

    @property
    def is_telling(self) -> bool:
        """Samples that repeat a lot can make two honest shares equal by chance."""
        distinct = len(self.first_digests)
        if not self.may_be_split:
            return distinct > 0
        return distinct >= 4 and distinct >= 0.9 * min(self.count, _REMEMBERED)


def find_duplication(
    lanes: list[Lane], unit: str, length: int | None, exhausted: bool
) -> Failure | None:
    if len(lanes) < 2:
        return None
    contents = Counter((lane.count, lane.checksum) for lane in lanes if lane.is_telling)
    for (count, _), workers in contents.most_common(1):
        if workers > 1:
            message = f"{workers} workers each yield the same {counted(count, unit)}"
            return Failure("duplicate-samples", message)
    # Random augmentation makes the copies differ, and then only the counts can tell.
    count = lanes[0].count
    if not exhausted or not count or any(lane.count != count for lane in lanes):
        return None
    each = f"each of {len(lanes)} workers yields {counted(count, unit)}"
    if count == length:
        return Failure("duplicate-samples", f"{each}, the whole length of the stream")
    if length is None and not any(lane.may_be_split for lane in lanes):
        message = (
            f"{each}, and the stream never asks which worker reads it; the values differ, so "
            "these are either augmented copies or made up at random"
        )
        return Failure("duplicate-samples", message, severity="warning")
    return None
