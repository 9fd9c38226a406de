"""Runs one train step at a time, and says what went wrong in it."""

from __future__ import annotations

import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from errdiag._capture import failure_from_exception
from errdiag._classify import is_break_request
from errdiag._config import Config
from errdiag._scan.steps.contract import StepOutcome, Watchdog


class StepRunner:
    def __init__(
        self,
        step: Callable[..., Any],
        init: Callable[[], Any] | None,
        module: ModuleType,
        config: Config,
        watchdog: Watchdog,
    ) -> None:
        self._step, self._init, self._config = step, init, config
        self._state = init() if init else None

    def run(self, index: int, batch: object) -> StepOutcome:
        started = time.perf_counter()
        try:
            if self._init:
                self._state, _ = self._step(self._state, batch)
            else:
                self._step(batch)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            rule = "break-request" if is_break_request(error) else "exception"
            depth = self._config.error_handling.exception_location_traceback_depth
            return StepOutcome([failure_from_exception(error, depth, rule)], error)
        return StepOutcome(seconds=time.perf_counter() - started)

    def caveats(self) -> list[str]:
        return ["Whether the steps' results are finite."]
