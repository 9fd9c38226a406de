"""YAML as a tree of nodes, which keep each value's line and its text as it was typed.

Loaded as plain data, `1e-3` would be a string, the fingerprint `0123456701234567` an octal
number, and the first of two equal keys would be lost.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

DEPTH_LIMIT = 20
NODE_LIMIT = 100_000  # with every alias written out

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = ("null", "bool", "int", "float", "str", "timestamp", "seq", "map", "merge", "value")
_EXPONENT = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_INTEGER = re.compile(r"[-+]?\d[\d_]*")
_SYNTAX_HINT = "Write `key: value`, indent evenly, and quote a value that holds `: ` or ` #`."


class Mistake(Exception):
    """Something wrong at a line of the file, counted from 1."""

    def __init__(self, where: Node | int, message: str, hint: str | None) -> None:
        self.line = where if isinstance(where, int) else where.start_mark.line + 1
        self.message = message
        self.hint = hint


def parse(text: str) -> Node | None:
    """The one document in `text`, or None if it is empty."""
    # Text pasted from a web page is indented with no-break spaces.
    text = re.sub(r"(?m)^[ \xa0]+|(?<=:)\xa0", lambda match: " " * len(match[0]), text)
    # PyYAML refuses a tab even where it is no indentation.
    text = re.sub(r"(?m)(?<![ \t])[ \t]+(?=\r?$)|(?<=:)\t+", " ", text)
    try:
        documents = [node for node in yaml.compose_all(text, _BoundedLoader) if not is_null(node)]
    except yaml.MarkedYAMLError as error:
        raise _syntax_mistake(error) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        message = f"not YAML: it holds the character U+{error.character:04X}"
        raise Mistake(line, message, "Check that this is the file you meant.") from None
    except (ValueError, OverflowError):  # an escape past the end of Unicode, or a huge version
        raise Mistake(1, "not YAML: a number in it is out of range", _SYNTAX_HINT) from None
    if len(documents) > 1:
        raise Mistake(documents[1], "a second YAML document starts", "Remove the `---` line.")
    return documents[0] if documents else None


def is_null(node: Node) -> bool:
    """Nothing, `null`, `~`, or Python's `None`."""
    if not isinstance(node, ScalarNode) or node.style is not None:
        return False
    return node.value.lower() in ("", "~", "null", "none")


def entries(node: MappingNode) -> list[tuple[ScalarNode, Node]]:
    """The keys and values of a mapping, with those that `<<` merges into it."""
    own: dict[str, tuple[ScalarNode, Node]] = {}
    merged: dict[str, tuple[ScalarNode, Node]] = {}
    for key, value in node.value:
        if not isinstance(key, ScalarNode):
            raise Mistake(key, "a key is a list or a mapping", "Write `key: value`.")
        if key.tag == f"{_TAG}merge":
            for pair in _merged_entries(value):
                merged.setdefault(pair[0].value, pair)
        elif key.value in own:
            raise repeated(key, own[key.value][0])
        else:
            own[key.value] = key, value
    return list((merged | own).values())


def repeated(key: Node, first: Node) -> Mistake:
    message = f"{key.value} is already set on line {first.start_mark.line + 1}"
    return Mistake(key, message, "Keep one of the two.")


def plain_data(node: Node) -> Any:
    """The value of a node for which no type is declared."""
    if isinstance(node, MappingNode):
        return {plain_data(key): plain_data(value) for key, value in entries(node)}
    if isinstance(node, SequenceNode):
        return [plain_data(item) for item in node.value]
    text, kind = node.value, node.tag.removeprefix(_TAG)
    if kind == "null":
        return None
    if kind == "str":
        is_quoted = getattr(node, "style", None) is not None
        return float(text) if not is_quoted and _EXPONENT.fullmatch(text) else text
    if kind not in ("bool", "int", "float") or ":" in text:  # a date or `1:30` stays as typed
        return text
    try:
        if kind == "int" and _INTEGER.fullmatch(text):
            return int(text.replace("_", ""))  # 010 is ten, as on the command line
        return yaml.constructor.SafeConstructor().construct_object(node)
    except (ValueError, LookupError):
        raise Mistake(node, f"{text[:40]!r} is no {kind}", "Quote it to make it text.") from None


def _merged_entries(node: Node) -> Iterator[tuple[ScalarNode, Node]]:
    for source in node.value if isinstance(node, SequenceNode) else [node]:
        if not isinstance(source, MappingNode):
            raise Mistake(node, "`<<` is given no mapping", "Merge an alias of a mapping.")
        yield from entries(source)


def _syntax_mistake(error: yaml.MarkedYAMLError) -> Mistake:
    mark = error.problem_mark or error.context_mark
    problem = error.problem or ""
    if error.context_mark and error.context and "token" not in error.context:
        problem += f", {error.context} from line {error.context_mark.line + 1}"
    hint = _SYNTAX_HINT
    if "'\\t'" in problem:
        hint = "Indent with spaces: YAML allows no tabs."
    elif "cannot start any token" in problem or "alias" in problem:
        hint = 'Quote a value that starts with @, % or *, as in only: "@bad.txt".'
    return Mistake(mark.line + 1 if mark else 1, f"not valid YAML: {problem}", hint)


class _BoundedLoader(yaml.SafeLoader):
    """Refuses a tree that is too deep or too large once its aliases are followed."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._extents: dict[int, tuple[int, int]] = {}  # size and height of each finished node

    def compose_node(self, parent: Node | None, index: Any) -> Node:
        is_alias = self.check_event(yaml.AliasEvent)
        line = self.peek_event().start_mark.line + 1  # type: ignore[no-untyped-call]
        self._depth += 1
        self._check_depth(line, 0)
        node: Any = super().compose_node(parent, index)
        if not is_alias:
            self._measure(node, line)
        elif id(node) not in self._extents:
            raise Mistake(line, "an alias refers to a value that holds it", "Remove the alias.")
        self._check_depth(line, self._extents[id(node)][1])
        self._depth -= 1
        return node  # type: ignore[no-any-return]

    def _check_depth(self, line: int, height: int) -> None:
        if self._depth + height > DEPTH_LIMIT:
            message = f"values are nested more than {DEPTH_LIMIT} deep"
            raise Mistake(line, message, "Check that this is the file you meant.")

    def _measure(self, node: Node, line: int) -> None:
        if node.tag.removeprefix(_TAG) not in _PLAIN_TAGS:
            message = f"the tag {node.tag.replace(_TAG, '!!')} is not supported"
            raise Mistake(line, message, "Write plain values, as yaml.safe_dump does.")
        children = node.value if isinstance(node, SequenceNode) else []
        if isinstance(node, MappingNode):
            children = [child for pair in node.value for child in pair]
        extents = [self._extents[id(child)] for child in children]
        size = 1 + sum(size for size, _ in extents)
        if size > NODE_LIMIT:
            message = f"there are more than {NODE_LIMIT:,} values, counting what aliases repeat"
            raise Mistake(line, message, 'Move a long list of indices to a file: only: "@FILE".')
        self._extents[id(node)] = size, max((height + 1 for _, height in extents), default=0)
