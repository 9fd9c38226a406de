"""Runs someone's command as if it had been typed: same group, input, descriptors and signals."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence

from errdiag._processes import witness
from errdiag._processes.process import INSTALLED_IN
from errdiag.errors import ConfigError

_SAME_SIGNAL_SECONDS = 0.2


class Command:
    """Its processes are known by `marker`, a variable of `environment` with a value of their own.

    If this process is killed, they are too, and `scratch` is removed.
    """

    def __init__(
        self, words: Sequence[str], environment: Mapping[str, str], marker: str, scratch: str
    ) -> None:
        self._words, self._environment, self._scratch = list(words), environment, scratch
        self._marker = (marker, environment[marker])
        self.signal: tuple[int, float] | None = None  # the first that was meant for the job
        self._heard: dict[int, float] = {}  # when each signal last came to the witness
        self._passed_on: int | None = None
        self._ended = threading.Event()

    @contextlib.contextmanager
    def running(self, stdout: int, stderr: int) -> Iterator[None]:
        """Start it. Nothing of it is left on leaving the block."""
        with self._witnessed(), self._passing_signals_on():
            try:
                self._process = subprocess.Popen(
                    self._words,
                    env=self._environment,
                    stdout=stdout,
                    stderr=stderr,
                    close_fds=False,  # as those that srun and mpirun hand down
                )
            except OSError as error:
                raise cannot_start(self._words, error) from None
            self.pid = self._process.pid
            # Only now, as the command need not wait for psutil.
            from errdiag._processes.tree import Family

            self.family = Family(*self._marker, self._leader)
            try:
                # `Popen.wait` with a timeout polls, and so hears of the end late.
                threading.Thread(target=self._wait, daemon=True).start()
                yield
            finally:
                self.kill()

    def exit_code(self, wait: float | None = 0.0) -> int | None:
        """None while it runs; the negated number if a signal ended it."""
        self._ended.wait(wait)
        return self._process.returncode

    def _wait(self) -> None:
        self._process.wait()
        self._ended.set()

    def kill(self) -> None:
        """End all of it, with no chance to clean up."""
        self.family.kill()
        self.exit_code(wait=5.0)  # stuck in the kernel, as on a dead mount, it may never end

    def tell_orphans(self) -> None:
        """Give them the signal that their shell has just died of, so that they may still save."""
        number, self._passed_on = self._passed_on, None
        if number and self._process.returncode in (-number, 128 + number):
            self.family.send_to_the_eldest(number)

    def _leader(self) -> int | None:
        return self.pid if self._process.poll() is None else None

    @contextlib.contextmanager
    def _witnessed(self) -> Iterator[None]:
        # With the command among its arguments, a `pkill -f` that finds the job finds it too.
        arguments = [sys.executable, "-I", "-S", witness.__file__, *self._words]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, witness.HEARD)
        try:
            pipe = subprocess.PIPE
            self._witness = subprocess.Popen(arguments, stdin=pipe, stdout=pipe, bufsize=0)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        with self._witness:
            assert self._witness.stdin and self._witness.stdout
            os.set_blocking(self._witness.stdout.fileno(), False)
            orders = [[*sys.path, INSTALLED_IN], *self._marker, self._scratch]
            self._witness.stdin.write(json.dumps(orders).encode())
            try:
                yield
            finally:
                self._witness.kill()

    @contextlib.contextmanager
    def _passing_signals_on(self) -> Iterator[None]:
        """One that is ignored, as under nohup, stays so for the job."""
        is_main = threading.current_thread() is threading.main_thread()
        numbers = [n for n in witness.HEARD if is_main and signal.getsignal(n) != signal.SIG_IGN]
        previous = [signal.signal(number, self._on_signal) for number in numbers]
        try:
            yield
        finally:
            for number, handler in zip(numbers, previous, strict=True):
                signal.signal(number, handler or signal.SIG_DFL)

    def _on_signal(self, number: int, frame: object) -> None:
        """Pass it on, unless it went to the whole group, as Ctrl-C and a scheduler's do."""
        self.signal = self.signal or (number, time.time())
        arrived = time.monotonic()
        while time.monotonic() - arrived < _SAME_SIGNAL_SECONDS:
            assert self._witness.stdout
            self._heard |= dict.fromkeys(self._witness.stdout.read(64) or b"", time.monotonic())
            if self._heard.get(number, -1.0) > arrived - _SAME_SIGNAL_SECONDS:
                return
            time.sleep(0.01)
        if not hasattr(self, "pid"):
            raise KeyboardInterrupt
        self._passed_on = number
        if self._process.returncode is None:
            self._process.send_signal(number)
        else:
            self.family.send_to_the_eldest(number)


def cannot_start(words: Sequence[str], error: OSError) -> ConfigError:
    name = words[0]
    if name.endswith(".py"):
        hint = f"Name the interpreter too: python {name}."
    elif "=" in name or " " in name:
        hint = "Give the command as separate words. Set variables before errdiag, or use env."
    else:
        hint = "Check its spelling, and that it runs in this shell without errdiag."
    return ConfigError(f"cannot start {name}: {error.strerror}", hint=hint)
