"""Takes one checkpoint, or each step of a run, through the checks that were asked for."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from errdiag._checkpoints import findings, walk
from errdiag._checkpoints.deep.jobs import Job
from errdiag._checkpoints.inspection import Inspection
from errdiag._checkpoints.runs import Run, Step, listing, parts_lacking
from errdiag._config import CheckpointConfig
from errdiag._monitor import Monitor
from errdiag._report import Finding

if TYPE_CHECKING:
    from errdiag._checkpoints.manifest import Manifest

Verdict = Literal["good", "damaged", "uncommitted", "unchecked"]


@dataclass
class StepResult:
    step: Step
    inspection: Inspection | None = None
    verdict: Verdict = "unchecked"
    problem: str | None = None
    is_deep: bool = False


@dataclass
class RunResult:
    run: Run
    steps: list[StepResult]  # newest first

    @property
    def picked(self) -> StepResult | None:
        return next((result for result in self.steps if result.step is self.run.picked), None)

    @property
    def latest_good(self) -> StepResult | None:
        return next((result for result in self.steps if result.verdict == "good"), None)

    @property
    def is_real(self) -> bool:
        """Numbered folders of logs or images are not a run."""
        inspections = (result.inspection for result in self.steps if result.inspection)
        has_a_save = any(step.passed_over for step in self.run.steps)
        return has_a_save or any(i.formats or i.refusals or i.has_damage for i in inspections)


@dataclass
class Checker:
    """`runs` is filled as the work goes on, so that an interrupted check has something to show."""

    config: CheckpointConfig
    monitor: Monitor
    ignore: Collection[str] = ()
    manifest: Manifest | None = None
    other: Inspection | None = None  # of --against
    runs: list[RunResult] = field(default_factory=list)

    def finish(self, inspection: Inspection, *, compare: bool = True) -> None:
        """All that follows the headers."""
        if self.other and compare and not inspection.has_damage:
            from errdiag._checkpoints.compare import compare as differences

            inspection.faults += differences(inspection, self.other)
        jobs: list[Job] = inspection.jobs
        inspection.jobs = []
        if self.manifest:
            jobs += self.manifest.jobs_for(inspection)
        if jobs:
            from errdiag._checkpoints.deep.schedule import read_data  # imports numpy

            read_data(inspection, jobs)

    def errors(self, inspection: Inspection) -> list[Finding]:
        """Those that the gate does not ignore."""
        found = findings.to_findings(findings.place(inspection))
        kept = (f for f in found if f.rule not in self.ignore and f.fingerprint not in self.ignore)
        return [finding for finding in kept if finding.severity == "error"]

    def check_run(self, run: Run, *, until_good: bool) -> None:
        """Newest first. Tensor data is read only until a step passes, unless `all_steps`."""
        results = [StepResult(step) for step in run.steps]
        self.runs.append(RunResult(run, results))
        is_trainer = any("trainer_state.json" in listing(step.entry) for step in run.steps)
        found_good = False
        for result in results:
            is_wanted = self.config.all_steps or not found_good
            if until_good and not is_wanted:
                break
            decides = result.step is run.picked and not until_good
            self._check_step(result, is_trainer, is_wanted=is_wanted, decides=decides)
            if result.verdict == "good" and not found_good and not is_trainer:
                self._compare_with_earlier(result, run)
            found_good |= result.verdict == "good"
        if not self.runs[-1].is_real:
            return
        for result in results:
            inspection = result.inspection
            if inspection and result.verdict == "unchecked" and not inspection.refusals:
                self._report_no_checkpoint(result, inspection)

    def _check_step(
        self, result: StepResult, is_trainer: bool, *, is_wanted: bool, decides: bool
    ) -> None:
        step = result.step
        config = dataclasses.replace(
            self.config,
            deep=self.config.deep and is_wanted,
            world_size=self.config.world_size if is_wanted else None,
        )
        inspection = result.inspection = Inspection(step.entry, config, self.monitor)
        if step.passed_over:
            inspection.fail("uncommitted", step.entry.path, step.passed_over)
        else:
            walk.inspect(inspection, with_runs=False)
            is_unfinished = "trainer_state.json" not in listing(step.entry)
            if is_trainer and is_unfinished and step.entry.name.startswith("checkpoint-"):
                from errdiag._checkpoints.formats.trainer import report_unfinished

                report_unfinished(step.entry, inspection)
            if not decides and not self.config.all_steps and self.errors(inspection):
                inspection.jobs.clear()  # it has failed already
            else:
                has_values = config.deep and bool(inspection.jobs)
                self.finish(inspection, compare=is_wanted)
                result.is_deep = has_values
        if self.manifest:
            self.manifest.take(step.entry)  # what is left is checked outside the steps
        if errors := self.errors(inspection):
            is_uncommitted = any(error.rule == "uncommitted" for error in errors)
            result.verdict = "uncommitted" if is_uncommitted else "damaged"
            result.problem = errors[0].message
        elif inspection.refusals:
            result.problem = inspection.refusals[0]
        elif inspection.formats and not step.passed_over:
            result.verdict = "good"
        if not decides and not (is_wanted and result.verdict == "good"):
            inspection.tensors = []  # a run may have thousands of steps

    def _compare_with_earlier(self, result: StepResult, run: Run) -> None:
        """Where no metadata lists a step's files, a kill between two of them leaves no mark."""
        earlier = run.steps[run.steps.index(result.step) + 1 :][:1]
        entry, inspection = result.step.entry, result.inspection
        if inspection is None or not earlier or not entry.is_folder:
            return
        for name in parts_lacking(entry, earlier[0].entry):
            text = "is missing, and the step before has one"
            hint = "If the job was killed between two files of this save, resume from that step."
            inspection.fail("missing-shard", entry.below(name), text, severity="warning", hint=hint)

    def _report_no_checkpoint(self, result: StepResult, inspection: Inspection) -> None:
        if inspection.faults and inspection.has_damage:
            return  # which the gate ignores
        is_empty = not listing(inspection.root) and inspection.root.is_folder
        text = "is empty" if is_empty else "holds no checkpoint in a format that errdiag knows"
        inspection.fail("uncommitted", inspection.root.path, f"has the name of a step, and {text}")
        result.verdict, result.problem = "uncommitted", f"{inspection.root.name} {text}"
