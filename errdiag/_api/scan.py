"""`errdiag.scan`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from errdiag._api import ConfigSource, listed, make_gate, resolve_config
from errdiag._config import override
from errdiag._failure import Severity
from errdiag._files import StrPath
from errdiag._monitor import Monitor
from errdiag._report import Report
from errdiag._scan.run import ScanRequest, run_scan
from errdiag.errors import ConfigError


def scan(
    target: StrPath,
    *,
    config: ConfigSource = None,
    args: Mapping[str, Any] | None = None,
    only: str | Iterable[int] | None = None,
    limit: int | None = None,
    sample: int | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    checks: Sequence[str] | None = None,
    exempt: Mapping[str, Sequence[str]] | None = None,
    step: str | None = None,
    init: str | None = None,
    no_step: bool = False,
    replay_timeout: float | None = None,
    workers: int | None = None,
    timeout: float | None = None,
    load_timeout: float | None = None,
    retries: int | None = None,
    resume: StrPath | None = None,
    shard: str | None = None,
    ray: str | None = None,
    bad_indices: StrPath | None = None,
    max_failures: int | str | None = None,
    fail_on: Severity | None = None,
    ignore: Sequence[str] = (),
    baseline: StrPath | None = None,
) -> Report:
    """Run every sample or train step of `target` in worker processes, as `errdiag scan` does.

    Args:
        target: `file.py[:NAME]` or `package.module[:NAME]`. The workers import it; this process
            does not.
        config: The path of a config file, or an `ErrorHandlingConfig`.
        args: The arguments of a factory.
        only: Indices, or a list in the flag's form: `"3,17,40-90"` or `"@FILE"`.
        checks: Your assertions, each as `file.py:FUNCTION`.
        exempt: Field patterns by rule, such as `{"non-finite": ["mask"]}`.

    The other options are the flags of the same names, and win over the config file.

    Returns:
        The report, passed or not. Call its `raise_for_errors()` to fail on faults.

    Raises:
        errdiag.errors.ConfigError: An option is wrong, or the target does not load.
    """
    if not isinstance(target, str | os.PathLike):
        raise ConfigError(
            f"the target must be a name, not a {type(target).__name__}",
            hint='Workers build the dataset themselves, so say where: scan("dataset.py:train").',
        )
    settings = resolve_config(config)
    section = override(
        settings.scan,
        args={**settings.scan.args, **(args or {})},
        only=only if only is None or isinstance(only, str) else ",".join(str(int(i)) for i in only),
        limit=limit,
        sample=sample,
        seed=seed,
        batch_size=batch_size,
        checks=[*settings.scan.checks, *listed(checks or ())],
        exempt={**settings.scan.exempt, **{rule: listed(f) for rule, f in (exempt or {}).items()}},
        step=step,
        init=init,
        replay_timeout=replay_timeout,
        workers=workers,
        timeout=timeout,
        load_timeout=load_timeout,
        retries=retries,
    )
    request = ScanRequest(
        target=os.fspath(target),
        bad_indices=bad_indices,
        resume=resume,
        shard=shard,
        ray=ray,
        find_step=not no_step,
    )
    gate = make_gate(
        settings,
        "scan",
        max_failures=max_failures,
        fail_on=fail_on,
        ignore=ignore,
        baseline=baseline,
    )
    return gate.apply(run_scan(request, dataclasses.replace(settings, scan=section), Monitor()))
