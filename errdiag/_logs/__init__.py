"""The engine of `errdiag logs`.

Reading: `sources` gives bytes, `skimmer` picks the lines worth parsing, `lines` strips their
prefixes, and `log` hands each to the readers of tracebacks, dumps, launchers, messages and losses.
Judging: `fate` decides what the job outlived, `folding` joins the tellings of one death, `blame`
and `silence` name the root cause, and `findings` and `headline` word it.
"""

from errdiag._logs.engine import check_logs

__all__ = ["check_logs"]
