"""What every wrapper does about a failure: let it through, or count it, wait, or give up."""

from __future__ import annotations

import operator
import os
import time
from bdb import BdbQuit
from collections.abc import Iterable
from typing import Any

from errdiag._classify import is_break_request
from errdiag._config import ErrorHandlingConfig
from errdiag._config.error_handling import SCANNING_VARIABLE, backoff_seconds
from errdiag._files import StrPath
from errdiag._ranges import IndexSet, read_ranges
from errdiag._text import counted
from errdiag._wrappers import last_words
from errdiag._wrappers.summary import ExceptionSummary
from errdiag.errors import ConfigError, RunError

Skip = StrPath | Iterable[int] | None

_SKIP_LIMIT = 1 << 32  # indices in all; `0-999999999999` is a typing error, and would fill memory


class Recovery:
    """One wrapper's settings and counts. A copy, such as a worker gets, counts from zero."""

    def __init__(self, config: ErrorHandlingConfig | None, skip: IndexSet | None) -> None:
        if not isinstance(config, ErrorHandlingConfig | None):
            raise ConfigError(
                f"config must be an ErrorHandlingConfig, not a {type(config).__name__}",
                hint="Pass errdiag.ErrorHandlingConfig(...), and a file of indices as skip=.",
            )
        self.config = config or ErrorHandlingConfig()
        self.skip = skip
        self.summary = ExceptionSummary(self.config)
        last_words.warn_workers_before_exit()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recovery, (self.config, self.skip)

    def lets_through(self, error: Exception) -> bool:
        """A scan must see every failure, and a request to stop is none."""
        if not self.config.enabled or os.environ.get(SCANNING_VARIABLE):
            return True
        return isinstance(error, BdbQuit) or is_break_request(error)

    def count(self, error: Exception, index: int | None) -> None:
        self.summary.add_exception(error, index=index)
        last_words.flush_before_exit(self.summary)

    def absorb(self, error: Exception, index: int | None, failures: int) -> None:
        """Count the latest of `failures` at one fetch. Returns when it is time to try again."""
        self.count(error, index)
        if failures >= self.config.maximum_exceptions:
            raise RunError(
                f"gave up after {counted(failures, 'failed attempt')} at one fetch "
                f"(maximum_exceptions={self.config.maximum_exceptions}): {self.summary.summary()}",
                hint="`errdiag scan` names every bad sample.",
            ) from error
        if seconds := backoff_seconds(self.config, failures):
            time.sleep(seconds)


def read_skip(skip: Skip) -> IndexSet | None:
    """The indices never to touch, or None if there are none."""
    if skip is None:
        return None
    if isinstance(skip, str | os.PathLike):
        runs = read_ranges(skip)
        if sum(map(len, runs)) > _SKIP_LIMIT:
            message = f"{os.fspath(skip)} names more than {_SKIP_LIMIT:,} indices"
            raise ConfigError(message, hint="Check its runs for a typing error.")
        return IndexSet.from_ranges(runs) or None
    hint = "Pass the file that `errdiag scan --bad-indices` wrote, or whole numbers from 0."
    try:
        indices = [operator.index(index) for index in skip]
    except TypeError as error:
        raise ConfigError(f"skip does not hold indices: {error}", hint=hint) from None
    if indices and min(indices) < 0:
        raise ConfigError(f"skip holds the negative index {min(indices)}", hint=hint)
    return IndexSet(indices) or None
