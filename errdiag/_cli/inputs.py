"""The files that a command may read, known even if its flags or its config are refused."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Iterable

from errdiag._core.files import is_stream, read_ends
from errdiag._settings import DEFAULT_FILES


def named_files(words: Iterable[str], config: str | None) -> list[str]:
    """Each path that `words` or the config file could be naming, and the config file itself."""
    configs = [config] if config else list(DEFAULT_FILES)
    names = [*configs, *words]
    # A pipe, as in `--config <(...)`, can be read only once.
    for line in "\n".join(read_ends(path) for path in configs if not is_stream(path)).splitlines():
        names.append(line.partition(" #")[0].partition(": ")[2].strip(" \"'"))
        with contextlib.suppress(ValueError):
            names += shlex.split(re.sub(r"[][{},]", " ", line), comments=True)
    # As in `--flag=PATH`, `dataset.py:NAME` and `@FILE`.
    forms = (
        (name, name.split("=")[-1], name.rsplit(":", 1)[0], name.lstrip("@")) for name in names
    )
    parts = (part for form in forms for part in form)
    return [part for part in dict.fromkeys(parts) if part]
