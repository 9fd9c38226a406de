"""The library's three checks. Each runs its command's engine, and then the gate."""

from __future__ import annotations

import os
from collections.abc import Sequence

from errdiag._config import Config, ErrorHandlingConfig, load_config
from errdiag._failure import Severity
from errdiag._files import StrPath
from errdiag._gate import Gate, with_tolerances

ConfigSource = StrPath | ErrorHandlingConfig | None


def resolve_config(source: ConfigSource) -> Config:
    """A call reads a config file only if it names one, so its result is the same anywhere."""
    if source is None:
        return Config()
    if isinstance(source, ErrorHandlingConfig):
        return Config(error_handling=source)
    return load_config(source)


def make_gate(
    config: Config,
    command: str,
    *,
    max_failures: int | str | None,
    fail_on: Severity | None,
    ignore: Sequence[str],
    baseline: StrPath | None,
) -> Gate:
    """The gate of the config file, with a call's own tolerances laid over it."""
    section = with_tolerances(
        config.gate,
        command,
        max_failures=max_failures,
        fail_on=fail_on,
        ignore=listed(ignore),
        baseline=None if baseline is None else os.fspath(baseline),
    )
    return Gate(section, command)


def listed(names: Sequence[str]) -> list[str]:
    """One name may stand for a list of one."""
    return [names] if isinstance(names, str) else list(names)
