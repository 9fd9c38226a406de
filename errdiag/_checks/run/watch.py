"""Follows one start of a command on this node, from its first process to its last."""

from __future__ import annotations

import os
import pickle
import shlex
import tempfile
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from errdiag._checks.run import store
from errdiag._checks.run.records import PLAN_FILE, NodeRecord, Plan
from errdiag._checks.run.relay import Relay
from errdiag._core.monitor import Monitor
from errdiag._probes import entry
from errdiag._processes.command import Command
from errdiag._settings import Config
from errdiag.errors import ErrdiagError

if TYPE_CHECKING:
    from errdiag._checks.run.leftovers import Leftovers

_INSIDE = "errdiag._checks.run.inside.start"
_TICK_SECONDS = 0.2
_IDLE_SECONDS = 3.0  # after which a process that outlives the command is ended
_LAST_WORDS_SECONDS = 10.0  # for the other nodes of a job that has failed
_OUTPUT_SECONDS = 5.0


class Watch:
    def __init__(
        self,
        command: Sequence[str],
        plan: Plan,
        config: Config,
        monitor: Monitor,
        *,
        folder: str | None,
        stdout_to_stderr: bool,
    ) -> None:
        self._plan, self._config, self._monitor, self._folder = plan, config, monitor, folder
        self._words = command
        host, now = os.uname().nodename, time.time()
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{host}-{os.getpid()}-{now % 1 * 1000:03.0f}"
        self.node = NodeRecord(
            name=name, host=host, command_line=shlex.join(command), pid=0, started=now, updated=now
        )
        self.relay = Relay(monitor, stdout_to_stderr=stdout_to_stderr)
        self._peers = store.Peers(folder, self.node)
        self._published = self._output_published = 0.0
        self._output_bytes = 0

    def run(self) -> list[NodeRecord]:
        """Returns the job's nodes once nothing of the command is left."""
        if self._folder:
            store.make_folder(self._folder)
            store.write_record(self._folder, self.node)
        with tempfile.TemporaryDirectory(prefix="errdiag-", ignore_cleanup_errors=True) as scratch:
            with open(os.path.join(scratch, PLAN_FILE), "wb") as file:
                pickle.dump(self._plan, file, protocol=4)
            environment = entry.environment(_INSIDE, scratch) | self._plan.environment
            self._command = Command(self._words, environment, entry.VARIABLE, scratch)
            try:
                with self.relay.open() as streams, self._command.running(*streams):
                    self.node.pid = self._command.pid
                    self._follow_or_wait(scratch)
            finally:
                self._monitor.release_terminal()
            self._refresh()
            self.curves = self._processes.curves(self.node.trainers)
        self._saves.finish()
        self.node.is_over = True
        self._refresh_saves()
        self._publish(has_news=True)
        return self._with_peers()

    def _follow_or_wait(self, scratch: str) -> None:
        try:
            self._follow(scratch)
        except Exception:
            if not self._plan.is_trial:  # whose processes would wait for us for ever
                self._monitor.say("errdiag: it has failed, and watches no more. The job goes on.")
                self._command.exit_code(wait=None)
            raise

    def _follow(self, scratch: str) -> None:
        # Only now, so that the command does not wait for them.
        from errdiag._checks.run.clock import StallClock
        from errdiag._checks.run.leftovers import Leftovers
        from errdiag._checks.run.looks import Looks
        from errdiag._checks.run.processes import Processes
        from errdiag._checks.run.reporting import live_progress
        from errdiag._checks.run.save_checks import SaveChecks

        self._processes = Processes(scratch, self._plan.depth, since=self.node.started)
        self._saves = SaveChecks(self._config.checkpoint)
        self._monitor.prepare()
        node, looks = self.node, Looks(self._processes, self._plan.depth)
        clock = StallClock(
            self._config.run, node, self._processes, looks, self._peers, self._monitor
        )
        leftovers = Leftovers()
        while True:
            node.exit_code = self._command.exit_code(wait=_TICK_SECONDS)
            has_news = self._refresh()
            self._saves.poll(self._processes.living)
            if reason := "--timeout" if clock.has_timed_out() else self._reason_to_end():
                node.ended_by, node.ended_at = reason, time.time()
                self._publish(has_news=True)  # before the other nodes lose their connections
                return
            if node.exit_code is not None and not self._has_work_left(leftovers):
                return
            self._publish(has_news=has_news)
            if self._monitor.wants_progress():
                self._monitor.show(live_progress(node))

    def _refresh(self) -> bool:
        has_news = self._processes.refresh()
        node = self.node
        node.processes, node.signal = self._processes.records(), self._command.signal
        if has_news and any(record.saves for record in node.processes):
            self._saves.take_in(node.processes)
        self._refresh_saves()
        return has_news

    def _refresh_saves(self) -> None:
        self.node.saves, self.node.saves_checked = self._saves.verdicts(), self._saves.checked

    def _reason_to_end(self) -> str | None:
        node = self.node
        parked = [record for record in node.processes if record.is_parked and not record.ended]
        is_quiet = (node.quiet or 0) > _IDLE_SECONDS
        peers = self._peers.nodes() if parked or is_quiet else ()
        if reason := next((peer.ended_by for peer in peers if peer.ended_by), None):
            return reason
        if parked:
            others = [record for peer in self._peers.alive() for record in peer.trainers]
            ranks = [r for r in [*node.trainers, *others] if not (r.ended or r.has_said_goodbye)]
            if any(r.park_reason for r in parked) or all(r.is_parked for r in ranks):
                return "--steps" if self._plan.steps else "--trace"
        if self._config.run.fail_fast and node.exit_code is None:
            from errdiag._checks.run.reporting import has_a_sure_error

            has_error, freeze = has_a_sure_error(node), self._command.family.freeze
            # A save may begin at any moment, so the last look is taken at a frozen job.
            if has_error and not self._is_saving() and freeze(unless=self._is_saving):
                return "--fail-fast"
        return None

    def _is_saving(self) -> bool:
        self._refresh()
        return self._saves.is_under_way(self._processes.living)

    def _has_work_left(self, leftovers: Leftovers) -> bool:
        """Whether to wait for what the command has left behind, such as a trainer or an upload."""
        self._command.tell_orphans()
        if not (members := self._command.family.members()):
            return False
        records = {watched.record.pid: watched.record for watched in self._processes.living}
        is_orderly = self.node.exit_code == 0 or self.node.signal is not None
        helpers = [m for m in members if not (m.pid in records and records[m.pid].is_worker)]
        is_working = leftovers.have_worked(helpers) or bool(self._processes.training)
        if (is_orderly and is_working) or self._is_saving():
            leftovers.needed = time.monotonic()
        time.sleep(leftovers.pause())
        if time.monotonic() - leftovers.needed < _IDLE_SECONDS:
            return True
        self.node.ended_at = time.time()
        if names := leftovers.names(helpers):
            self.node.notes.append(f"errdiag ended what the command left behind: {names}.")
        return False

    def _publish(self, *, has_news: bool) -> None:
        now, node = time.monotonic(), self.node
        node.updated = time.time()
        if not self._folder or not (has_news or now - self._published >= store.HEARTBEAT_SECONDS):
            return
        self._published = now
        is_output_due = node.is_over or now - self._output_published >= _OUTPUT_SECONDS
        try:
            if is_output_due and self.relay.bytes_seen != self._output_bytes:
                self._output_published, self._output_bytes = now, self.relay.bytes_seen
                node.lines_dropped = self.relay.lines_dropped
                store.write_output(self._folder, node, self.relay.tail())
            store.write_record(self._folder, node)
        except ErrdiagError as error:  # a shared disk may fail for a while
            if not node.notes:
                node.notes.append(f"The records may be out of date: {error.message}.")

    def _with_peers(self) -> list[NodeRecord]:
        """Wait for the other nodes' last word. Not for long after a failure: a scheduler waits."""
        node, deadline = self.node, None
        node.lines_dropped = self.relay.lines_dropped
        self._peers.nodes(now=True)
        while self._peers.alive() and not self._monitor.stop_signal:
            nodes = [node, *self._peers.nodes()]
            if deadline is None and any(each.exit_code or each.ended_by for each in nodes):
                deadline = time.monotonic() + _LAST_WORDS_SECONDS
            if deadline and time.monotonic() > deadline:
                break
            time.sleep(_TICK_SECONDS)
            node.updated = time.time()
        peers = self._peers.nodes(now=True)
        for peer in self._peers.alive():
            peer.is_running = True
        return sorted([node, *peers], key=lambda each: each.name)
