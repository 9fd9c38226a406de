"""Decides from a step's results alone whether it made a non-finite value."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from errdiag._nan.provenance import Origin
from errdiag._values.arrays import size_of, to_float
from errdiag._values.non_finite import NonFinite, count_non_finite
from errdiag._values.objects import Leaf
from errdiag._values.paths import is_exempt

Role = Literal["loss", "state", "metric"]
Key = tuple[Role, str]

_BACKOFF = 0.9  # a scale that is learned shrinks more slowly
_ABOUT_GRADIENTS = re.compile(r"grad|norm|scaled", re.I)


class Spoiled(NamedTuple):
    role: Role
    path: str
    found: NonFinite

    @property
    def key(self) -> Key:
        return self.role, self.path


def by_key(loss: Leaf | None, metrics: Sequence[Leaf], state: Sequence[Leaf]) -> dict[Key, object]:
    """Every result of a step, in the order in which they are best explained."""
    results: dict[Key, object] = {("loss", loss.path): loss.value} if loss else {}
    others: list[tuple[Role, Leaf]] = [("state", leaf) for leaf in state]
    others += [("metric", leaf) for leaf in metrics if leaf is not loss]
    for role, (path, value) in others:
        while (role, path) in results:  # {"a.b": x, "a": {"b": y}}
            path += "'"
        results[role, path] = value
    return results


class Judge:
    """A state may hold infinities on purpose, as a mask or a best loss: only new ones count."""

    def __init__(self, exempt: Sequence[str], state: Sequence[Leaf]) -> None:
        self._exempt = exempt
        self._deliberate: set[Key] = set()
        self._counts: dict[Key, NonFinite] = {}
        self._scales: dict[Key, float] = {}
        self._last_counts, self._last_scales = self._counts, self._scales
        self.start_from(state)

    def start_from(self, state: Sequence[Leaf]) -> None:
        self.spoiled(by_key(None, (), state))
        self.accept()

    def spoiled(self, results: dict[Key, object]) -> list[Spoiled]:
        self._counts = dict(zip(results, count_non_finite(list(results.values())), strict=True))
        self._scales = {
            key: to_float(value)
            for key, value in results.items()
            if key[1].endswith("scale") and size_of(value) == 1
        }
        found = [
            Spoiled(*key, count)
            for key, count in self._counts.items()
            if any(count) and self._is_new(key, count)
        ]
        return [] if self._is_a_skipped_update(found) else found

    def accept(self) -> None:
        """The results that were last judged are the new measure of what is old."""
        self._last_counts, self._last_scales = self._counts, self._scales

    def excuse(self, spoiled: Spoiled, origin: Origin) -> bool:
        """Whether the step only handed on a constant infinity, or what its state already held."""
        if spoiled.role == "loss" or not origin.is_given:
            return False
        if spoiled.found.nans:
            return origin.source == "state" and not origin.computed
        if origin.computed and spoiled.key in self._last_counts:
            return False  # such as a maximum over nothing but masked elements
        self._deliberate.add(spoiled.key)
        return True

    def is_exempt(self, path: str) -> bool:
        return is_exempt(path, self._exempt)

    def caveats(self) -> list[str]:
        paths = sorted(path for _, path in self._deliberate)
        listed = ", ".join(paths[:5]) + ", ..." * (len(paths) > 5)
        return [f"Infinities in {listed}: the step puts constant ones there."] if paths else []

    def _is_new(self, key: Key, count: NonFinite) -> bool:
        if key in self._deliberate:
            count = count._replace(infinities=0)
        return count.exceeds(self._before(key)) and not self.is_exempt(key[1])

    def _before(self, key: Key) -> NonFinite:
        """A list that grows long turns from many results into one."""
        if key in self._last_counts:
            return self._last_counts[key]
        inside = (f"{key[1]}[", f"{key[1]}.")
        parts = [n for (_, path), n in self._last_counts.items() if path.startswith(inside)]
        return NonFinite(*map(sum, zip(*parts, strict=True)))

    def _is_a_skipped_update(self, found: list[Spoiled]) -> bool:
        """Loss scaling overflows by design, and the reported norm of the gradient with it."""
        return any(map(self._has_backed_off, self._scales)) and all(map(_is_a_norm, found))

    def _has_backed_off(self, scale: Key) -> bool:
        before = self._last_scales.get(scale)  # GradScaler makes its scale in the first step
        return before is None or 0 < self._scales[scale] <= before * _BACKOFF


def _is_a_norm(spoiled: Spoiled) -> bool:
    """As a metric, or where a trainer keeps it."""
    name = spoiled.path.rpartition(".")[2] if spoiled.role == "state" else spoiled.path
    is_reported = spoiled.role == "metric" or (spoiled.role == "state" and "norm" in name.lower())
    return is_reported and _ABOUT_GRADIENTS.search(name) is not None
