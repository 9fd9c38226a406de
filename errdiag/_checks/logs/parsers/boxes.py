"""Reads the frames out of a traceback that rich has drawn in a box."""

from __future__ import annotations

import dataclasses
import re

from errdiag._checks.logs.lines import start_of
from errdiag._checks.logs.parsers.chain import Chain
from errdiag._core.failure import Location

_TOP = re.compile(r"[╭┌+][─-]{1,400} $")
_HEADING = re.compile(r"(.{0,1000}?)(?::|in (\S{1,200}?):)(\d{1,9})(?:\s?in\s?(\S{1,200}))?")
_CODE = re.compile(r"(?:(?P<mark>[❱>])| )\s{0,12}\d{1,9}(?: (?P<source>.*)|$)")


def corner_in(lead: str) -> int | None:
    """Where the box starts, if `lead` is what precedes its title."""
    match = _TOP.search(lead[-500:])
    return match and len(lead) - len(match[0])


def read_row(chain: Chain, text: str) -> bool:
    """Return whether `text` is a row of the box. A heading ends at the first row that is none."""
    row = text.strip()
    if not row or row[0] not in "│|╰└+":
        return False
    content = row[2:-1].rstrip()
    code = _CODE.fullmatch(content)
    is_bottom = row[0] in "╰└+"
    if not is_bottom and content and not code and content[0] not in " ╭┌│╰└+|":
        chain.box_text = f"{chain.box_text}{content}"[-1200:]
        if not _is_whole(chain.box_text, len(content) < len(row) - 16):
            return True
    frames = chain.block.frames
    if heading := _HEADING.fullmatch(chain.box_text or ""):
        file, function = heading[1] or "<string>", heading[2] or heading[4] or ""
        chain.block.add_frame(Location(file, int(heading[3]), function))
    if code and code["mark"] and frames:
        source = start_of((code["source"] or "").lstrip("│| "), 200)
        frames[-1] = dataclasses.replace(frames[-1], source=source or None)
    chain.box_text = None if is_bottom else ""
    return True


def _is_whole(heading: str, has_room: bool) -> bool:
    """Frames whose source rich cannot show follow each other with no row between."""
    return has_room and re.search(r":\d+ ?in ?\S+$", heading[-250:]) is not None
