"""Tells the watcher where this process is, from a thread that needs no help from the job's own."""

from __future__ import annotations

import _thread
import faulthandler
import pickle
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from errdiag._checks.run.inside.deaths import Deaths
from errdiag._checks.run.inside.recorder import Recorder
from errdiag._checks.run.pulse import ANSWERED, ASKED, COLLECTIVES, FETCHING, PROGRESS
from errdiag._checks.run.records import CollectiveCall
from errdiag._core.failure import Location
from errdiag._diagnose.stacks import choose_locations

_POLL_SECONDS = 0.2
_MOVING_SECONDS = 0.8  # a job that moves is asked nothing, and each poll takes the GIL from it
_KEPT_OF_A_GROUP = 4
_MOST_COLLECTIVES = 32
_FLIGHT_RECORDERS = ("_dump_fr_trace", "_dump_nccl_trace")


class Answers:
    def __init__(self, recorder: Recorder, deaths: Deaths) -> None:
        self._recorder = recorder
        self._is_distributed = self._is_tripwire_set = False
        self._hooks = hooks = recorder.hooks("Which collective each rank is in")
        self._tripwire = recorder.hooks("Progress in an evaluation without a loader")
        hooks.when_imported("torch.distributed.distributed_c10d", self._watch_groups)
        deaths.on_death.append(hooks.guarded(self._record_collectives))
        # Not a `threading.Thread`, which the script could see and wait for.
        serve = recorder.hooks("The stacks of a stalled job").guarded(self._serve)
        recorder.on_training.append(lambda: _thread.start_new_thread(serve, ()))  # type: ignore[arg-type]

    def _watch_groups(self, c10d: Any) -> None:
        def on_group(_: None, group: Any) -> None:
            if group is not None:
                record, self._is_distributed = self._recorder.record, True
                record.rank, record.world_size = group.rank(), group.size()
                self._recorder.train()
                self._recorder.write()

        self._hooks.around(c10d, "_update_default_pg", after=on_group)

    def _serve(self) -> None:
        recorder = self._recorder
        slots = recorder.pulse.slots
        progress = 0
        while True:
            progress, before = slots[PROGRESS], progress
            time.sleep(_POLL_SECONDS if progress == before else _MOVING_SECONDS)
            question = slots[ASKED]
            # A thread that Python ends in the midst of torch's C++ would abort the process.
            if question == slots[ANSWERED] or recorder.record.has_said_goodbye:
                continue
            if recorder.stacks is not None:
                faulthandler.dump_traceback(recorder.stacks)
            self._hooks.guarded(self._count_collectives)()
            if question % 2 == 0:
                self._hooks.guarded(self._record_collectives)()
            self._tripwire.guarded(self._set_tripwire)()
            slots[ANSWERED], progress = question, slots[PROGRESS]

    def _dumps(self, *, with_entries: bool) -> Iterator[Any]:
        c10d = sys.modules["torch"]._C._distributed_c10d if self._is_distributed else None
        for name in _FLIGHT_RECORDERS:
            if dump := getattr(c10d, name, None):
                yield pickle.loads(dump(with_entries, with_entries, False))

    def _count_collectives(self) -> None:
        dumps = self._dumps(with_entries=False)
        groups = (group for dump in dumps for group in dump.get("pg_status", {}).values())
        numbers = (int(number) for group in groups for number in group.values())
        self._recorder.pulse.slots[COLLECTIVES] = sum(numbers)

    def _record_collectives(self) -> None:
        groups = defaultdict(list)
        for dump in self._dumps(with_entries=True):
            for entry in dump.get("entries", ()):
                groups[entry["process_group"][0], entry["is_p2p"]].append(entry)
        kept = []
        for entries in groups.values():
            # A rank may have queued many; the first that is unfinished is the one that is stuck.
            stuck = next((n for n, e in enumerate(entries) if not e["retired"]), len(entries))
            kept += entries[max(stuck - _KEPT_OF_A_GROUP, 0) : stuck + _KEPT_OF_A_GROUP]
        kept.sort(key=lambda entry: entry["time_created_ns"])
        if kept:
            self._recorder.record.collectives = list(map(self._read, kept[-_MOST_COLLECTIVES:]))
            self._recorder.write()

    def _read(self, entry: dict[str, Any]) -> CollectiveCall:
        stack = (Location(f["filename"], f["line"], f["name"]) for f in entry.get("frames", ()))
        return CollectiveCall(
            group=entry["process_group"][0],
            number=0 if entry["is_p2p"] else entry["collective_seq_id"],
            name=entry["profiling_name"].partition(":")[2],
            sizes=str(entry["input_sizes"])[1:-1][:200],
            is_done=entry["retired"],
            locations=choose_locations(stack, self._recorder.plan.depth),
        )

    def _set_tripwire(self) -> None:
        """Count the next call of a module as progress. A hook that stayed would slow each step."""
        torch, slots = sys.modules.get("torch"), self._recorder.pulse.slots
        if self._is_tripwire_set or slots[FETCHING] or not hasattr(torch, "nn"):
            return
        module = torch.nn.Module  # type: ignore[union-attr]
        original = module.__call__

        def trip(*arguments: Any, **options: Any) -> Any:
            module.__call__, self._is_tripwire_set = original, False
            slots[PROGRESS] += 1
            return original(*arguments, **options)

        trip._torchdynamo_inline = original  # type: ignore[attr-defined]
        module.__call__, self._is_tripwire_set = trip, True
