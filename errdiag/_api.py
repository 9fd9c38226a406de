"""The library's checks. Each runs its command's engine, and then the gate."""

from __future__ import annotations

import inspect
import os
import shlex
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from errdiag._core.files import StrPath
from errdiag._core.monitor import Monitor
from errdiag._core.report import Report
from errdiag._core.text import did_you_mean
from errdiag._gate import Gate
from errdiag._settings import SECTIONS, Config, ErrorHandlingConfig, load_config
from errdiag._settings.setting import settings_of
from errdiag.errors import ConfigError, InvalidArgumentError, RunError

ConfigSource = StrPath | ErrorHandlingConfig | None
Check = TypeVar("Check", bound=Callable[..., Report])


def _with_keywords(*sections: str) -> Callable[[Check], Check]:
    """Spell out `**settings` in a check's signature, for `help` and for completion."""

    def decorate(check: Check) -> Check:
        signature = inspect.signature(check)
        own = dict(signature.parameters)
        rest = own.pop("settings").replace(kind=inspect.Parameter.KEYWORD_ONLY, default=None)
        added = [rest.replace(name=name) for name in _homes(sections) if name not in own]
        vars(check)["__signature__"] = signature.replace(parameters=[*own.values(), *added])
        return check

    return decorate


def _homes(sections: tuple[str, ...]) -> dict[str, str]:
    """The section of each setting that a check takes: those of `sections`, and the gate's."""
    return {name: home for home in (*sections, "gate") for name in settings_of(SECTIONS[home])}


@_with_keywords("run")
def run(
    command: str | Sequence[StrPath],
    *,
    config: ConfigSource = None,
    steps: int | None = None,
    trace: bool = False,
    trace_step: int | None = None,
    skip_bad_samples: bool = False,
    dir: StrPath | None = None,
    **settings: Any,
) -> Report:
    """Start a training command and watch it to its end, as `errdiag run` does.

    The job writes to this process's standard output and error.

    Args:
        command: Its words, or a text that is split as a shell would. No shell runs it.
        config: The path of a config file, or an `ErrorHandlingConfig`. No file is read otherwise.
        settings: Any key of the config's `run` and `gate` sections, such as `timeout=600`.

    The other options are the flags of the same names.

    Returns:
        The report, passed or not. `report.details["run"]` has the command's `exit_code`.

    Raises:
        errdiag.errors.ErrdiagError: The command cannot be started, or showed no step or batch.
    """
    from errdiag._checks.run.engine import watch_command
    from errdiag._checks.run.starts import RunRequest

    resolved, gate = _prepare("run", config, settings, "run")
    request = RunRequest(
        command=shlex.split(command) if isinstance(command, str) else list(map(str, command)),
        steps=steps,
        trace=trace,
        trace_step=trace_step,
        skip_bad_samples=skip_bad_samples,
        folder=None if dir is None else os.fspath(dir),
    )
    report = watch_command(request, resolved, Monitor())
    if report.error:
        raise RunError(report.error.message, hint=report.error.hint)
    return gate.apply(report)


@_with_keywords("scan")
def scan(
    target: StrPath | Sequence[StrPath],
    *,
    config: ConfigSource = None,
    dataset: str | None = None,
    only: str | Iterable[int] | None = None,
    no_step: bool = False,
    resume: StrPath | None = None,
    shard: str | None = None,
    ray: str | None = None,
    bad_indices: StrPath | None = None,
    repair_list: StrPath | None = None,
    **settings: Any,
) -> Report:
    """Run every sample or train step of `target` in worker processes, as `errdiag scan` does.

    Args:
        target: `file.py[:NAME]` or `package.module[:NAME]`. The workers import it; this process
            does not. Or a training command, as its words or as a text that is split as a shell
            would, of which every dataset is scanned.
        config: The path of a config file, or an `ErrorHandlingConfig`. No file is read otherwise.
        only: Indices, or a list in the flag's form: `"3,17,40-90"` or `"@FILE"`.
        settings: Any key of the config's `scan` and `gate` sections, such as `limit=100`,
            `args={"split": "train"}` or `max_failures="0.1%"`. They win over the file.

    The other options are the flags of the same names.

    Returns:
        The report, passed or not. Call its `raise_for_errors()` to fail on faults.

    Raises:
        errdiag.errors.ConfigError: An option is wrong, or the target does not load.
    """
    from errdiag._checks.dataset.run import ScanRequest, run_scan, target_or_command

    if isinstance(target, str | os.PathLike):
        text = os.fspath(target)
        is_one_word = " " not in text or os.path.exists(text.rpartition(":")[0] or text)
        what = target_or_command([text] if is_one_word else shlex.split(text))
    elif isinstance(target, list | tuple) and all(isinstance(w, str | os.PathLike) for w in target):
        what = [os.fspath(word) for word in target]
    else:
        raise ConfigError(
            f"the target must be a name, not a {type(target).__name__}",
            hint='Workers build the dataset themselves, so say where: scan("dataset.py:train").',
        )
    if only is not None:
        settings["only"] = only if isinstance(only, str) else ",".join(str(int(i)) for i in only)
    resolved, gate = _prepare("scan", config, settings, "scan")
    request = ScanRequest(
        target=what,
        dataset=dataset,
        bad_indices=bad_indices,
        repair_list=repair_list,
        resume=resume,
        shard=shard,
        ray=ray,
        find_step=not no_step,
    )
    return gate.apply(run_scan(request, resolved, Monitor()))


