"""Each launcher declares what the reader needs of it."""

import re

import pytest

from errdiag._checks.logs.launchers import LAUNCHERS, RESTARTS
from errdiag._checks.logs.lines import Speaker
from errdiag._checks.logs.parsers.framing import parse_line
from errdiag._checks.logs.parsers.log import CUES


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launcher_declares_what_can_match(launcher):
    assert set(re.compile(launcher.prefix).groupindex) <= set(Speaker._fields)
    words = (*launcher.phrases, *launcher.restarts, *launcher.tags)
    assert [word for word in words if word != word.lower()] == []


@pytest.mark.parametrize("phrase", RESTARTS)
def test_no_restart_is_passed_over_as_free_text(phrase):
    assert any(re.search(cue, phrase) for cue in CUES)


@pytest.mark.parametrize(
    ("prefix", "speaker"),
    [
        ("[default1]:[rank9]: ", Speaker(rank=9, local_rank=1)),
        (" 3: ", Speaker(task=3)),
        ("[1,5]<stderr>:", Speaker(task=5)),
        ("gpu-2: [rank4]: ", Speaker(rank=4, host="gpu-2")),
        ("[pod/a/b] (Worker pid=7, ip=10.0.0.2) ", Speaker(host="10.0.0.2", pid=7)),
    ],
)
def test_a_prefix_names_the_speaker(prefix, speaker):
    (line,) = parse_line(1, f"{prefix}ready".encode())
    assert (line.text, line.speaker) == ("ready", speaker)
