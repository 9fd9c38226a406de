"""`errdiag scan`."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any

import typer

from errdiag._cli import options
from errdiag._cli.runner import run_check
from errdiag._config import Config, ScanConfig, override
from errdiag._monitor import Monitor
from errdiag._report import Report
from errdiag.errors import ConfigError

_WHICH, _RULES, _STEPS = "Which samples", "Content rules", "Train steps"
_WORKERS, _SCALE = "Workers", "At scale"

#: The help's table would cut these long names short at 80 columns.
EPILOG = """Error handling. Each field of that config section is a flag:

--no-enabled: stop at the first failure

--log-full-exception: print every traceback

--maximum-exceptions N: attempts at a sample, or failed steps in a row (10)

--backoff-after N: failed attempts after which to sleep (5)

--sleep-backoff SECONDS: the first sleep (0.1)

--sleep-backoff-power X: how many times longer each next one is (2)

--flush-exception-summary-every N: samples between plain summaries (500)

--report-top-n-exception-types N: rows of the live table (5)

--exception-location-traceback-depth N: frames in a location (3)"""


def _flag(name: str, metavar: str | None, panel: str | None, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel=panel, show_default=False)


def _handling(name: str) -> Any:
    return typer.Option(name, hidden=True)


BadIndices = Annotated[
    str | None, _flag("--bad-indices", "FILE", "Output", "Write every bad index, one a line.")
]


def scan(
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="file.py[:NAME] or package.module[:NAME].")
    ],
    arguments: Annotated[
        list[str] | None, _flag("--arg", "KEY=VALUE", None, "Feed the factory. Repeatable.")
    ] = None,
    pdb: Annotated[
        bool, _flag("--pdb", None, None, "Open the debugger at the first failure.")
    ] = False,
    config: options.ConfigFile = None,
    only: Annotated[str | None, _flag("--only", "LIST", _WHICH, "3,17,40-90 or @FILE.")] = None,
    limit: Annotated[int | None, _flag("--limit", "N", _WHICH, "The first N.")] = None,
    sample: Annotated[int | None, _flag("--sample", "N", _WHICH, "N at random, seeded.")] = None,
    seed: Annotated[
        int | None, _flag("--seed", "N", _WHICH, "Seed each sample by its index.")
    ] = None,
    batch_size: Annotated[
        int | None, _flag("--batch-size", "N", _RULES, "Samples must stack; steps get N each.")
    ] = None,
    checks: Annotated[
        list[str] | None,
        _flag("--check", "FILE:FUNC", _RULES, "Run your assertion on each sample. Repeatable."),
    ] = None,
    exemptions: Annotated[
        list[str] | None,
        _flag("--exempt", "RULE:FIELD", _RULES, "Exempt a field from a rule. Repeatable."),
    ] = None,
    step: Annotated[
        str | None, _flag("--step", "NAME", _STEPS, "The step, if not train_step.")
    ] = None,
    init: Annotated[
        str | None, _flag("--init", "NAME", _STEPS, "The state's maker, if not init_state.")
    ] = None,
    no_step: Annotated[bool, _flag("--no-step", None, _STEPS, "Scan only the dataset.")] = False,
    replay_timeout: Annotated[
        float | None,
        _flag("--replay-timeout", "SECONDS", _STEPS, "To trace a NaN (120; 0: don't)."),
    ] = None,
    workers: Annotated[
        int | None, _flag("--workers", "N", _WORKERS, "Processes (up to 8; one for a stream).")
    ] = None,
    timeout: Annotated[
        float | None, _flag("--timeout", "SECONDS", _WORKERS, "For each sample (60; 0: none).")
    ] = None,
    load_timeout: Annotated[
        float | None, _flag("--load-timeout", "SECONDS", _WORKERS, "For loading (none).")
    ] = None,
    retries: Annotated[
        int | None, _flag("--retries", "N", _WORKERS, "Further attempts at a sample (1).")
    ] = None,
    enabled: Annotated[bool | None, _handling("--enabled/--no-enabled")] = None,
    maximum_exceptions: Annotated[int | None, _handling("--maximum-exceptions")] = None,
    backoff_after: Annotated[int | None, _handling("--backoff-after")] = None,
    sleep_backoff: Annotated[float | None, _handling("--sleep-backoff")] = None,
    sleep_backoff_power: Annotated[float | None, _handling("--sleep-backoff-power")] = None,
    log_full_exception: Annotated[
        bool | None, _handling("--log-full-exception/--no-log-full-exception")
    ] = None,
    summary_every: Annotated[int | None, _handling("--flush-exception-summary-every")] = None,
    top_n: Annotated[int | None, _handling("--report-top-n-exception-types")] = None,
    depth: Annotated[int | None, _handling("--exception-location-traceback-depth")] = None,
    resume: Annotated[
        str | None, _flag("--resume", "FILE", _SCALE, "Save progress there, and carry on from it.")
    ] = None,
    shard: Annotated[
        str | None, _flag("--shard", "K/N", _SCALE, "Scan part K of N, for errdiag merge.")
    ] = None,
    ray: Annotated[
        str | None, _flag("--ray", "ADDRESS", _SCALE, "Spread over a Ray cluster, or `local`.")
    ] = None,
    format_name: options.Format = "table",
    reports: options.Reports = None,
    bad_indices: BadIndices = None,
    quiet: options.Quiet = False,
    max_failures: options.MaxFailures = None,
    fail_on: options.FailOn = None,
    ignore: options.Ignore = None,
    baseline: options.Baseline = None,
) -> int:
    """Run every sample of a dataset, or every train step, and name the bad ones.

    Example: errdiag scan dataset.py --bad-indices bad.txt
    """

    def configure(settings: Config) -> Config:
        handling = override(
            settings.error_handling,
            enabled=enabled,
            maximum_exceptions=maximum_exceptions,
            backoff_after=backoff_after,
            sleep_backoff=sleep_backoff,
            sleep_backoff_power=sleep_backoff_power,
            log_full_exception=log_full_exception,
            flush_exception_summary_every=summary_every,
            report_top_n_exception_types=top_n,
            exception_location_traceback_depth=depth,
        )
        scanning = override(
            _with_lists(settings.scan, arguments or [], checks or [], exemptions or []),
            only=only,
            limit=limit,
            sample=sample,
            seed=seed,
            batch_size=batch_size,
            step=step,
            init=init,
            replay_timeout=replay_timeout,
            workers=workers,
            timeout=timeout,
            load_timeout=load_timeout,
            retries=retries,
        )
        return dataclasses.replace(settings, error_handling=handling, scan=scanning)

    def check(settings: Config, monitor: Monitor) -> Report:
        from errdiag._scan.run import ScanRequest, run_scan

        request = ScanRequest(
            target=target,
            bad_indices=bad_indices,
            resume=resume,
            shard=shard,
            ray=ray,
            debug=pdb,
            find_step=not no_step,
        )
        return run_scan(request, settings, monitor)

    flags = options.SharedFlags(
        config, format_name, reports, quiet, max_failures, fail_on, ignore, baseline
    )
    others = [bad_indices, resume, only and only.removeprefix("@"), *(checks or ())]
    return run_check("scan", [target], flags, check, configure=configure, files=others).exit_code


def _with_lists(
    section: ScanConfig, arguments: list[str], checks: list[str], exemptions: list[str]
) -> ScanConfig:
    """Repeatable flags add to what the config file lists."""
    args = section.args | dict(_pair(item, "=", "--arg", "split=train") for item in arguments)
    exempt = dict(section.exempt)
    for item in exemptions:
        rule, field = _pair(item, ":", "--exempt", "non-finite:mask")
        exempt[rule] = [*exempt.get(rule, []), field]
    return override(section, args=args, checks=[*section.checks, *checks], exempt=exempt)


def _pair(text: str, separator: str, flag: str, example: str) -> tuple[str, str]:
    key, found, value = text.partition(separator)
    if not found or not key:
        raise ConfigError(f"{flag} {text} has no {separator!r}", hint=f"Write {flag} {example}.")
    return key, value
