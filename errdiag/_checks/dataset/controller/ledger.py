"""Who owes which index. It knows nothing of processes."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterable

_PROBES = 7
_HOPELESS_WITH_NO_SURVIVOR = 10
_HOPELESS_AFTER_SURVIVORS = 100


class Backlog:
    """Runs of indices, in the order in which they are to be dealt out."""

    def __init__(self, runs: Iterable[range] = ()) -> None:
        self._runs: deque[range] = deque()
        self.size = 0
        self.append(runs)

    def append(self, runs: Iterable[range]) -> None:
        for run in filter(None, runs):
            self._runs.append(run)
            self.size += len(run)

    def prepend(self, runs: Iterable[range]) -> None:
        for run in reversed([run for run in runs if run]):
            self._runs.appendleft(run)
            self.size += len(run)

    def take(self, count: int) -> list[range]:
        """Up to `count` indices from the front, ending where they would stop ascending."""
        taken: list[range] = []
        while count and self._runs and not (taken and self._runs[0].start < taken[-1].stop):
            run = self._runs.popleft()
            if len(run) > count:
                self._runs.appendleft(run[count:])
            taken.append(run[:count])
            self.size -= len(taken[-1])
            count -= len(taken[-1])
        return taken

    def take_all(self) -> list[range]:
        runs, self.size = list(self._runs), 0
        self._runs.clear()
        return runs

    def take_spread(self, count: int) -> list[int]:
        """Remove `count` evenly spaced indices, the last among them."""
        wanted = deque(sorted({self.size * (n + 1) // count - 1 for n in range(count)} - {-1}))
        picked, passed = [], 0
        for run in self.take_all():
            while wanted and wanted[0] < passed + len(run):
                offset = wanted.popleft() - passed
                picked.append(run[offset])
                self.append([run[:offset]])
                run, passed = run[offset + 1 :], passed + offset + 1
            self.append([run])
            passed += len(run)
        return picked

    def drop_after(self, last: int) -> None:
        self.append([range(run.start, min(run.stop, last + 1)) for run in self.take_all()])


class Ledger:
    """Deals out indices, takes back what a worker left, and decides what to try again.

    Each death costs a new process. So after a few in a row, samples from all over the dataset are
    tried, and if those die too the scan is hopeless.
    """

    def __init__(self, attempts: int) -> None:
        self._attempts = attempts
        self._backlog = Backlog()
        self._owed: dict[Hashable, list[range]] = {}
        self._retries: deque[int] = deque()
        self._probes: deque[int] = deque()
        self._unanswered_probes: set[int] | None = None  # None until this streak is probed
        self._last: int | None = None
        self._has_survivor = False
        self.deaths: dict[int, int] = {}  # of the indices that are still to be tried again
        self.streak = 0  # samples that killed their worker since one last did not

    def add(self, runs: Iterable[range]) -> None:
        self._backlog.append(runs)

    @property
    def unassigned(self) -> int:
        return self._backlog.size + len(self._retries) + len(self._probes)

    @property
    def is_settled(self) -> bool:
        return not self.unassigned and not self._owed

    @property
    def is_hopeless(self) -> bool:
        probes_died = self._unanswered_probes is not None and not self._unanswered_probes
        return probes_died and self.streak >= self._patience and self._backlog.size > 0

    def assign(self, worker: Hashable, count: int) -> list[range]:
        """A second attempt goes alone, so that the worker's output is that sample's only."""
        if self._retries and (self._has_survivor or not (self._backlog.size or self._probes)):
            singles = self._retries
        else:
            singles = self._probes
        runs = [range(i := singles.popleft(), i + 1)] if singles else self._backlog.take(count)
        if runs:
            self._owed[worker] = runs
        return runs

    def settle(self, worker: Hashable, finished: int) -> list[int]:
        """The worker did the first `finished` of its indices. Returns those that died before."""
        owed = Backlog(self._owed.pop(worker))
        done = owed.take(finished)
        self._take_back(owed.take_all())
        if finished:
            self._note_survivor()
        return [run.start for run in done if self.deaths.pop(run.start, None)]

    def blame(self, worker: Hashable, index: int | None) -> bool:
        """The worker died at `index`, and its unsent results with it. True if that is final."""
        owed = self._owed.pop(worker, [])
        if index is None or not any(index in run for run in owed):
            self._take_back(owed)
            return False
        if index != owed[0].start:
            self._note_survivor()
        before = [range(run.start, min(run.stop, index)) for run in owed]
        self._take_back(before + [range(max(run.start, index + 1), run.stop) for run in owed])
        deaths = self.deaths.pop(index, 0) + 1
        if deaths == 1:
            self._note_victim(index)
        if deaths < self._attempts:
            self.deaths[index] = deaths
            self._retries.append(index)
        return deaths >= self._attempts

    def stop_after(self, last: int) -> None:
        """Deal out nothing beyond `last`."""
        self._last = last if self._last is None else min(last, self._last)
        self._backlog.drop_after(self._last)
        self._retries = deque(index for index in self._retries if index <= last)
        self._probes = deque(index for index in self._probes if index <= last)

    @property
    def _patience(self) -> int:
        return _HOPELESS_AFTER_SURVIVORS if self._has_survivor else _HOPELESS_WITH_NO_SURVIVOR

    def _take_back(self, runs: Iterable[range]) -> None:
        self._backlog.prepend(runs)
        if self._last is not None:
            self._backlog.drop_after(self._last)

    def _note_survivor(self) -> None:
        self._has_survivor, self.streak, self._unanswered_probes = True, 0, None

    def _note_victim(self, index: int) -> None:
        self.streak += 1
        if self._unanswered_probes is not None:
            self._unanswered_probes.discard(index)
        elif self.streak >= self._patience - _PROBES:
            self._probes.extend(self._backlog.take_spread(_PROBES))
            self._unanswered_probes = set(self._probes)
