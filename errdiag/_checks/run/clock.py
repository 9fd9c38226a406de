"""Times a job that makes no progress, and declares a stall once every node agrees."""

from __future__ import annotations

import math
import time

from errdiag._checks.run.looks import PATIENCE, Looks
from errdiag._checks.run.processes import Processes
from errdiag._checks.run.records import NodeRecord, Stall
from errdiag._checks.run.roles import has_given_up
from errdiag._checks.run.stalls import diagnose_stall, stack_lines
from errdiag._checks.run.store import Peers
from errdiag._core.monitor import Monitor
from errdiag._core.text import duration
from errdiag._settings import RunConfig

_GLANCES = 8  # within one limit
_FEWEST_SECONDS = 0.3  # between two
_SUSPENDED_SECONDS = 10.0


class StallClock:
    """It keeps `node.quiet` and `node.stall`."""

    def __init__(
        self,
        config: RunConfig,
        node: NodeRecord,
        processes: Processes,
        looks: Looks,
        peers: Peers,
        monitor: Monitor,
    ) -> None:
        self._timeout = config.timeout or math.inf
        self._limit = min(config.stall or math.inf, self._timeout)
        self._node, self._processes, self._looks = node, processes, looks
        self._peers, self._monitor = peers, monitor
        self._work = 0  # the steps and batches of all, as of the last stall
        self._ticked = time.monotonic()
        self._restart()

    def _restart(self) -> None:
        self._since = self._glanced = time.monotonic()
        self._slack = 0.0  # by which the work in hand may exceed the limits
        self._has_looked = False
        self._looks.forget()

    def has_timed_out(self) -> bool:
        """Move the clock on. True once the job is to be ended."""
        now, node = time.monotonic(), self._node
        is_running = any(watched.record.has_begun for watched in self._processes.training)
        was_suspended, self._ticked = now - self._ticked > _SUSPENDED_SECONDS, now
        is_standing = node.stall is not None and not node.stall.has_passed
        if not is_standing and any(has_given_up(w.record) for w in self._processes.living):
            self._look()  # before the launcher ends the rank that it waited for
            self._declare(now - self._since)
        elif self._processes.have_moved():
            self._moved()
        elif was_suspended or not is_running:
            self._restart()
        elif now - self._glanced >= max(self._limit / _GLANCES, _FEWEST_SECONDS):
            allowed = self._looks.glance(self._limit)
            self._glanced = self._ticked = time.monotonic()
            if allowed is None:
                self._moved()
            elif allowed > self._limit or not self._slack:
                self._slack = allowed - self._limit
            else:  # the slow work is done
                self._moved()
        node.quiet = max(now - self._since - self._slack, 0.0) if is_running else None
        if node.quiet is None or node.quiet < self._limit:
            return False
        if not self._has_looked:
            self._look()
        quiet = min([node.quiet, *map(self._quiet_of, self._peers.alive())])
        if quiet >= self._limit and (node.stall is None or node.stall.has_passed):
            self._declare(self._limit + self._slack)
        return quiet >= self._timeout

    def _look(self) -> None:
        self._looks.look()
        self._has_looked, self._ticked = True, time.monotonic()
        self._node.processes = self._processes.records()

    def _work_done(self) -> int:
        return sum(record.steps + record.batches for record in self._node.trainers)

    def _quiet_of(self, peer: NodeRecord) -> float:
        if peer.quiet is None:  # its ranks have not begun, or are gone
            is_starting = any(record.ended is None for record in peer.trainers) or not peer.trainers
            return (self._node.quiet or 0) / PATIENCE if is_starting else math.inf
        return peer.quiet if any(record.look for record in peer.trainers) else 0.0

    def _moved(self) -> None:
        """A stall is over only once training goes on: a job also moves as it dies."""
        stall = self._node.stall
        if stall and not stall.has_passed and self._work_done() != self._work:
            stall.has_passed, lasted = True, time.time() - stall.since
            self._monitor.say(f"errdiag: the job moves again, after {duration(lasted)}.")
        self._restart()

    def _declare(self, quiet: float) -> None:
        nodes = [self._node, *self._peers.nodes()]
        trainers = [record for node in nodes for record in node.trainers]
        since, self._work = time.time() - quiet, self._work_done()
        # The ranks of a node that has ended the job for this stall are no longer there to see.
        seen = (n.stall for n in nodes if n.ended_by and n.stall and not n.stall.has_passed)
        earlier = next(seen, None)
        faults = earlier.faults if earlier else diagnose_stall(trainers, quiet, since)
        self._node.stall = Stall(since=since, faults=faults)
        lead = faults[0][1].failure.message if faults else "no progress, since a rank has died"
        self._monitor.say("\n".join([f"errdiag: {lead}", *stack_lines(trainers)]))
