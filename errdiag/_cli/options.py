"""The flags of a check: those that all of them share, and one for each of its settings."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, get_type_hints

import typer

from errdiag._render import FORMATS
from errdiag._settings import SECTIONS
from errdiag._settings.setting import Panel, Setting, settings_of
from errdiag.errors import ConfigError

Command = Callable[..., int]

#: The help's table would cut its long names short at 80 columns, so they are listed below it.
_UNTABLED = "error_handling"


def flag(name: str, metavar: str | None, panel: Panel | None, text: str) -> Any:
    """An option, to stand in `Annotated`."""
    heading = panel.value if panel else None
    return typer.Option(*name.split(), metavar=metavar, help=text, rich_help_panel=heading)


@dataclass(frozen=True)
class SharedFlags:
    config: Annotated[
        str | None, flag("--config", "FILE", None, "Read this file, not ./errdiag.yaml.")
    ] = None
    format: Annotated[
        str, flag("--format", "FORMAT", Panel.OUTPUT, f"What to print: {', '.join(FORMATS)}.")
    ] = "table"
    reports: Annotated[
        list[str] | None,
        flag("--report", "FORMAT=PATH", Panel.OUTPUT, "Also write a file. Repeatable."),
    ] = None
    quiet: Annotated[bool, flag("--quiet -q", None, Panel.OUTPUT, "Show no progress.")] = False


@dataclass(frozen=True)
class Flags(SharedFlags):
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # as typed, by section

    def words(self) -> list[str]:
        """The settings that are text, any of which may name a file."""
        values = (value for section in self.settings.values() for value in section.values())
        items = (item for v in values for item in (v if isinstance(v, list) else [v]))
        return [item for item in items if isinstance(item, str)]

    def given(self) -> dict[str, dict[str, Any]]:
        """The settings by section, with `KEY=VALUE` words read into mappings."""
        return {
            section: {name: _read(section, name, value) for name, value in values.items()}
            for section, values in self.settings.items()
        }


def with_flags(*sections: str) -> Callable[[Command], Command]:
    """Give a command the shared flags, the gate's and those of `sections`, as its `flags`."""
    sections = (*sections, "gate")

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def called(**values: Any) -> int:
            shared = {name: values.pop(name) for name in SharedFlags.__annotations__}
            settings = {
                section: {name: values.pop(name) for name in _settings(section)}
                for section in sections
            }
            return command(flags=Flags(**shared, settings=settings), **values)

        own = dict(inspect.signature(command, eval_str=True).parameters)
        del own["flags"]
        shared = get_type_hints(SharedFlags, include_extras=True)
        parameters = [
            *(_parameter(name, each.annotation, each.default) for name, each in own.items()),
            *(_option(section, name) for section in sections for name in _settings(section)),
            *(_parameter(name, hint, getattr(SharedFlags, name)) for name, hint in shared.items()),
        ]
        parameters.sort(key=_place_in_help)
        called.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        called.__annotations__ = {p.name: p.annotation for p in parameters}
        return called

    return decorate


def untabled_help() -> str:
    """The flags of error handling, for the end of the help."""
    lines = ["Error handling. Each field of that config section is a flag:"]
    for name, setting in _settings(_UNTABLED).items():
        spelling = " ".join(filter(None, [_flag_name(name, setting), setting.metavar]))
        lines.append(f"{spelling}: {_help(_UNTABLED, name)}")
    return "\n\n".join(lines)


def _settings(section: str) -> dict[str, Setting]:
    return settings_of(SECTIONS[section])


def _option(section: str, name: str) -> inspect.Parameter:
    """Its default is None, so that a flag which is not given leaves the config file's value."""
    setting = _settings(section)[name]
    option = flag(_flag_name(name, setting), setting.metavar, setting.panel, _help(section, name))
    option.hidden = section == _UNTABLED
    kind = list[str] if setting.kind in (list, dict) else setting.kind
    return _parameter(name, Annotated[kind | None, option], None)


def _parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, annotation=annotation, default=default)


def _place_in_help(parameter: inspect.Parameter) -> int:
    panel = parameter.annotation.__metadata__[0].rich_help_panel
    return list(Panel).index(Panel(panel)) if panel else -1


def _flag_name(name: str, setting: Setting) -> str:
    words = name.replace("_", "-")
    return setting.flag or (f"--{words}/--no-{words}" if setting.kind is bool else f"--{words}")


def _help(section: str, name: str) -> str:
    setting, default = _settings(section)[name], getattr(SECTIONS[section], name, None)
    if setting.kind in (list, dict):
        return f"{setting.help} Repeatable."
    if not default or setting.kind is bool:
        return setting.help
    return f"{setting.help} Default: {str(default).removesuffix('.0')}."


def _read(section: str, name: str, words: Any) -> Any:
    """A mapping's metavar shows how it is typed: `KEY=VALUE` sets a key, `KEY:ITEM` adds to it."""
    setting = _settings(section)[name]
    if setting.kind is not dict:
        return words
    separator = "=" if "=" in str(setting.metavar) else ":"
    mapping: dict[str, Any] = {}
    for word in words or ():
        key, found, value = word.partition(separator)
        if not found or not key:
            typed = _flag_name(name, setting)
            message = f"{typed} {word} has no {separator!r}"
            raise ConfigError(message, hint=f"Write {typed} {setting.metavar}.")
        mapping[key] = value if separator == "=" else [*mapping.get(key, ()), value]
    return mapping
