"""The flags of a check: one for each of its settings."""

from __future__ import annotations

from inspect import Parameter, Signature
from typing import Annotated, Any

from errdiag._settings import SECTIONS
from errdiag._settings.setting import Panel, Setting, settings_of
from errdiag.errors import ConfigError

#: The help's table would cut its long names short at 80 columns, so they are listed below it.
_UNTABLED = "error_handling"


def flag(name: str, metavar: str | None, panel: Panel | None, text: str) -> Any:
    """An option, to stand in `Annotated`."""
    import typer  # only once a signature is read, which `run --` does not wait for

    from errdiag._cli.completion import VALUES

    heading = panel.value if panel else None
    return typer.Option(
        *name.split(),
        metavar=metavar,
        help=text,
        rich_help_panel=heading,
        autocompletion=VALUES.get(name),
    )


def argument(metavar: str, text: str) -> Any:
    """A positional argument, to stand in `Annotated`."""
    import typer

    return typer.Argument(metavar=metavar, help=text)


def declare_flags(
    command: Any, own: list[Parameter], sections: tuple[str, ...], shared: list[Parameter]
) -> None:
    """Give `command` the signature that typer reads its flags from."""
    options = (_option(section, name) for section in sections for name in _settings(section))
    parameters = [p.replace(kind=Parameter.KEYWORD_ONLY) for p in (*own, *options, *shared)]
    command.__signature__ = Signature(sorted(parameters, key=_place_in_help))
    command.__annotations__ = {p.name: p.annotation for p in parameters}


def take_settings(values: dict[str, Any], sections: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    """Remove the settings from the flags' `values`, and give them by section."""
    return {
        section: {name: _read(section, name, values.pop(name, None)) for name in _settings(section)}
        for section in sections
    }


def untabled_help() -> str:
    """The flags of error handling, for the end of the help."""
    lines = ["Error handling. Each field of that config section is a flag:"]
    for name, setting in _settings(_UNTABLED).items():
        spelling = " ".join(filter(None, [_flag_name(name, setting), setting.metavar]))
        lines.append(f"{spelling}: {_help(_UNTABLED, name)}")
    return "\n\n".join(lines)


def _settings(section: str) -> dict[str, Setting]:
    return settings_of(SECTIONS[section])


def _option(section: str, name: str) -> Parameter:
    """Its default is None, so that a flag which is not given leaves the config file's value."""
    setting = _settings(section)[name]
    option = flag(_flag_name(name, setting), setting.metavar, setting.panel, _help(section, name))
    option.hidden = section == _UNTABLED
    kind = list[str] if setting.kind in (list, dict) else setting.kind
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=None)


def _place_in_help(parameter: Parameter) -> int:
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
