"""Standard output and error, which may be closed, full, or unable to hold Unicode."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, TextIO

from errdiag.errors import RunError

if TYPE_CHECKING:
    from rich.console import Console


def prepare_streams() -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115 - lives as long as we do
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def make_console(stream: TextIO) -> Console:
    from rich.console import Console

    class RaisingConsole(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError  # rich would exit with 1, which here means "faults found"

    width = None if stream.isatty() or "COLUMNS" in os.environ else 100
    return RaisingConsole(file=stream, width=width, markup=False, highlight=False, emoji=False)


@contextlib.contextmanager
def writing_to(stream: TextIO) -> Iterator[None]:
    """A reader that has left, as `head` does, leaves the exit code alone; a full disk does not."""
    try:
        yield
        stream.flush()
    except OSError as error:
        discard_output(stream)
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise RunError(
                f"cannot write to standard output: {error.strerror}",
                hint="Free some space there, or send the output somewhere else.",
            ) from None


def discard_output(stream: TextIO) -> None:
    """Python flushes at exit, and a failure then would replace our exit code with 120."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
