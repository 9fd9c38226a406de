"""The library's three checks. Each runs its command's engine, and then the gate."""

from __future__ import annotations

from errdiag._config import Config, ErrorHandlingConfig, load_config
from errdiag._files import StrPath

ConfigSource = StrPath | ErrorHandlingConfig | None


def resolve_config(source: ConfigSource) -> Config:
    """A call reads a config file only if it names one, so its result is the same anywhere."""
    if source is None:
        return Config()
    if isinstance(source, ErrorHandlingConfig):
        return Config(error_handling=source)
    return load_config(source)
