"""Reads a Grain pipeline so that each failure is that of one record."""

from __future__ import annotations

import contextlib
import inspect
import sys
from typing import Any

from errdiag._diagnose.capture import live_frames

_PREFETCH = "grain._src.python.dataset.transformations.prefetch"
_ENDED = "_errdiag_ended"
_PROCESS_PREFETCH = "grain._src.python.dataset.transformations.process_prefetch"

CAVEAT = "Faults that need Grain's read threads, which a scan turns off in its own process."
PROCESS_HINT = (
    "Grain's processes stop at their first error. To find every bad record in one pass, scan the "
    "pipeline as it is before mp_prefetch, or with no workers."
)


def read_records_in_turn() -> bool:
    """Make the iterator of `to_iter_dataset` read without threads, and move on after an error.

    Its threads run hundreds of records ahead, so a crash or a warning would be blamed on another.
    And it does not count a record that raises: it tries that again for ever, or never ends.
    False if the target has not loaded Grain.
    """
    prefetch: Any = sys.modules.get(_PREFETCH)
    iterator = getattr(prefetch, "PrefetchDatasetIterator", None)
    if iterator is None:
        return False
    start, advance = iterator.__init__, iterator.__next__
    no_threads = sys.modules["grain._src.python.options"].ReadOptions(
        num_threads=0, prefetch_buffer_size=0
    )

    def start_without_threads(self: Any, *given: Any, **named: Any) -> None:
        call = inspect.signature(start).bind(self, *given, **named)
        call.arguments["read_options"] = no_threads
        start(*call.args, **call.kwargs)

    def _step_over_errors(self: Any) -> Any:
        try:
            return advance(self)
        except StopIteration:
            setattr(self, _ENDED, True)
            raise
        except Exception:
            with contextlib.suppress(IndexError):
                self.set_state({"next_index": self.get_state()["next_index"] + 1})
            raise

    iterator.__init__, iterator.__next__ = start_without_threads, _step_over_errors
    _mark_errors_of_processes()
    return True


def _mark_errors_of_processes() -> None:
    """By a frame of ours, since Grain takes its own out of a traceback."""
    iterator = getattr(sys.modules.get(_PROCESS_PREFETCH), "ProcessPrefetchDatasetIterator", None)
    if iterator is None:
        return
    advance = iterator.__next__

    def _read_from_a_process(self: Any) -> Any:
        return advance(self)

    iterator.__next__ = _read_from_a_process


def was_read_past(error: BaseException) -> bool:
    """Whether the records that it came from were read to their end. A mix stops at any error."""
    return any(
        frame.f_code.co_name == "_step_over_errors" and hasattr(frame.f_locals.get("self"), _ENDED)
        for frame in live_frames(error)
    )


def ended_a_process(error: BaseException) -> bool:
    """A process of Grain's stops at its first error, with the rest of its share unread."""
    return any(frame.f_code.co_name == "_read_from_a_process" for frame in live_frames(error))
