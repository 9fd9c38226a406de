"""Finds the indices that JAX has clamped without a word. A step only keeps what they come from."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from errdiag._checks.run.inside.for_jax.programs import CompiledProgram
from errdiag._checks.run.inside.for_jax.tape import Kept, TapedCall
from errdiag._checks.run.inside.recorder import Recorder
from errdiag._checks.steps.jax_indices.probe import Probe
from errdiag._nan.provenance import ReplayStopped
from errdiag._nan.sites import Site, current_frames

_MOST_TESTS = 3  # of one line, each with other values: the job waits for them
_MOST_TESTS_IN_A_TRIAL = 16
_MOST_COUNTED = 1000  # steps; each rewrites the record


class _Held(NamedTuple):
    probe: Probe
    operands: dict[int, Kept]  # those that it uses


class Indices:
    """`inquest` makes the `Inquest` that tells a masked index from a harmful one."""

    def __init__(self, recorder: Recorder, inquest: Callable[[], Any]) -> None:
        self._recorder, self._inquest = recorder, inquest
        self._probes: weakref.WeakKeyDictionary[CompiledProgram, Probe | None]
        self._probes = weakref.WeakKeyDictionary()
        self._held: dict[TapedCall, _Held] = {}
        self._sites: weakref.WeakKeyDictionary[Probe, list[Site]] = weakref.WeakKeyDictionary()
        self._tested: defaultdict[str, set[tuple[int, int]]] = defaultdict(set)  # by line

    def hold(self, call: TapedCall, operands: Sequence[Any]) -> None:
        """Before it runs; and again if it proves to be a call of another program."""
        program = call.program
        if program not in self._probes:
            self._probes[program] = self._probe_for(program, operands)
        self.drop(call)
        if probe := self._probes[program]:
            kept = {at: _kept(call, operands, at) for at in probe.operands_used}
            self._held[call] = _Held(probe, kept)

    def drop(self, call: TapedCall) -> None:
        self._held.pop(call, None)

    def check(self) -> None:
        """Those that are held, while they are still on the tape."""
        held, self._held = self._held, {}
        extremes = {}
        with jax.transfer_guard("allow"):
            for call, (probe, kept) in held.items():
                try:
                    extremes[call] = probe({at: each.value() for at, each in kept.items()})
                except ReplayStopped as stop:
                    self._recorder.not_checked(f"Some indices out of range: {stop}.")
            for call, pairs in extremes.items():
                for place, pair in pairs.items():
                    below, above = pair.tolist()
                    if below or above:
                        self._judge(call, held[call].probe, place, below, above)

    def _probe_for(self, program: CompiledProgram, operands: Sequence[Any]) -> Probe | None:
        jaxpr = program.jaxpr
        if jaxpr is None or not program.outline.has_gradient or not Probe.is_needed(jaxpr):
            return None
        if jax.process_count() > 1 or program.outline.writes_in_place:
            self._recorder.not_checked(
                "Indices out of range, which JAX clamps, in a step of several processes or with "
                "mutable arrays."
            )
            return None
        probe, frames = Probe(jaxpr, operands), current_frames()
        self._sites[probe] = [Site.of([*place.frames(), *frames]) for place in probe.places]
        for scope in probe.unchecked:
            if where := Site.of([*scope.frames(), *frames]).text:
                self._recorder.not_checked(
                    f"The indices that the model itself computes at {where}."
                )
        return probe

    def _judge(self, call: TapedCall, probe: Probe, place: int, below: int, above: int) -> None:
        recorder, site = self._recorder, self._sites[probe][place]
        if (where := site.text) is None:
            return
        topic, is_trial = f"out-of-bounds {where}", recorder.plan.is_trial
        tested = self._tested[where]
        most = _MOST_TESTS_IN_A_TRIAL if is_trial else _MOST_TESTS
        if known := recorder.record.faults.get(topic):
            if above and known.count < _MOST_COUNTED:
                recorder.add_fault(topic, replace(known, count=known.count + 1))
        elif not (above or is_trial):  # most often a label that is ignored on purpose
            recorder.not_checked(
                f"Whether the negative indices out of range at {where} are masked. "
                "`errdiag run --steps N` tests that."
            )
        elif (below, above) in tested or len(tested) >= most:
            recorder.not_checked(
                f"Whether the indices out of range at {where} are masked in every step. They "
                "were in each step that was tested."
            )
        else:
            tested.add((below, above))

            def is_bad(operands: Sequence[Any]) -> bool:
                return bool(probe(operands)[place][int(bool(above))])

            if fault := self._inquest().of_index(call, site, above, probe.operands_used, is_bad):
                recorder.add_fault(topic, fault)


def _kept(call: TapedCall, operands: Sequence[Any], at: int) -> Kept:
    if call.operands and isinstance(taped := call.operands[at], Kept):
        return taped
    kept = Kept(operands[at], on_the_host=False)
    if at in call.program.donated:
        kept.detach()
    return kept
