"""The command line. Each command returns its exit code, and `__main__` is the only exit."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from itertools import takewhile
from typing import Annotated

import typer

from errdiag._cli.check_ckpt import check_ckpt
from errdiag._cli.console import prepare_streams
from errdiag._cli.explain import explain
from errdiag._cli.inputs import named_files
from errdiag._cli.logs import logs
from errdiag._cli.merge import merge
from errdiag._cli.options import untabled_help
from errdiag._cli.output import Output, refused
from errdiag._cli.run_command import run_command
from errdiag._cli.scan import scan
from errdiag._cli.show import show
from errdiag._version import __version__
from errdiag.errors import ConfigError

_COMMANDS: dict[str, Callable[..., int]] = {
    "run": run_command,
    "scan": scan,
    "check-ckpt": check_ckpt,
    "logs": logs,
    "merge": merge,
    "show": show,
    "explain": explain,
}


def run(arguments: list[str]) -> int:
    prepare_streams()
    command = arguments[0] if arguments and arguments[0] in _COMMANDS else ""
    try:
        if arguments[:2] == ["run", "--"] and arguments[2:]:
            # With no flag to read, the job need not wait a tenth of a second for the parser.
            return run_command(command=arguments[2:])
        code = _application(command)(arguments, prog_name="errdiag", standalone_mode=False)
    except KeyboardInterrupt:
        code = 130
    except Exception as error:
        code = _refuse(error, command, arguments)
    return int(code or 0)


def _application(chosen: str) -> typer.Typer:
    application = typer.Typer(
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    application.callback()(_errdiag)
    for name, command in _COMMANDS.items():
        if chosen in ("", name):  # building the others' flags would slow every start
            epilog = untabled_help() if name in ("scan", "run") else None
            # What follows the name of a watched command is that command's, even with no `--`.
            parsing = {"allow_interspersed_args": name != "run"}
            application.command(name, epilog=epilog, context_settings=parsing)(command)
    return application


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


def _refuse(error: Exception, command: str, arguments: list[str]) -> int:
    """Report an error from outside a check, such as a bad flag, in the format asked for."""
    # typer's usage errors are click's in some releases and its own in others.
    if hasattr(error, "format_message"):
        hint = f"See {' '.join(filter(None, ('errdiag', command, '--help')))}."
        error = ConfigError(error.format_message(), hint=hint)
    output = Output()
    formats, reports, configs = (
        _values_of(flag, list(takewhile("--".__ne__, arguments)))
        for flag in ("--format", "--report", "--config")
    )
    words = [word for word in arguments if word.removeprefix("--report=") not in reports]
    others = named_files(words, configs[-1] if configs else None)
    with contextlib.suppress(ConfigError):
        output.choose(formats[-1] if formats else "table", reports, others)
    report = refused(command, [], error)
    output.deliver(report)
    return report.exit_code


def _values_of(flag: str, arguments: list[str]) -> list[str]:
    return [
        word.removeprefix(f"{flag}=") if before != flag else word
        for before, word in zip(["", *arguments], arguments, strict=False)
        if before == flag or word.startswith(f"{flag}=")
    ]
