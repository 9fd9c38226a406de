"""Reads and validates a config file."""

from __future__ import annotations

from typing import TypeVar

import pydantic
import yaml

from errdiag._files import StrPath, read_text

Parsed = TypeVar("Parsed")


def read_config_file(path: StrPath, schema: type[Parsed]) -> Parsed:
    data = yaml.safe_load(read_text(path, "config file", limit=1 << 20)) or {}
    return pydantic.TypeAdapter(schema).validate_python(data)
