"""Notices a function that is compiled again and again, and what changed between the times."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterator

from errdiag._core.failure import Failure, Location
from errdiag._core.text import one_line
from errdiag._diagnose.stacks import choose_locations

# Ordinary steps compile twice while types and shardings settle, and again for a short last batch.
TOLERATED = 3
_SHOWN = 3

Signature = dict[str, str]


class Recompiles:
    """Counts steps, so that a helper which one step calls with many shapes counts once."""

    def __init__(self) -> None:
        self._steps: Counter[Location] = Counter()
        self._previous: dict[Location, Signature] = {}
        self._current: dict[Location, Signature] = {}
        self._guard_failures: dict[Location, int] = {}

    def compiled(self, function: Location, signature: Signature) -> None:
        self._current.setdefault(function, signature)

    def end_step(self) -> list[Failure]:
        changes = dict(self._torch_changes())
        for function, signature in self._current.items():
            changes[function] = _changes(self._previous.get(function, {}), signature)
        self._previous |= self._current
        self._current = {}
        self._steps.update(changes.keys())
        return [
            _failure(function, changed)
            for function, changed in changes.items()
            if self._steps[function] > TOLERATED
        ]

    def _torch_changes(self) -> Iterator[tuple[Location, list[str]]]:
        """torch.compile keeps the reason for each compilation after the first."""
        failures = getattr(sys.modules.get("torch._dynamo.utils"), "guard_failures", {})
        for code, reasons in list(failures.items()):
            function = Location(code.co_filename, code.co_firstlineno, code.co_name)
            self._steps.setdefault(function, 1)
            known = self._guard_failures.get(function, 0)
            self._guard_failures[function] = len(reasons)
            if len(reasons) > known:
                reason = re.sub(r"^[\d/]+: |\s+#.*", "", str(reasons[known]).partition("\n")[0])
                yield function, [f"this no longer held: {one_line(reason):.200}"]


def _changes(before: Signature, after: Signature) -> list[str]:
    return [
        f"{name} went from {before.get(name, 'absent')} to {after.get(name, 'absent')}"
        for name in {**after, **before}
        if before.get(name) != after.get(name)
    ]


def _failure(function: Location, changes: list[str]) -> Failure:
    hint = None
    reason = "; ".join(changes[:_SHOWN])
    if len(changes) > _SHOWN:
        reason += f"; and {len(changes) - _SHOWN} more"
    if not changes:
        reason = "no array changed its shape or dtype"
        hint = (
            "Either the function is made anew in each step, or a static field of an argument "
            "changes. Apply jit once, outside the step, and pass values that change as arrays."
        )
    return Failure(
        "recompile",
        f"{function.function} was compiled more than {TOLERATED} times: {reason}",
        locations=choose_locations([function], 1),
        hint=hint,
    )
