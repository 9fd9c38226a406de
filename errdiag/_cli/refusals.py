"""Makes a report of whatever kept a command from its job."""

from __future__ import annotations

import os
import traceback

from errdiag._core.redaction import redacted
from errdiag._core.report import Refusal, Report
from errdiag.errors import ErrdiagError


def refused(command: str, targets: list[str], error: Exception) -> Report:
    """The report of a job that could not be done."""
    if isinstance(error, ErrdiagError):
        refusal = Refusal(error.message, error.hint, getattr(error, "user_traceback", None))
    else:
        where = traceback.extract_tb(error.__traceback__)[-1]
        refusal = Refusal(
            f"a bug in errdiag: {type(error).__name__}: {error} "
            f"({os.path.basename(where.filename)}:{where.lineno})",
            "Please report it, with the traceback that ERRDIAG_DEBUG=1 prints.",
            "".join(traceback.format_exception(error)) if os.getenv("ERRDIAG_DEBUG") else None,
        )
    return redacted(Report.refused(command, targets, refusal))
