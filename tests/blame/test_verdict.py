"""Blame judges events that no log gave, by the table that the manual shows."""

import copy
import re

import pytest
from command import ROOT

from errdiag._blame.events import Event, Fate, Finality, JobFacts
from errdiag._blame.exits import exit_failure, memory_kill
from errdiag._blame.precedence import TIERS
from errdiag._blame.verdict import judge
from errdiag._core.failure import Failure

FOUR_RANKS = JobFacts(world_size=4, launches=[{0, 1, 2, 3}])


def raised(name, rank, time=None, **more):
    failure = Failure("exception", "no good", name)
    return Event(failure=failure, rank=rank, time=time, has_traceback=True, **more)


def exited(code, rank, **more):
    return Event(failure=exit_failure(code), role="exit", exit_code=code, rank=rank, **more)


def told(kind, rank=None, category="runtime", rule="system-fault", **more):
    return Event(failure=Failure(rule, kind, kind=kind, category=category), rank=rank, **more)


def waited(rank, time=None):
    return told("collective-timeout", rank, role="timeout", time=time)


def blamed(events, job=FOUR_RANKS):
    root = judge(events, job).root
    return root and (root.failure.exception_type or root.kind, root.ranks)


def test_the_manual_has_the_tiers_in_their_order():
    manual = (ROOT / "docs/logs.md").read_text(encoding="utf-8")
    table = manual.partition("| Tier |")[2].partition("\n\n")[0]
    assert re.findall(r"^\| (.+?) \|", table, re.M) == list(TIERS)


def test_a_death_is_blamed_before_earlier_victims_and_takes_in_its_exit():
    events = [waited(0, 1.0), raised("KeyError", 2, 5.0), exited(1, 2, host="gpu-7")]
    verdict = judge(events, FOUR_RANKS)
    assert [(case.ranks, case.is_victim) for case in verdict.fatal] == [({2}, False), ({0}, True)]
    assert (verdict.root.failure.exception_type, verdict.root.host) == ("KeyError", "gpu-7")


@pytest.mark.parametrize("order", [1, -1])
def test_the_earliest_of_a_tier_is_blamed_even_at_time_zero(order):
    events = [raised("KeyError", 1, 0.0), raised("OSError", 3, 0.5)]
    assert blamed(events[::order]) == ("KeyError", {1})


def test_failures_that_cannot_be_put_in_order_have_no_root():
    verdict = judge([raised("KeyError", 1), raised("OSError", 3)], FOUR_RANKS)
    assert verdict.root is None and len(verdict.candidates) == 2


def test_the_rank_that_the_others_waited_for_is_blamed():
    assert blamed([waited(0), waited(1), waited(3)]) == ("silent", {2})
    assert blamed([waited(0)], JobFacts(world_size=4)) is None
    assert blamed([waited(0)], JobFacts(world_size=4, late={3})) == ("silent", {3})


def test_a_presumed_survival_is_a_death_only_if_nothing_else_explains_the_exit():
    caught = raised("OSError", 1, fate=Fate.PRESUMED, finality=Finality.REPORTED)
    events = [caught, exited(1, 1)]
    before = copy.deepcopy(events)
    assert blamed(events) == ("OSError", {1})
    assert events == before
    verdict = judge([caught, exited(-11, 1)], FOUR_RANKS)
    assert verdict.root.kind == "SIGSEGV" and [case.event for case in verdict.outlived] == [caught]


def test_each_tier_outweighs_those_below_it():
    ladder = [
        told("ecc", 0, "hardware"),
        raised("KeyError", 2),
        told("time-limit", role="stop"),
        raised("OSError", 3, fate=Fate.OPEN),
        told("helper-died", 4, role="symptom"),
        exited(1, 5),
        told("abort", role="symptom", launch="another"),
    ]
    for top, event in enumerate(ladder):
        assert judge(ladder[top:][::-1], JobFacts()).root.event is event


def test_a_kill_that_the_launcher_saw_first_outweighs_an_earlier_exception():
    events = [raised("KeyError", 2, 1.0), exited(-9, 1, time=2.0, first_seen=True)]
    assert blamed(events) == ("SIGKILL", {1})


def test_the_kernels_word_on_memory_explains_a_kill():
    assert blamed([exited(-9, 2), Event(failure=memory_kill())]) == ("memory-kill", {2})
