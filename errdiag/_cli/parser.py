"""Reads the arguments with typer, and calls the command that they name."""

from __future__ import annotations

import importlib
from typing import Annotated

import typer

from errdiag._cli.options import untabled_help
from errdiag._cli.runner import CheckCommand
from errdiag._version import __version__


def application(modules: dict[str, str]) -> typer.Typer:
    """With a command of each name, which is its module's function of the module's own name."""
    built = typer.Typer(
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    built.callback()(_errdiag)
    for name, module in modules.items():
        command = getattr(importlib.import_module(f"{__package__}.{module}"), module)
        epilog = untabled_help() if name in ("scan", "run") else None
        # What follows the name of a watched command is that command's, even with no `--`.
        parsing = {"allow_interspersed_args": name != "run"}
        add = built.command(name, epilog=epilog, context_settings=parsing)
        add(command.with_flags() if isinstance(command, CheckCommand) else command)
    return built


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"errdiag {__version__}")
        raise typer.Exit


def _errdiag(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Find what would kill a training run, or what did.

    Exit codes: 0 passed, 1 faults found, 2 could not do the job, 130 or 143 interrupted.
    """
