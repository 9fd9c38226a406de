"""Keeps typer from importing pydantic for values that need no conversion.

Its newer releases validate every parameter with pydantic, even one that was not given, which would
double the time of a quick check. A release without these hooks is left as it is.
"""

from __future__ import annotations

from typing import Any

from typer.core import TyperCommand, TyperGroup


class PlainValuesCommand(TyperCommand):
    def get_params(self, ctx: Any) -> Any:
        return _with_shortcuts(super().get_params(ctx))


class PlainValuesGroup(TyperGroup):
    def get_params(self, ctx: Any) -> Any:
        return _with_shortcuts(super().get_params(ctx))


def _with_shortcuts(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        hook = getattr(parameter, "get_runtime_param", None)
        if hook and not isinstance(hook, _Shortcut) and hasattr(parameter, "type_descriptor"):
            parameter.get_runtime_param = _Shortcut(parameter)
    return parameters


class _Shortcut:
    def __init__(self, parameter: Any) -> None:
        self._typers_own = parameter.get_runtime_param
        self._annotation = getattr(parameter.type_descriptor, "annotation", None)

    def __call__(self) -> _Shortcut:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._typers_own(), name)

    def coerce(self, value: Any, *arguments: Any, **options: Any) -> Any:
        if self._annotation == list[str] and not isinstance(value, str):
            return list(value or ())
        if value is None or type(value) is self._annotation:
            return value
        return self._typers_own().coerce(value, *arguments, **options)
