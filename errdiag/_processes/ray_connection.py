"""The connection to Ray, for `--ray`."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from errdiag._core.monitor import Monitor
from errdiag.errors import ConfigError, ProcessError

Item = TypeVar("Item")
Result = TypeVar("Result")

_CONNECT_SECONDS = 10
_TASKS_IN_FLIGHT = 1024
_ADDRESS_HINT = "Pass the HOST:PORT that `ray start --head` printed, `auto`, or `local`."


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """The `ray` module, connected. `local` starts a cluster of one machine, and stops it after."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_environment(RAY_USAGE_STATS_ENABLED="0"))
        if address == "local":
            stack.enter_context(private_cluster())
        ray = _import_ray()
        if not ray.is_initialized():  # a caller's own connection is used, and left open
            # Ray prints the cluster's events to standard output, which is the report's.
            stack.enter_context(
                contextlib.redirect_stdout(stack.enter_context(open(os.devnull, "w")))
            )
            stack.callback(ray.shutdown)
            _initialize(ray, address)
        yield ray


@contextlib.contextmanager
def private_cluster() -> Iterator[None]:
    """A cluster started inside listens on loopback only, and asks nothing of the network.

    Even with the dashboard and usage statistics off, Ray starts its dashboard's process, which
    queries three clouds' metadata servers. No setting prevents that, and Ray core does not need it.
    """
    from unittest import mock

    with _environment(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"):
        ray = _import_ray()
        with (
            mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
            mock.patch("ray._private.node.Node.start_api_server"),
        ):
            yield


def run_tasks(
    address: str, function: Callable[[Item], Result], items: Sequence[Item], monitor: Monitor
) -> Iterator[tuple[Item, Result]]:
    """Each item with its result, as they complete. Ray runs the tasks of a lost node again."""
    with connected(address) as ray:
        task = ray.remote(max_retries=5)(function)
        waiting = list(reversed(items))
        running: dict[Any, Item] = {}
        while (waiting or running) and monitor.stop_signal is None:
            while waiting and len(running) < _TASKS_IN_FLIGHT:
                item = waiting.pop()
                running[task.remote(item)] = item
            for reference in ray.wait(list(running), timeout=0.2)[0]:
                try:
                    result = ray.get(reference)
                except ray.exceptions.RayError as error:
                    raise ProcessError(
                        f"a task failed on the Ray cluster: {last_line(error)}",
                        hint="Every node needs errdiag's dependencies and the same paths.",
                    ) from None
                yield running.pop(reference), result


def last_line(error: Exception) -> str:
    """Ray's messages hold whole tracebacks."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:300]


def _import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise ConfigError("--ray needs Ray", hint="Install it: pip install ray") from None
    return ray


def _initialize(ray: Any, address: str) -> None:
    options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    if address == "local":
        # Finding a TPU would make Ray ask a metadata server for its kind.
        options |= {"include_dashboard": False, "resources": {"TPU": 0}}
    else:
        _check_reachable(address)
        options["runtime_env"] = {"py_modules": [os.path.abspath(os.path.join(__file__, "../.."))]}
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, **options)
    except Exception as error:
        message = f"cannot connect to Ray at {address}: {last_line(error)}"
        raise ConfigError(message, hint=_ADDRESS_HINT) from None
    finally:
        if threading.current_thread() is threading.main_thread() and on_terminate is not None:
            signal.signal(signal.SIGTERM, on_terminate)  # Ray's would exit with no report


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    if address == "auto" or "://" in address:
        return
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit() or int(port) > 65535:
        raise ConfigError(f"{address!r} is not a Ray address", hint=_ADDRESS_HINT)
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        message = f"cannot connect to Ray at {address}: {error.strerror or error}"
        raise ConfigError(message, hint=_ADDRESS_HINT) from None


@contextlib.contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
