import sys
import time

import pytest


@pytest.fixture(autouse=True)
def no_summary_left_for_the_exit():
    yield
    if last_words := sys.modules.get("errdiag._wrappers.last_words"):
        last_words.forget_counts()


@pytest.fixture
def sleeps(monkeypatch):
    """The arguments of `time.sleep`, which returns at once."""
    asked = []
    monkeypatch.setattr(time, "sleep", asked.append)
    return asked
