"""Redraws live-table.svg from a real scan in an 80-column terminal. Run it from the root."""

import os
import pty
import re
import subprocess
import termios
from pathlib import Path

from rich.console import Console
from rich.text import Text

COMMAND = ["errdiag", "scan", "examples/dataset.py"]

screen, terminal = pty.openpty()
termios.tcsetwinsize(terminal, (30, 80))
environment = {**os.environ, "TERM": "xterm-256color", "COLUMNS": "80", "LINES": "30"}
with subprocess.Popen(COMMAND, stdout=subprocess.DEVNULL, stderr=terminal, env=environment):
    os.close(terminal)
    drawn = b""
    try:
        while chunk := os.read(screen, 1 << 16):
            drawn += chunk
    except OSError:  # how a terminal says that the other side has closed
        pass

frames = re.split(r"\r\x1b\[2K(?:\x1b\[1A\x1b\[2K)*", drawn.decode())
frame = next(frame for frame in frames if "JSONDecodeError" in frame)
console = Console(record=True, width=80, force_terminal=True)
console.print(Text.from_ansi(frame.replace("\r\n", "\n")))
picture = console.export_svg(title=" ".join(COMMAND), unique_id="live")
Path("docs/live-table.svg").write_text(re.sub(r"\s*@font-face \{.*?\}", "", picture, flags=re.S))
