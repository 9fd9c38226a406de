"""Reports made by hand, for the tests of the gate and of every format."""

import dataclasses
import hashlib
import re

from errdiag._core.failure import Cause, Location
from errdiag._core.report import Evidence, Finding, Refusal, Report

#: Text that would break, or give orders to, a terminal, a parser, a browser or a CI runner.
AWKWARD = (
    "::error::a ##[error]b ##vso[task.complete]\n  ::stop-commands::c\r::add-mask::d %0A,e:f "
    "\x1b[2J\x00\ud800\uffff [/data/x.jpg] [rank0] ]]> </failure> & <img src=x> <!-- | `g` \n```\n"
    "# h\n[i](https://example.com) ![j](k) **l** @m #1 :tada: www.example.com {0} caf\xe9 \\"
)


def finding(name="a", indices=(3, 17), **fields):
    defaults = {
        "rule": "exception",
        "category": "io",
        "severity": "error",
        "fingerprint": hashlib.sha256(name.encode()).hexdigest()[:16],
        "count": len(indices) or 1,
        "exception_type": "FileNotFoundError",
        "message": f"no such file: {name}.jpg",
        "hint": "Restore the file.",
        "locations": [
            Location("data/dataset.py", 12, "load", "return open(path)"),
            Location("train.py", 5, "main"),
        ],
        "indices": list(indices),
    }
    return Finding(**defaults | fields)


def warning(name="w", indices=(5,), **fields):
    return finding(name, indices, **{"rule": "flaky", "severity": "warning"} | fields)


def report(*findings, **fields):
    failed = {i for f in findings if f.severity == "error" for i in f.indices}
    defaults = {"command": "scan", "targets": ["data/dataset.py:train"], "checked": 1000}
    defaults |= {"total": fields.get("checked", 1000), "failed": len(failed)}
    return Report(findings=[dataclasses.replace(f) for f in findings], **defaults | fields)


def refused(**fields):
    error = Refusal("the target does not load", "Fix the import.", "Traceback: No module named x")
    stop = {"complete": False, "stop_reason": error.message, "checked": 0, "total": None}
    return report(**{"error": error} | stop | fields)


def interrupted(*findings):
    stop = {"complete": False, "stop_reason": "interrupted by SIGTERM", "signal": 15}
    return report(*findings, checked=400, total=1000, **stop)


def saying(text):
    """A failed report with `text` wherever users' words can end up."""
    place = Location(text, 1, text, text)
    texts = ("message", "hint", "exception_type", "field", "path", "tensor", "output", "reproduce")
    full = finding(
        **dict.fromkeys((*texts, "traceback"), text),
        locations=[place, place],
        cause=Cause(text, text, place),
        evidence=[Evidence(text, 1, text)],
        context={text: text},
    )
    tolerated = dataclasses.replace(full, tolerated=text, locations=[], evidence=None)
    remarks = {"headline": text, "notes": [text], "not_checked": [text], "stop_reason": text}
    return report(full, tolerated, targets=[text], complete=False, **remarks)


def workflow_commands(text):
    """The lines that GitHub's or Azure's runner would take for commands."""
    lines = re.split(r"\r\n|\r|\n", text)
    return [line for line in lines if re.search(r"^\s*::|##(vso)?\[", line)]
