"""Logs each process's unflushed summaries before it ends, however a DataLoader ends it.

- A main process runs `atexit` handlers. A forked worker runs only multiprocessing's finalizers.
- Persistent workers run neither: their exiting parent terminates them. So the parent first sends
  its daemon children SIGWINCH, which any process ignores by default, and workers flush on it.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
import time
from types import FrameType

from errdiag._wrappers.summary import ExceptionSummary
from errdiag._wrappers.torch_bases import get_worker_info

_FLUSH_SIGNAL = getattr(signal, "SIGWINCH", None)
_GRACE_SECONDS = 0.25
_WATCH_LIMIT = 100

_watched: dict[ExceptionSummary, None] = {}  # in order of their latest failure


def flush_before_exit(summary: ExceptionSummary) -> None:
    """Keep `summary` until then, even if its dataset goes first."""
    _watched.pop(summary, None)
    _watched[summary] = None
    for oldest in list(_watched)[:-_WATCH_LIMIT]:  # a job may make a new wrapper every epoch
        _watched.pop(oldest, None)
        oldest.flush()
    _prepare_to_flush(os.getpid())


def warn_workers_before_exit() -> None:
    """For the process that makes a wrapper, and so may hand it to workers."""
    _prepare_to_warn(os.getpid())


@functools.cache
def _prepare_to_flush(pid: int) -> None:
    atexit.register(_flush_all)  # the later the handler, the sooner it runs: before logging's own
    multiprocessing.util.Finalize(None, _flush_all, exitpriority=0)
    is_main_thread = threading.current_thread() is threading.main_thread()
    if _FLUSH_SIGNAL and is_main_thread and get_worker_info() is not None:
        signal.signal(_FLUSH_SIGNAL, _flush_all)
        signal.siginterrupt(_FLUSH_SIGNAL, False)  # C code need not expect an interrupted read


@functools.cache
def _prepare_to_warn(pid: int) -> None:
    # Finalizers with a priority run before multiprocessing terminates the daemons.
    multiprocessing.util.Finalize(None, _warn_workers, exitpriority=0)


def _flush_all(number: int = 0, frame: FrameType | None = None) -> None:
    for summary in list(_watched):
        summary.flush()


def _warn_workers() -> None:
    workers = [child.pid for child in multiprocessing.active_children() if child.daemon]
    if _FLUSH_SIGNAL and workers:
        for pid in filter(None, workers):
            with contextlib.suppress(OSError):
                os.kill(pid, _FLUSH_SIGNAL)
        time.sleep(_GRACE_SECONDS)


def forget_counts() -> None:
    """A forked child leaves what it has inherited for its parent to log."""
    while _watched:
        _watched.popitem()[0].reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget_counts)
