"""Says what a file really is, once it has failed to be what its name says."""

from __future__ import annotations

import re

from errdiag._checks.checkpoint.faults import Damage
from errdiag._checks.checkpoint.storage.entries import Entry
from errdiag._core.text import byte_size, one_line

HEAD = 256
_DOWNLOAD_HINT = "The download got an error or a sign-in page. Check the address and your token."
_OTHER_FORMATS = {
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF file",
    b"\x93NUMPY": "a NumPy array",
    b"\x1f\x8b\x08": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PK\x03\x04": "a zip archive",
}


def other_format(head: bytes) -> str | None:
    """The name of a well-known format, to follow "is"."""
    if head[257:262] == b"ustar":
        return "a tar archive"
    return next((name for mark, name in _OTHER_FORMATS.items() if head.startswith(mark)), None)


def lfs_pointer(head: bytes) -> Damage | None:
    if not head.startswith(b"version https://git-lfs"):
        return None
    size = re.search(rb"\nsize (\d{1,18})", head)
    real = f"the {byte_size(int(size[1]))} file" if size else "the file"
    hint = "Run `git lfs pull` in the clone, or download the file itself."
    return Damage("wrong-content", f"is a Git LFS pointer, not {real} it names", hint=hint)


def stand_in(head: bytes) -> Damage | None:
    """What a failed download or copy leaves in place of any kind of file."""
    if not head:
        return Damage("truncated", "is empty")
    if pointer := lfs_pointer(head):
        return pointer
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<!--")):
        title = re.search(rb"(?i)<title>([^<]+)<", head)
        titled = f", titled {_quoted(title[1])}" if title else ""
        return Damage("wrong-content", f"is an HTML page{titled}", hint=_DOWNLOAD_HINT)
    if text.startswith((b"<?xml", b"<error")):
        return Damage("wrong-content", f"is an XML reply: {_quoted(head)}", hint=_DOWNLOAD_HINT)
    if len(head) >= 8 and not any(head):
        hint = "Its space was reserved, and the data never arrived. Download or copy it again."
        return Damage("wrong-content", "has only zeros where its header should be", hint=hint)
    return None


def reject_stand_in(file: Entry) -> None:
    if damage := stand_in(file.read(0, HEAD)):
        raise damage


def explain(file: Entry, damage: Damage, *, binary: bool) -> Damage:
    """`damage`, or a plainer account of it."""
    head = file.read(0, HEAD)
    if found := stand_in(head):
        return found
    if binary and len(head) >= 8 and re.fullmatch(rb"[\t\r\n -~]+", head):
        return Damage("wrong-content", f"is text: {_quoted(head)}", hint=_DOWNLOAD_HINT)
    return damage


def _quoted(data: bytes) -> str:
    return repr(one_line(data.decode("utf-8", "replace"))[:120])
