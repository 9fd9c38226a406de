"""Reads a Grain pipeline so that each failure is that of one record."""

from __future__ import annotations

import contextlib
import inspect
import sys
from typing import Any

from errdiag._capture import live_frames

_PREFETCH = "grain._src.python.dataset.transformations.prefetch"
_PROCESS_MODULES = (".process_prefetch", ".grain_pool")

CAVEAT = "Faults of Grain's read threads: the records were read one at a time."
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
            raise
        except Exception:
            with contextlib.suppress(IndexError):
                self.set_state({"next_index": self.get_state()["next_index"] + 1})
            raise

    iterator.__init__, iterator.__next__ = start_without_threads, _step_over_errors
    return True


def was_stepped_over(error: BaseException) -> bool:
    """Whether it cost only its own record."""
    return any(frame.f_code.co_name == "_step_over_errors" for frame in live_frames(error))


def ended_a_process(error: BaseException) -> bool:
    """A process of Grain's stops at its first error, with the rest of its share unread."""
    modules = (str(frame.f_globals.get("__name__")) for frame in live_frames(error))
    return any(name.startswith("grain.") and name.endswith(_PROCESS_MODULES) for name in modules)
