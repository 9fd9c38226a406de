"""Puts our code around a library's function, such that a fault of ours never reaches the caller."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from errdiag._probes.import_hooks import when_imported

Callback = Callable[..., Any]


class Hooks:
    """The hooks that serve one purpose. A fault in any turns them all off, and is told once."""

    def __init__(self, on_fault: Callable[[Exception], None]) -> None:
        self.are_on = True
        self._on_fault = on_fault

    def guarded(self, function: Callback) -> Callback:
        """`function`, which returns None once the hooks are off."""

        def called(*arguments: Any, **options: Any) -> Any:
            try:
                return function(*arguments, **options) if self.are_on else None
            except Exception as error:
                self._fail(error)
                return None

        return called

    def _fail(self, error: Exception) -> None:
        # A signal handler of the job's may raise anywhere, and so may a full stack.
        if _is_the_jobs(error):
            raise error
        self.are_on = False
        self._on_fault(error)

    def when_imported(self, name: str, install: Callback) -> None:
        when_imported(name, self.guarded(install))

    def around(
        self,
        holder: Any,
        name: str,
        *,
        before: Callback | None = None,
        after: Callback | None = None,
        failed: Callback | None = None,
    ) -> None:
        """Wrap `holder.name`. Each callback gets its arguments, after the result or the error.

        `before` may return a tuple, which takes the place of the positional arguments.
        """
        original = getattr(holder, name)
        rescue = failed and self.guarded(failed)

        # Without `guarded`, whose calls every step would pay for.
        @functools.wraps(original)
        def watched(*arguments: Any, **options: Any) -> Any:
            given = arguments
            try:
                if before and self.are_on:
                    try:
                        given = before(*arguments, **options) or arguments
                    except Exception as error:
                        self._fail(error)
                result = original(*given, **options)
            except BaseException as error:
                # The job prints the traceback that it would without us.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                if rescue:
                    rescue(error, *arguments, **options)
                raise
            if after and self.are_on:
                try:
                    after(result, *arguments, **options)
                except Exception as error:
                    self._fail(error)
            return result

        setattr(holder, name, watched)


def _is_the_jobs(error: Exception) -> bool:
    """Whether it comes from a signal handler, as that which torch has for a dead worker does."""
    import signal
    import traceback

    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    plain = (getattr(handler, "func", handler) for handler in handlers)
    codes = {getattr(handler, "__code__", None) for handler in plain}
    frames = traceback.walk_tb(error.__traceback__)
    return isinstance(error, RecursionError) or any(frame.f_code in codes for frame, _ in frames)
