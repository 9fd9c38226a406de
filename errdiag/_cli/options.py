"""The flags that every check shares."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

import typer

from errdiag._render import FORMATS

_OUTPUT, _GATE = "Output", "Gate"

ConfigFile = Annotated[
    str | None,
    typer.Option("--config", metavar="FILE", help="Read this file, not ./errdiag.yaml."),
]
Format = Annotated[
    str,
    typer.Option(
        "--format",
        metavar="FORMAT",
        help=f"What to print: {', '.join(FORMATS)}.",
        rich_help_panel=_OUTPUT,
    ),
]
Reports = Annotated[
    list[str] | None,
    typer.Option(
        "--report",
        metavar="FORMAT=PATH",
        help="Also write a file. Repeatable.",
        rich_help_panel=_OUTPUT,
    ),
]
Quiet = Annotated[
    bool, typer.Option("--quiet", "-q", help="Show no progress.", rich_help_panel=_OUTPUT)
]
MaxFailures = Annotated[
    str | None,
    typer.Option(
        "--max-failures",
        metavar="N|P%",
        help="Pass with up to this many failed items.",
        rich_help_panel=_GATE,
    ),
]
FailOn = Annotated[
    str | None,
    typer.Option(
        "--fail-on",
        metavar="SEVERITY",
        help="error (the default) or warning.",
        rich_help_panel=_GATE,
    ),
]
Ignore = Annotated[
    list[str] | None,
    typer.Option(
        "--ignore",
        metavar="ID",
        help="Tolerate a rule or a fingerprint. Repeatable.",
        rich_help_panel=_GATE,
    ),
]
Baseline = Annotated[
    str | None,
    typer.Option(
        "--baseline",
        metavar="FILE",
        help="Fail only on what is new since this JSON report.",
        rich_help_panel=_GATE,
    ),
]


@dataclass(frozen=True)
class SharedFlags:
    config: str | None
    format: str
    reports: list[str] | None
    quiet: bool
    max_failures: str | None
    fail_on: str | None
    ignore: list[str] | None
    baseline: str | None
