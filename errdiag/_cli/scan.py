"""`errdiag scan`."""

from __future__ import annotations

from typing import Annotated

from errdiag._cli.options import argument, flag
from errdiag._cli.runner import Invocation, check_command
from errdiag._core.report import Report
from errdiag._settings.setting import Panel

_TARGET = "file.py[:NAME], package.module[:NAME], or a training command."
BadIndices = Annotated[
    str | None, flag("--bad-indices", "FILE", Panel.OUTPUT, "Keep a list of the bad samples.")
]
Repairs = Annotated[
    str | None, flag("--repair-list", "FILE", Panel.OUTPUT, "Every failure's file and row, as CSV.")
]


@check_command("scan", "scan", "error_handling")
def scan(
    call: Invocation,
    target: Annotated[list[str], argument("TARGET | -- COMMAND...", _TARGET)],
    dataset: Annotated[
        str | None, flag("--dataset", "NAME", Panel.WHICH, "One of several, or one split.")
    ] = None,
    pdb: Annotated[
        bool, flag("--pdb", None, None, "Open the debugger at the first failure.")
    ] = False,
    no_step: Annotated[
        bool, flag("--no-step", None, Panel.STEPS, "Scan only the dataset.")
    ] = False,
    resume: Annotated[
        str | None,
        flag("--resume", "FILE", Panel.SCALE, "Save progress there, and carry on from it."),
    ] = None,
    shard: Annotated[
        str | None, flag("--shard", "K/N", Panel.SCALE, "Scan part K of N, for errdiag merge.")
    ] = None,
    ray: Annotated[
        str | None, flag("--ray", "ADDRESS", Panel.SCALE, "Spread over a Ray cluster, or `local`.")
    ] = None,
    bad_indices: BadIndices = None,
    repair_list: Repairs = None,
) -> Report:
    """Run every sample of a dataset, or every train step, and name the bad ones.

    Example: errdiag scan --bad-indices bad.txt -- python train.py
    """
    from errdiag._checks.dataset.run import ScanRequest, run_scan, target_or_command

    request = ScanRequest(
        target=target_or_command(target),
        dataset=dataset,
        bad_indices=bad_indices,
        repair_list=repair_list,
        resume=resume,
        shard=shard,
        ray=ray,
        debug=pdb,
        find_step=not no_step,
    )
    return run_scan(request, call.config, call.monitor)
