"""Wrappers that take the next item of a stream in place of a bad one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import GeneratorType
from typing import Any

from errdiag._config import ErrorHandlingConfig
from errdiag._text import counted
from errdiag._wrappers.forwarding import PipeWrapper, Wrapper
from errdiag._wrappers.recovery import Recovery, Skip, read_skip
from errdiag._wrappers.summary import log
from errdiag._wrappers.torch_bases import IterableDataset, IterDataPipe, Sample, get_worker_info
from errdiag.errors import ConfigError


class ErrorHandlingIterableDataset(Wrapper, IterableDataset[Sample]):  # type: ignore[misc]
    """A stream that goes on to its next item where one raises.

    A generator cannot go on once it has raised. Its epoch then ends, with a logged warning.
    Other attributes reach the wrapped dataset.

    Args:
        dataset: Anything iterable.
        config: Attempts, waits and logging. By default, `ErrorHandlingConfig()`.
        skip: Positions whose items are dropped, or the path of the file that
            `errdiag scan --bad-indices` wrote. A stream still has to produce them.

    Raises:
        RuntimeError: From a fetch, once `maximum_exceptions` items in a row have failed.
    """

    def __init__(
        self,
        dataset: Iterable[Sample],
        config: ErrorHandlingConfig | None = None,
        *,
        skip: Skip = None,
    ) -> None:
        self.dataset = dataset
        self._recovery = Recovery(config, read_skip(skip))
        if self._recovery.skip:
            log(f"skip= drops {counted(len(self._recovery.skip), 'item')} of the stream")

    def __iter__(self) -> Iterator[Sample]:
        worker = get_worker_info()
        if worker is not None and worker.num_workers > 1:
            self._check_can_be_split()
        return _RecoveringIterator(self.dataset, self._recovery)

    def __bool__(self) -> bool:
        return True  # or Python would ask for a length, which a stream may not have

    def _check_can_be_split(self) -> None:
        if self._recovery.skip:
            raise ConfigError(
                "skip= counts positions in the whole stream, but each worker sees only a part",
                hint="Use at most one worker, or filter the items inside the stream.",
            )
        if isinstance(self.dataset, IterDataPipe) and not isinstance(self, IterDataPipe):
            raise ConfigError(
                "a DataPipe inside ErrorHandlingIterableDataset is not sharded among workers",
                hint="Wrap it with ErrorHandlingIterDataPipe or error_handling_dataset.",
            )


class ErrorHandlingIterDataPipe(
    PipeWrapper,
    ErrorHandlingIterableDataset[Sample],
    IterDataPipe[Sample],  # type: ignore[misc]
):
    """`ErrorHandlingIterableDataset` as an `IterDataPipe`."""

    # __iter__ is inherited: torch would wrap one defined here in bookkeeping that is slower than
    # all of ours, and that the wrapped pipe does already.

    def __init__(
        self,
        datapipe: Iterable[Sample],
        config: ErrorHandlingConfig | None = None,
        *,
        skip: Skip = None,
    ) -> None:
        super().__init__(datapipe, config, skip=skip)


class _RecoveringIterator(Iterator[Sample]):
    """No generator, which would itself be finished by an error that it lets through."""

    def __init__(self, dataset: Iterable[Sample], recovery: Recovery) -> None:
        self._dataset = dataset
        self._iterator = iter(dataset)
        self._recovery = recovery
        self._position = -1

    def __next__(self) -> Sample:
        recovery = self._recovery
        failures = 0
        has_just_failed = False
        while True:
            position = self._position = self._position + 1
            is_wanted = recovery.skip is None or position not in recovery.skip
            try:
                item = next(self._iterator)
            except StopIteration:
                self._position -= 1
                recovery.summary.flush()
                if has_just_failed:
                    self._warn_if_cut_short(position)
                raise
            except Exception as error:
                if recovery.lets_through(error):
                    raise
                has_just_failed = True
                if is_wanted:
                    failures += 1
                    recovery.absorb(error, position, failures)
                else:
                    recovery.count(error, position)
            else:
                if is_wanted:
                    recovery.summary.step()
                    return item
                has_just_failed = False

    def __getattr__(self, name: str) -> Any:
        """Such as the `get_state` of Grain's iterators."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._iterator, name)

    def _warn_if_cut_short(self, seen: int) -> None:
        """The stream has ended right after an error."""
        try:
            length = len(self._dataset)  # type: ignore[arg-type]
        except Exception:
            length = None
        if length is not None and seen >= length:
            return
        extent = counted(seen, "item") if length is None else f"{seen:,} of {length:,} items"
        if isinstance(self._iterator, GeneratorType):
            log(
                f"epoch cut short after {extent}: the stream is a generator, and ended at the "
                "error. Catch the error inside its loop."
            )
        else:
            log(
                f"the stream ended right after an error, at {extent}. Unless that item was its "
                "last, the epoch was cut short."
            )
