"""The frame around every check: flags, config, progress, signals, the gate, and the output."""

from __future__ import annotations

import functools
import gc
import inspect
import shlex
import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from errdiag._cli.inputs import named_files
from errdiag._cli.monitor import TerminalMonitor
from errdiag._cli.options import declare_flags, flag, take_settings
from errdiag._cli.output import Output, refused
from errdiag._core.monitor import Monitor
from errdiag._core.redaction import redacted
from errdiag._core.report import Report
from errdiag._gate import Gate
from errdiag._render import FORMATS
from errdiag._settings import Config, load_config
from errdiag._settings.setting import Panel

Check = Callable[..., Report]


@dataclass(frozen=True)
class Invocation:
    """What the frame has made ready for a check."""

    config: Config
    monitor: Monitor
    output: Output


class CheckCommand:
    """A command that can be called with its arguments by name, or be given to the parser."""

    def __init__(
        self, name: str, sections: tuple[str, ...], monitor: type[TerminalMonitor], check: Check
    ) -> None:
        self._check, self._sections = check, (*sections, "gate")
        self._run = functools.partial(_run, name, self._sections, check, monitor)

    def __call__(self, **values: Any) -> int:
        _, target, *_ = inspect.signature(self._check).parameters
        return self._run(values.pop(target), **values)

    def with_flags(self) -> Callable[..., int]:
        _, *own = inspect.signature(self._check, eval_str=True).parameters.values()
        _, *shared, _ = inspect.signature(self._run, eval_str=True).parameters.values()
        called = functools.wraps(self._check)(lambda **values: self(**values))
        declare_flags(called, own, self._sections, shared)
        return called


def check_command(
    name: str, *sections: str, monitor: type[TerminalMonitor] = TerminalMonitor
) -> Callable[[Check], CheckCommand]:
    """Make a command of a function that takes an `Invocation`, its targets, and its own flags.

    It also gets the flags of `_run`, the gate's, and one for each setting of `sections`.
    """
    return functools.partial(CheckCommand, name, sections, monitor)


def _run(
    command: str,
    sections: tuple[str, ...],
    check: Check,
    display: type[TerminalMonitor],
    target: str | list[str] | None,
    /,
    config: Annotated[
        str | None, flag("--config", "FILE", None, "Read this file, not ./errdiag.yaml.")
    ] = None,
    format: Annotated[
        str, flag("--format", "FORMAT", Panel.OUTPUT, f"What to print: {', '.join(FORMATS)}.")
    ] = "table",
    reports: Annotated[
        list[str] | None,
        flag("--report", "FORMAT=PATH", Panel.OUTPUT, "Also write a file. Repeatable."),
    ] = None,
    quiet: Annotated[bool, flag("--quiet -q", None, Panel.OUTPUT, "Show no progress.")] = False,
    **values: Any,
) -> int:
    """Run `check` and deliver its report, or the reason why there is none."""
    targets = [target] if isinstance(target, str) else target or ["-"]
    typed = (item for v in values.values() for item in (v if isinstance(v, list) else [v]))
    words = [*targets, *(item for item in typed if isinstance(item, str))]
    if command == "run" or (check.__name__ == "scan" and len(targets) > 1):
        # As one text, in which `--token VALUE` is known for a secret
        targets = [shlex.join(targets)]
    output, monitor = Output(), Monitor()
    try:
        output.choose(format, reports or [], named_files(words, config))
        settings = load_config(config).for_command(command, take_settings(values, sections))
        gate = Gate(settings.gate, command)
        output.withdraw_earlier_reports(command, targets)
        monitor = display(settings.error_handling, quiet=quiet)
        gc.freeze()  # what has been imported stays; see __main__
        gc.enable()
        with monitor.watching():
            report = gate.apply(check(Invocation(settings, monitor, output), target, **values))
        report.signal = report.signal or monitor.stop_signal
    except KeyboardInterrupt:
        report = Report(command=command, targets=redacted(targets), complete=False)
        report.stop_reason = "interrupted before any result"
        report.signal = monitor.stop_signal or int(signal.SIGINT)
    except Exception as error:
        report = refused(command, targets, error)
    output.deliver(report)
    return report.exit_code
