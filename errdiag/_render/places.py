"""The file and line at which a CI service should show a finding."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from errdiag._core.report import Finding, Report

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


class Place(NamedTuple):
    file: str
    line: int | None = None

    @property
    def is_url(self) -> bool:
        return _URL.match(self.file) is not None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


def place_of(finding: Finding, report: Report) -> Place | None:
    """The source line; or else the line of the log; or else the file; or else the target."""
    if finding.locations:
        return Place(finding.locations[0].file, finding.locations[0].line)
    if finding.evidence:
        return Place(finding.evidence[0].file, finding.evidence[0].line)
    return Place(finding.path) if finding.path else place_of_target(report)


def place_of_target(report: Report) -> Place | None:
    if not report.targets:
        return None
    target = report.targets[0]
    return Place(re.sub(r":[\w.]+$", "", target) if report.command == "scan" else target)


def in_repository(place: Place) -> Place:
    """CI services want paths from the root of the checkout, wherever the job has changed to."""
    root = os.environ.get("GITHUB_WORKSPACE") or os.environ.get("CI_PROJECT_DIR")
    if root and not place.is_url and "\0" not in place.file:
        folder, name = os.path.split(place.file)
        path = os.path.relpath(os.path.join(os.path.realpath(folder), name), os.path.realpath(root))
        if path.split(os.sep)[0] != os.pardir:
            return Place(path, place.line)
    return place
