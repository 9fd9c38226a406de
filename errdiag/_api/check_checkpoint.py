"""`errdiag.check_checkpoint`."""

from __future__ import annotations

import os
from collections.abc import Sequence

from errdiag._api import ConfigSource, make_gate, resolve_config
from errdiag._checkpoints.engine import Request, run_checkpoint_check
from errdiag._config import override
from errdiag._failure import Severity
from errdiag._files import StrPath
from errdiag._monitor import Monitor
from errdiag._report import Report
from errdiag.errors import InvalidArgumentError


def check_checkpoint(
    path: StrPath,
    *,
    deep: bool | None = None,
    latest_good: bool = False,
    all_steps: bool | None = None,
    against: StrPath | None = None,
    world_size: int | None = None,
    list_tensors: bool = False,
    manifest: StrPath | None = None,
    write_manifest: StrPath | None = None,
    workers: int | None = None,
    ray: str | None = None,
    max_failures: int | str | None = None,
    fail_on: Severity | None = None,
    ignore: Sequence[str] = (),
    baseline: StrPath | None = None,
    config: ConfigSource = None,
) -> Report:
    """Validate a checkpoint file, a checkpoint folder or a run folder, as `check-ckpt` does.

    It only reads, imports no framework, and runs nothing that a pickle names.

    Args:
        path: A local path, or an `s3://` or `gs://` address.
        deep: Read every byte, for checksums, NaN and overflow, and zeroed ranges.
        latest_good: Pass if any step does. `report.details["checkpoint"]["latest_good"]` is the
            path of the newest such step, or None, with or without this option.
        all_steps: In a run folder, go on past the newest good step.
        against: Another checkpoint, whose tensor names, shapes and dtypes must be the same.
        world_size: The number of ranks that must be able to load it.
        list_tensors: Add `report.details["checkpoint"]["tensor_list"]`.
        manifest: A file of SHA-256 sums to verify.
        write_manifest: Where to record such sums, if the checkpoint passes.
        workers: The number of threads that read tensor data.
        ray: The address of a Ray cluster that reads tensor data in their place, or "local".
        max_failures: Pass with up to this many damaged files, or a share such as "5%".
        fail_on: "warning" makes warnings fail the report too.
        ignore: Rule ids and fingerprints to tolerate, also in choosing the newest good step.
        baseline: An earlier JSON report, whose findings are tolerated.
        config: A config file. The options above win over it.

    Returns:
        The report, whether or not it passed. `report.raise_for_errors()` raises the
        `errdiag.errors.DistCheckpointError` of its worst finding.

    Raises:
        errdiag.errors.ErrdiagError: The job could not be done: there is no checkpoint at `path`,
            an option is wrong, or a file is over a limit.
    """
    settings = resolve_config(config)
    checkpoint = override(
        settings.checkpoint,
        deep=deep,
        all_steps=all_steps,
        against=_text(against),
        world_size=world_size,
        manifest=_text(manifest),
        workers=workers,
        ray=ray,
    )
    gate = make_gate(
        settings,
        "check-ckpt",
        max_failures=max_failures,
        fail_on=fail_on,
        ignore=ignore,
        baseline=baseline,
    )
    request = Request(
        path=os.fspath(path),
        latest_good=latest_good,
        list_tensors=list_tensors,
        write_manifest=_text(write_manifest),
        ignore=gate.config.ignore,
    )
    report = run_checkpoint_check(request, checkpoint, Monitor())
    if report.error:
        raise InvalidArgumentError(report.error.message, hint=report.error.hint)
    return gate.apply(report)


def _text(path: StrPath | None) -> str | None:
    return None if path is None else os.fspath(path)
