"""What a command found. Checks fill these records, and only renderers make text of them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any

from errdiag import errors
from errdiag._core.failure import Cause, Json, Location, Severity
from errdiag._core.text import counted
from errdiag._version import __version__

SCHEMA_VERSION = 1
INDEX_LIMIT = 10_000


class _NotNegative:
    """Marks a type for pydantic, which is imported only once a stored report is read."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return {**handler(source), "ge": 0}


Count = Annotated[int, _NotNegative()]

# A break request is left out: raised from a check, it would read as a clean stop.
_RUN_ERRORS = (
    errors.ConfigError,
    errors.TimerError,
    errors.BlockWiseFFNError,
    errors.ProcessError,
    errors.ComputeError,
    errors.NotImplementedFeatureError,
)
_CHECKPOINT_ERRORS = (
    errors.CheckpointIOError,
    errors.SerializationError,
    errors.MetadataError,
    errors.TensorError,
    errors.InvalidArgumentError,
    errors.AsyncFailedError,
)


@dataclass(frozen=True)
class Evidence:
    """A line of a log that supports a finding."""

    file: str
    line: Count
    text: str


@dataclass(kw_only=True)
class Finding:
    """A group of failures with one cause. Fields that are None do not apply."""

    rule: str
    category: str
    severity: Severity
    fingerprint: str
    count: Count = 1
    exception_type: str | None = None
    message: str
    hint: str
    locations: list[Location] = dataclasses.field(default_factory=list)
    indices: list[Count] = dataclasses.field(default_factory=list)
    indices_truncated: bool = False
    sample_indices: list[Count] | None = None  # the dataset indices inside failing batches
    cause: Cause | None = None
    field: str | None = None
    path: str | None = None
    tensor: str | None = None
    phase: str | None = None
    ranks: list[Count] | None = None
    root_cause: bool | None = None
    evidence: list[Evidence] | None = None
    context: dict[str, Any] | None = None
    output: str | None = None
    traceback: str | None = None
    reproduce: str | None = None
    tolerated: str | None = None  # why the gate lets this finding pass

    def to_dict(self) -> Json:
        data = {name: _plain(value) for name, value in vars(self).items()}
        return {k: v for k, v in data.items() if v is not None or k == "exception_type"}


@dataclass(frozen=True)
class Refusal:
    """Why the job could not be done. `traceback` is the user's own, if their code failed."""

    message: str
    hint: str | None = None
    traceback: str | None = None


@dataclass(kw_only=True)
class Report:
    """The result of one command. `to_dict` gives the JSON report."""

    command: str
    targets: list[str]
    complete: bool = True
    stop_reason: str | None = None
    unit: str = "sample"
    total: Count | None = None
    checked: Count = 0
    failed: Count = 0
    not_checked: list[str] = dataclasses.field(default_factory=list)
    headline: str | None = None  # one sentence that leads the report
    findings: list[Finding] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    details: dict[str, Any] = dataclasses.field(default_factory=dict)  # JSON data, by topic
    fail_on: Severity = "error"
    signal: Count | None = None  # the signal that interrupted the command
    error: Refusal | None = None
    tool_version: str = __version__

    @classmethod
    def refused(cls, command: str, targets: list[str], why: Refusal) -> Report:
        """The report of a job that could not be done."""
        return cls(
            command=command, targets=targets, complete=False, stop_reason=why.message, error=why
        )

    @property
    def blocking(self) -> list[Finding]:
        """The findings that fail the gate."""
        return [
            finding
            for finding in self.findings
            if finding.tolerated is None and finding.severity in ("error", self.fail_on)
        ]

    @property
    def exit_code(self) -> int:
        if self.signal is not None:
            return 128 + self.signal
        if self.error is not None:
            return 2
        return 1 if self.blocking else 0

    @property
    def passed(self) -> bool:
        return self.exit_code == 0

    def raise_for_errors(self) -> None:
        """Unless the report passed, raise the `errdiag.errors` class of its worst finding."""
        if self.passed:
            return
        if self.error is not None:
            raise errors.RunError(self.error.message, hint=self.error.hint)
        if not self.blocking:
            raise errors.RunError(f"errdiag {self.command} was interrupted")
        worst = self.blocking[0]
        lines = [f"errdiag {self.command} {' '.join(self.targets)} failed:"]
        lines += [f"- {_describe(finding)}" for finding in self.blocking[:10]]
        if len(self.blocking) > 10:
            lines.append(f"- and {counted(len(self.blocking) - 10, 'more finding')}")
        message = "\n".join(lines)
        classes: tuple[type[errors.ErrdiagError], ...] = (*_RUN_ERRORS, errors.RunError)
        if self.command == "check-ckpt":
            if worst.category == errors.MissingShardError.category:
                raise errors.MissingShardError(message, path=worst.path, hint=worst.hint)
            classes = (*_CHECKPOINT_ERRORS, errors.DistCheckpointError)
        chosen = next((c for c in classes if c.category == worst.category), classes[-1])
        raise chosen(message, hint=worst.hint)

    def to_dict(self) -> Json:
        data = {name: _plain(value) for name, value in vars(self).items()}
        for optional in ("headline", "signal", "error"):
            if data[optional] is None:
                del data[optional]
        head = {"schema_version": SCHEMA_VERSION, "tool_version": self.tool_version}
        head |= {"command": self.command, "targets": data["targets"], "passed": self.passed}
        return head | data

    @classmethod
    def from_dict(cls, data: Json) -> Report:
        """The inverse of `to_dict`. Fields that a later release added are passed over."""
        from pydantic import TypeAdapter

        return TypeAdapter(cls).validate_python(data)


def _plain(value: Any) -> Any:
    if isinstance(value, Finding):
        return value.to_dict()
    if isinstance(value, Location | Cause | Evidence | Refusal):
        return {name: _plain(item) for name, item in vars(value).items() if item is not None} | (
            {"hint": value.hint} if isinstance(value, Refusal) else {}
        )
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value


def _describe(finding: Finding) -> str:
    text = f"{finding.exception_type or finding.rule}: {finding.message[:300]}"
    if finding.locations:
        text += f" at {finding.locations[0]}"
    if finding.indices:
        text += f", {counted(finding.count, 'time')}, first at index {finding.indices[0]}"
    return text
