"""Reads a config file into the sections' dataclasses, whose types say how to read each value."""

from __future__ import annotations

import dataclasses
import os
import re
import types
import typing
from difflib import get_close_matches
from typing import Any, Literal, TypeVar

import pydantic
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from errdiag._core.files import StrPath, read_text
from errdiag._settings.yaml_nodes import Mistake, entries, is_null, parse, plain_data, repeated
from errdiag.errors import ConfigError

Parsed = TypeVar("Parsed")

_SIZE_LIMIT = 1 << 18
_FLAT_SECTION = "error_handling"  # its keys may make up the whole file
_INDEX_LISTS = ("scan.only",)  # text that may also be written as a list
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "one value"}
_QUOTES = ("\u201c\u201d", "\u2018\u2019")  # as a word processor leaves them


def read_config_file(path: StrPath, schema: type[Parsed]) -> Parsed:
    """`schema` is a dataclass of sections, each a dataclass of settings with defaults."""
    text = read_text(path, "config file", limit=_SIZE_LIMIT)
    try:
        root = parse(text)
        return schema() if root is None else schema(**_read_sections(root, _fields(schema)))
    except Mistake as mistake:
        message = f"{os.fspath(path)}, line {mistake.line}: {mistake.message}"
        raise ConfigError(message, hint=mistake.hint) from None


def _read_sections(root: Node, sections: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(root, MappingNode):
        raise Mistake(
            root,
            f"the file holds {_shown(root)}, not settings",
            f"Write `key: value` lines, with a space after the colon, under {_listed(sections)}.",
        )
    keys = [key.value for key, _ in entries(root)]
    has_section = any(_match(key, sections) for key in keys)
    if not has_section and any(_match(key, _fields(sections[_FLAT_SECTION])) for key in keys):
        return {_FLAT_SECTION: _read_section(root, _FLAT_SECTION, sections)}
    found = _known_entries(root, None, sections)
    return {name: _read_section(node, name, sections) for name, (_, node) in found.items()}


def _read_section(node: Node, name: str, sections: dict[str, Any]) -> Any:
    section, fields = sections[name], _fields(sections[name])
    if is_null(node):
        return section()
    if not isinstance(node, MappingNode):
        hint = f"Indent `key: value` lines under it. Its keys are {_listed(fields)}."
        raise Mistake(node, f"{name} cannot be {_shown(node)}", hint)
    found = _known_entries(node, name, sections)
    values = {key: _read(value, fields[key], f"{name}.{key}") for key, (_, value) in found.items()}
    try:
        return section(**values)
    except ConfigError as error:
        alone = {_refusal(section, key, value): key for key, value in values.items()}
        culprit = alone.get(error.message)
        prefix = f"{name}." if error.message.startswith(f"{culprit} ") else f"in {name}, "
        where = found[culprit][0] if culprit else node
        raise Mistake(where, prefix + error.message, error.hint) from None


def _refusal(section: Any, key: str, value: Any) -> str | None:
    """What `section` has against this one setting."""
    try:
        section(**{key: value})
    except ConfigError as error:
        return error.message
    return None


def _known_entries(
    node: MappingNode, section: str | None, sections: dict[str, Any]
) -> dict[str, tuple[Node, Node]]:
    """The entries of `section`, or of the top level, by their proper names."""
    known = _fields(sections[section]) if section else sections
    found: dict[str, tuple[Node, Node]] = {}
    for key, value in entries(node):
        name = _match(key.value, known)
        if name is None:
            place = f"in {section}" if section else "at the top level"
            hint = _hint_for_unknown(key.value, section, sections)
            raise Mistake(key, f"unknown key {_shown(key)} {place}", hint)
        if name in found:
            raise repeated(key, found[name][0])
        found[name] = key, value
    return found


def _hint_for_unknown(key: str, section: str | None, sections: dict[str, Any]) -> str:
    known = _fields(sections[section]) if section else sections
    if name := _match(key, sections):
        return f"{name} is a section: remove the indentation before it."
    homes: dict[str, str] = {}
    for home, schema in sections.items():
        for field in _fields(schema):
            homes[field] = f"{homes[field]} or `{home}:`" if field in homes else f"`{home}:`"
    if name := _match(key, homes):
        return f"Indent {name} under {homes[name]}."
    for name in get_close_matches(key[:100].lower().replace("-", "_"), [*known, *homes], 1):
        return f"Did you mean {name}{'' if name in known else f', under {homes[name]}'}?"
    return f"The {'keys' if section else 'sections'} are {_listed(known)}."


def _read(node: Node, wanted: Any, name: str) -> Any:
    """The value at `node` as the type `wanted`."""
    origin, arguments = typing.get_origin(wanted), typing.get_args(wanted)
    if wanted is Any:
        return plain_data(node)
    if origin in (types.UnionType, typing.Union):
        if type(None) in arguments and is_null(node):
            return None
        return _read(node, str if str in arguments else arguments[0], name)
    if origin in (list, tuple):
        items = node.value if isinstance(node, SequenceNode) else [] if is_null(node) else [node]
        return origin(_read(item, arguments[0], name) for item in items)
    if origin is dict:
        if is_null(node):
            return {}
        if not isinstance(node, MappingNode):
            raise Mistake(node, f"{name} cannot be {_shown(node)}", "Indent `key: value` under it.")
        return {k.value: _read(v, arguments[1], f"{name}.{k.value}") for k, v in entries(node)}
    if name in _INDEX_LISTS and isinstance(node, SequenceNode) and node.value:
        return ",".join(_read_scalar(item, str, name) for item in node.value)
    return _read_scalar(node, wanted, name)


def _read_scalar(node: Node, wanted: Any, name: str) -> Any:
    choices = typing.get_args(wanted) if typing.get_origin(wanted) is Literal else ()
    if isinstance(node, ScalarNode) and not is_null(node):
        text = node.value.strip()
        if text[:1] + text[-1:] in _QUOTES:
            text = text[1:-1]
        try:
            value = _number_or_text(text) if wanted is int else text.lower() if choices else text
            return pydantic.TypeAdapter(wanted).validate_python(value)
        except ValueError:
            pass
    expected = " or ".join(choices) or _WANTED.get(wanted, "another value")
    raise Mistake(
        node, f"{name} cannot be {_shown(node)}", f"Set it to {expected}, or remove the line."
    )


def _number_or_text(text: str) -> float | str:
    """pydantic takes `1e3` for no integer, and `1.000`, which may be a thousand, for one."""
    if re.fullmatch(r"\d{1,3}\.000", text):
        raise ValueError(text)
    return float(text) if re.fullmatch(r"[\d.]+[eE]\+?\d+", text) else text.replace("_", "")


def _fields(schema: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(schema)
    return {field.name: hints[field.name] for field in dataclasses.fields(schema) if field.init}


def _match(key: str, known: dict[str, Any]) -> str | None:
    """The known name that `key` spells, in any letter case and with dashes or underscores."""
    letters = re.sub(r"[-_\s]", "", key.lower())
    return next((name for name in known if name.replace("_", "") == letters), None)


def _shown(node: Node) -> str:
    if isinstance(node, ScalarNode):
        return repr(node.value[:60]) if node.value else "empty"
    kind = "list" if isinstance(node, SequenceNode) else "mapping"
    return f"a {kind}" if node.value else f"an empty {kind}"


def _listed(names: dict[str, Any]) -> str:
    return ", ".join(names)
