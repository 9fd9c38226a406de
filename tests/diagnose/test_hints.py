"""A hint declares its next step, so that no code has to find it in the text."""

import pickle
import re

import pytest

from errdiag._core.failure import Failure
from errdiag._core.hint import Hint
from errdiag._diagnose.classify import SIGNATURES
from errdiag._diagnose.classify.exception_types import BY_ERRNO, BY_TYPE
from errdiag._diagnose.classify.signals import SIGNALS
from errdiag._diagnose.grouping import to_finding

DAMAGED = Hint("It is cut short.", "Copy it.", aside="or not.", refers_back=True)


@pytest.mark.parametrize(
    ("hint", "text", "step"),
    [
        (Hint("NCCL failed."), "NCCL failed.", "NCCL failed"),
        (Hint("One. Two.", "Run v1. Then v2."), "One. Two. Run v1. Then v2.", "run v1. Then v2"),
        (DAMAGED, "It is cut short. Copy it; or not.", "it is cut short: copy it"),
        (Hint("Oh.", DAMAGED), "Oh. It is cut short. Copy it; or not.", "it is cut short: copy it"),
    ],
)
def test_the_step_is_the_part_that_was_declared(hint, text, step):
    for copy in (hint, pickle.loads(pickle.dumps(hint))):
        assert (copy, copy.next_step) == (text, step)


def test_every_known_hint_declares_a_step_of_one_clause():
    texts = [row[1] for table in (BY_TYPE, BY_ERRNO, SIGNALS) for row in table.values() if row[1]]
    hints = [*map(Hint, texts), *(row.hint for row in SIGNATURES)]
    assert [hint for hint in hints if re.search(r"\w\. [A-Z]|; ", hint.next_step)] == []
    assert [hint for hint in hints if hint.runs_errdiag != ("errdiag " in hint)] == []


def test_a_finding_holds_plain_text():
    assert type(to_finding(Failure("exception", "'a'", "KeyError")).hint) is str
