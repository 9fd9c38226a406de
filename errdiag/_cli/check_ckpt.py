"""`errdiag check-ckpt`."""

from __future__ import annotations

import os
from typing import Annotated

import typer

from errdiag._cli.options import argument
from errdiag._cli.runner import Invocation, check_command
from errdiag._core.report import Report


@check_command("check-ckpt", "checkpoint")
def check_ckpt(
    call: Invocation,
    path: Annotated[
        str,
        argument("PATH", "A checkpoint file or folder, or a run folder. May be s3:// or gs://."),
    ],
    latest_good: Annotated[
        bool,
        typer.Option("--latest-good", help="Read the values; print only the newest good step."),
    ] = False,
    list_tensors: Annotated[bool, typer.Option("--list", help="Print the tensors.")] = False,
    write_manifest: Annotated[
        str | None, typer.Option(metavar="FILE", help="Record SHA-256 sums, as sha256sum does.")
    ] = None,
) -> Report:
    """Validate a checkpoint, or say which step of a run is safe to resume.

    Example: errdiag check-ckpt runs/exp1 --deep
    """
    # A format that was asked for is meant for a program, and keeps standard output.
    call.output.prints_latest_good = latest_good and call.output.format == "table"
    from errdiag._checks.checkpoint.engine import CheckRequest, run_checkpoint_check

    # NumPy would start a thread for each core, which we never use, and which spin at first.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    request = CheckRequest(
        path=path,
        latest_good=latest_good,
        list_tensors=list_tensors,
        write_manifest=write_manifest,
        ignore=call.config.gate.ignore,
    )
    return run_checkpoint_check(request, call.config.checkpoint, call.monitor)
