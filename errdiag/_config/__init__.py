"""The settings of every command: defaults, then the config file, then flags."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass, field
from typing import Any, TypeVar

from errdiag._config.checkpoint import CheckpointConfig
from errdiag._config.error_handling import ErrorHandlingConfig
from errdiag._config.gate import GateConfig
from errdiag._config.scan import ScanConfig
from errdiag._files import StrPath

__all__ = [
    "CheckpointConfig",
    "Config",
    "ErrorHandlingConfig",
    "GateConfig",
    "ScanConfig",
    "load_config",
    "override",
]

DEFAULT_FILES = ("errdiag.yaml", "errdiag.yml")

Section = TypeVar("Section", ErrorHandlingConfig, ScanConfig, CheckpointConfig, GateConfig)


@dataclass(frozen=True)
class Config:
    error_handling: ErrorHandlingConfig = field(default_factory=ErrorHandlingConfig)
    scan: ScanConfig = field(default_factory=ScanConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    gate: GateConfig = field(default_factory=GateConfig)


def load_config(path: StrPath | None) -> Config:
    """Read `path`, or else `errdiag.yaml` in the working directory if there is one."""
    if path is None:
        path = next((name for name in DEFAULT_FILES if os.path.lexists(name)), None)
    if path is None:
        return Config()
    from errdiag._config.file import read_config_file  # imports yaml and pydantic

    return read_config_file(path, Config)


def override(section: Section, **flags: Any) -> Section:
    """`section` with the flags that were given, that is, those that are not None."""
    return dataclasses.replace(section, **{k: v for k, v in flags.items() if v is not None})
