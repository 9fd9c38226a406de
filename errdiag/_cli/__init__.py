"""The command line. Each command returns its exit code, and `__main__` is the only exit."""

from __future__ import annotations

import contextlib
from itertools import takewhile

from errdiag._cli.console import prepare_streams
from errdiag._cli.inputs import named_files
from errdiag._cli.output import Output, refused
from errdiag.errors import ConfigError

_MODULES = {
    "run": "run_command",
    "scan": "scan",
    "check-ckpt": "check_ckpt",
    "logs": "logs",
    "merge": "merge",
    "show": "show",
    "explain": "explain",
}


def run(arguments: list[str]) -> int:
    prepare_streams()
    command = arguments[0] if arguments and arguments[0] in _MODULES else ""
    try:
        if arguments[:2] == ["run", "--"] and arguments[2:]:
            # With no flag to read, the job need not wait a tenth of a second for the parser.
            from errdiag._cli.run_command import run_command

            return run_command(command=arguments[2:])
        from errdiag._cli.parser import application

        # Building the other commands' flags would slow every start.
        parse = application({command: _MODULES[command]} if command else _MODULES)
        code = parse(arguments, prog_name="errdiag", standalone_mode=False)
    except KeyboardInterrupt:
        code = 130
    except Exception as error:
        code = _refuse(error, command, arguments)
    return int(code or 0)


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
