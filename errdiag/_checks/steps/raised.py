"""Describes what a step raised."""

from __future__ import annotations

import dataclasses

from errdiag._checks.steps.device_faults import poisons_the_process
from errdiag._checks.steps.replay import spoiled_variables
from errdiag._core.failure import Failure, Location
from errdiag._diagnose.capture import failure_from_exception
from errdiag._diagnose.classify import is_break_request, mentions_non_finite
from errdiag._diagnose.stacks import choose_locations, is_user_file


def describe_error(error: BaseException, depth: int, step: Location | None) -> Failure:
    """A device reports its errors late, outside the user's frames: `step` then stands in."""
    rule = "break-request" if is_break_request(error) else "exception"
    failure = failure_from_exception(error, depth, rule)
    if step and not any(is_user_file(at.file) for at in failure.locations):
        failure = dataclasses.replace(failure, locations=choose_locations([step], 1))
    if rule == "break-request" and (
        mentions_non_finite(failure) or _saw_a_bad_loss(error, failure)
    ):
        hint = "The run stopped because of a NaN or an infinity, and would in training too."
        return dataclasses.replace(failure, severity="error", hint=hint)
    return failure


def _saw_a_bad_loss(error: BaseException, failure: Failure) -> bool:
    return not poisons_the_process(failure) and bool(spoiled_variables(error, only_the_loss=True))
