"""`errdiag check-ckpt`."""

from __future__ import annotations

import dataclasses
import os
import sys
from typing import Annotated

import typer

from errdiag._cli import options
from errdiag._cli.console import writing_to
from errdiag._cli.runner import run_check
from errdiag._config import Config, override
from errdiag._monitor import Monitor
from errdiag._report import Report


def check_ckpt(
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH",
            help="A checkpoint file or folder, or a run folder. May be s3:// or gs://.",
        ),
    ],
    deep: Annotated[
        bool | None,
        typer.Option("--deep/--no-deep", help="Read every byte: checksums, NaN, zeroed ranges."),
    ] = None,
    latest_good: Annotated[
        bool,
        typer.Option("--latest-good", help="Read the values; print only the newest good step."),
    ] = False,
    all_steps: Annotated[
        bool, typer.Option("--all-steps", help="Go on past the newest good step of a run.")
    ] = False,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="OTHER", help="Compare tensor names, shapes and dtypes with this one."
        ),
    ] = None,
    world_size: Annotated[
        int | None, typer.Option(metavar="N", help="Check that N ranks can load it.")
    ] = None,
    list_tensors: Annotated[bool, typer.Option("--list", help="Print the tensors.")] = False,
    manifest: Annotated[
        str | None, typer.Option(metavar="FILE", help="Verify the SHA-256 sums in this file.")
    ] = None,
    write_manifest: Annotated[
        str | None, typer.Option(metavar="FILE", help="Record SHA-256 sums, as sha256sum does.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Threads that read tensor data.")
    ] = None,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Read tensor data on this Ray cluster, or on `local`."
        ),
    ] = None,
    config: options.ConfigFile = None,
    format_name: options.Format = "table",
    reports: options.Reports = None,
    quiet: options.Quiet = False,
    max_failures: options.MaxFailures = None,
    fail_on: options.FailOn = None,
    ignore: options.Ignore = None,
    baseline: options.Baseline = None,
) -> int:
    """Validate a checkpoint, or say which step of a run is safe to resume.

    Example: errdiag check-ckpt runs/exp1 --deep
    """

    def configure(settings: Config) -> Config:
        checkpoint = override(
            settings.checkpoint,
            deep=deep,
            all_steps=all_steps or None,
            against=against,
            world_size=world_size,
            manifest=manifest,
            workers=workers,
            ray=ray,
        )
        return dataclasses.replace(settings, checkpoint=checkpoint)

    def check(settings: Config, monitor: Monitor) -> Report:
        from errdiag._checkpoints.engine import Request, run_checkpoint_check

        # NumPy would start a thread for each core, which we never use, and which spin at first.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        request = Request(
            path=path,
            latest_good=latest_good,
            list_tensors=list_tensors,
            write_manifest=write_manifest,
            ignore=settings.gate.ignore,
        )
        return run_checkpoint_check(request, settings.checkpoint, monitor)

    flags = options.SharedFlags(
        config, format_name, reports, quiet, max_failures, fail_on, ignore, baseline
    )
    # A format that was asked for is meant for a program, and keeps standard output.
    prints_path = latest_good and format_name.lower() == "table"
    report = run_check(
        "check-ckpt",
        [path],
        flags,
        check,
        configure=configure,
        files=[against, manifest, write_manifest],
        results_on_stdout=not prints_path,
    )
    if prints_path and report.passed:
        step = report.details["checkpoint"]["latest_good"]
        with writing_to(sys.stdout):
            sys.stdout.buffer.write(os.fsencode(step) + b"\n")
    return report.exit_code