@_with_keywords("checkpoint")
def check_checkpoint(
    path: StrPath,
    *,
    config: ConfigSource = None,
    latest_good: bool = False,
    list_tensors: bool = False,
    write_manifest: StrPath | None = None,
    **settings: Any,
) -> Report:
    """Validate a checkpoint file, a checkpoint folder or a run folder, as `check-ckpt` does.

    It only reads, imports no framework, and runs nothing that a pickle names.

    Args:
        path: A local path, or an `s3://` or `gs://` address.
        config: The path of a config file. No file is read otherwise.
        latest_good: Pass if any step does. `report.details["checkpoint"]["latest_good"]` is the
            path of the newest such step, or None, with or without this option.
        list_tensors: Add `report.details["checkpoint"]["tensor_list"]`.
        write_manifest: Where to record SHA-256 sums, if the checkpoint passes.
        settings: Any key of the config's `checkpoint` and `gate` sections, such as `deep=True` or
            `ignore=["non-finite"]`. They win over the file.

    Returns:
        The report, whether or not it passed. `report.raise_for_errors()` raises the
        `errdiag.errors.DistCheckpointError` of its worst finding.

    Raises:
        errdiag.errors.ErrdiagError: The job could not be done: there is no checkpoint at `path`,
            an option is wrong, or a file is over a limit.
    """
    from errdiag._checks.checkpoint.engine import CheckRequest, run_checkpoint_check

    resolved, gate = _prepare("check-ckpt", config, settings, "checkpoint")
    request = CheckRequest(
        path=os.fspath(path),
        latest_good=latest_good,
        list_tensors=list_tensors,
        write_manifest=None if write_manifest is None else os.fspath(write_manifest),
        ignore=gate.config.ignore,
    )
    report = run_checkpoint_check(request, resolved.checkpoint, Monitor())
    if report.error:
        raise InvalidArgumentError(report.error.message, hint=report.error.hint)
    return gate.apply(report)


@_with_keywords()
def read_logs(
    paths: StrPath | Iterable[StrPath],
    *,
    config: ConfigSource = None,
    running: bool = False,
    **settings: Any,
) -> Report:
    """Group the failures in the logs of one job and name the root cause, as `errdiag logs` does.

    Args:
        paths: A log file or a folder of them, or several. `-` is standard input.
        config: The path of a config file, or an `ErrorHandlingConfig`. No file is read otherwise.
        running: The job has not ended, so a log that stops short of its total is no failure.
        settings: Any key of the config's `gate` section, such as `fail_on="warning"`.

    Returns:
        The report. Its `headline` says what happened in one sentence, and the root cause, if the
        logs single one out, is `findings[0]`.

    Raises:
        errdiag.errors.ErrdiagError: If the logs are missing, empty, binary or unreadable.
    """
    from errdiag._checks.run.records_or_logs import read_job_output

    resolved, gate = _prepare("logs", config, settings)
    targets = [paths] if isinstance(paths, str | os.PathLike) else paths
    report = read_job_output(list(map(os.fsdecode, targets)), resolved, Monitor(), running=running)
    if report.error:
        raise RunError(report.error.message, hint=report.error.hint)
    return gate.apply(report)


def _prepare(
    command: str, source: ConfigSource, settings: dict[str, Any], *sections: str
) -> tuple[Config, Gate]:
    """A call reads a config file only if it names one, so its result is the same anywhere."""
    homes = _homes(sections)
    given: dict[str, dict[str, Any]] = {home: {} for home in homes.values()}
    for name, value in settings.items():
        if name not in homes:
            raise TypeError(f"unexpected keyword argument {name!r}. {did_you_mean(name, homes)}")
        given[homes[name]][name] = value
    if isinstance(source, ErrorHandlingConfig):
        config = Config(error_handling=source)
    else:
        config = Config() if source is None else load_config(source)
    config = config.for_command(command, given)
    return config, Gate(config.gate, command)
