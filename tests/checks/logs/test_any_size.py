"""A log has the same verdict at any size, and whether or not its repeats are passed over."""

import json
import random
import re

import pytest
from checks.logs.log_kit import (
    SAMPLES,
    caught,
    echo,
    fault,
    gist,
    hello,
    on,
    prefixed,
    read,
    slurm_cancelled,
    steps,
    torchrun_gave_up,
    torchrun_saw,
    traceback,
    watchdog,
)

from errdiag._checks.logs.parsers.log import CUES, Log
from errdiag._checks.logs.reading import skimmer, sources
from errdiag._checks.logs.reading.cues import lines_with_cues
from errdiag._checks.logs.reading.sieve import Sieve
from errdiag._diagnose.classify import SIGNATURES

XID = "NVRM: Xid (PCI:0000:3b:00): {}, pid=1, see the manual"
STORIES = {
    **{path.stem: path.read_text().split("\n") for path in sorted(SAMPLES.glob("*.log"))},
    "exception": [*caught(), *steps(), *on(1, fault()), *on(0, echo()), *torchrun_gave_up(1, 0)],
    "silence": [*hello(4), *watchdog(0), *watchdog(1), *watchdog(2), *slurm_cancelled("")],
    "restart": [*on(1, fault()), *torchrun_saw(1, 1), *["loading the model"] * 900, *steps()],
    "slow-recovery": [*caught(), *["loading the model"] * 6000, *steps()],
    "recovery": [*steps(0, 300, "nan"), *steps(0, 300)],
    "one-nan": [*steps(0, 300), *steps(0, 1, "nan")],
    "one-rank-recovers": [
        f"rank {rank} step {n} loss {'nan' if rank == 1 and n < 30 else 1}"
        for n in range(32)
        for rank in range(20)
    ],
    "table": ["step  loss  lr", *(f"{n}  {'nan' if n > 300 else 1}  0.1" for n in range(600))],
    "dump": ["Fatal Python error: Bus error", '  File "/a.py", line 1 in f'],
    "killed": ["Killed"],
    "bus-error": ["Bus error"],
    "critical": ["CRITICAL the dataset is gone"],
    "gives-up": ["ERROR no space, aborting"],
    "bare-exception": ["ValueError: no such split"],
    "exit-code": [f"job exited with exit code {int(n == 150)}" for n in range(300)],
    "xid": [XID.format(79 if n == 150 else 63) for n in range(300)],
    "finished": [*caught(), "training finished"],
    "unfinished": [f"step {n}/1000 loss 1" for n in range(900)],
    "complete": [f"Epoch {n // 100}/9" if n % 100 == 0 else f"step {n}" for n in range(901)],
}


def chatter(chance, count):
    forms = chance.sample(["monitor: gpu {}% mem {} MiB", "copied part-{:x} in {} ms", ""], 2)
    return [chance.choice(forms).format(n, chance.randrange(999)) for n in range(count)]


def free_text(chance, count):
    return [" ".join(chance.choices(["ox", "owl", "yak", "hog", "pup"], k=9)) for _ in range(count)]


def verdict(report):
    evidence = [[item.text for item in finding.evidence] for finding in report.findings]
    details = report.details["logs"]
    return gist(report), report.headline, evidence, details["finished"], details["doubts"]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(sources, "CHUNK", 4000)
    monkeypatch.setattr(skimmer, "SMALL_LOG", 0)
    monkeypatch.setattr(skimmer, "_MOST_WORDINGS_IN_A_BLOCK", 20)


@pytest.mark.parametrize("name", STORIES)
def test_padding_changes_no_verdict(tmp_path, small_blocks, name):
    chance, story = random.Random(name), STORIES[name]
    expected = verdict(read(tmp_path, story))
    for padding in (chatter, chatter, free_text):
        before, after = (padding(chance, chance.randrange(300, 4000)) for _ in range(2))
        report = read(tmp_path, before, story, after)
        assert verdict(report) == expected
        assert report.checked == len(before) + len(story) + len(after)


@pytest.mark.parametrize("seed", range(12))
def test_skimming_finds_what_parsing_every_line_does(tmp_path, monkeypatch, small_blocks, seed):
    chance, log = random.Random(seed), []
    for name in chance.sample(sorted(STORIES), 2):
        busy = [*steps(0, 600), *chatter(chance, 600)]
        chance.shuffle(busy)
        log += [*busy, *STORIES[name], *chance.choice([busy, chatter(chance, 900)])]
    skimmed = read(tmp_path, log).to_dict()
    monkeypatch.setattr(skimmer, "FIRST_REPEATS", len(log))
    assert skimmed == read(tmp_path, log).to_dict()


def test_the_last_step_is_found_among_chatter_that_outlasts_it(tmp_path, small_blocks):
    lines = [text for n in range(3000) for text in (f"step {n}/9999 loss 1", "monitor: 0%")]
    report = read(tmp_path, lines, ["monitor: 0%"] * 9000)
    assert report.findings[0].evidence[0].line == 5999


def test_each_cue_starts_with_four_plain_characters():
    assert [cue for cue in CUES if not re.match(r"(?:[^\\.?*+(\[|]|\\\W){4}(?![?*])", cue)] == []


def test_each_known_message_and_signal_is_a_cue():
    lines = [needle.upper() for row in SIGNATURES if row.standalone for needle in row.needles]
    lines += ["Killed", "Bus error", "F0304 02:21:41.4 1 a.cc:8] no device", "KeyError: 1"]
    found = lines_with_cues([text.encode() for line in lines for text in (line, "an owl")])
    assert set(found) == set(range(0, 2 * len(lines), 2))


def test_a_quiet_log_is_hardly_parsed(tmp_path, monkeypatch):
    parsed = []
    monkeypatch.setattr(Log, "read_line", lambda _, number, text: parsed.append(number))
    read(tmp_path, steps(0, 100_000))
    assert len(parsed) == skimmer.FIRST_REPEATS + skimmer.LAST_REPEATS


@pytest.mark.parametrize(
    ("middle", "expected"),
    [
        ([], []),
        (["step 7 loss inf on owl"], ["warning non-finite"]),
        (["step 7 loss 1 on owl, val_loss NaN"], ["root non-finite"]),
        (["step 7 loss 1 on owl: CUDA out of memory. Tried to"], ["warning system-fault"]),
    ],
)
def test_steps_that_end_in_free_text_are_repeats(
    tmp_path, monkeypatch, small_blocks, middle, expected
):
    parsed, read_line = [], Log.read_line
    monkeypatch.setattr(Log, "read_line", lambda *args: parsed.append(0) or read_line(*args))
    lines = [f"step 7 loss 1 on {text}" for text in free_text(random.Random(0), 4000)]
    log = [*lines, *middle, *lines]
    skimmed = gist(read(tmp_path, log))
    assert len(parsed) < 1000
    assert skimmed == gist(read(tmp_path, log[3990:4010])) == expected


def test_the_sieve_notices_one_changed_letter_anywhere():
    block, sieve = "\n".join(steps(100, 40)).encode(), Sieve()
    for _ in range(2):
        sieve.learn(block, "steps", [b"step loss"])
    assert sieve.knows(block.replace(b"1", b"7"))
    for at in range(len(block)):
        assert not sieve.knows(block[:at] + b"K" + block[at + 1 :]), at


@pytest.mark.parametrize("runtime", ["cri", "docker"])
def test_a_line_that_a_container_runtime_split_is_read_whole(tmp_path, runtime):
    stack = "\n".join(fault())
    record = json.dumps({"level": "critical", "config": "x" * 40_000, "exc_info": stack})
    pieces = [record[start : start + 16384] for start in range(0, len(record), 16384)]
    if runtime == "cri":
        tagged = [f"stderr {tag} {piece}" for tag, piece in zip("PPF", pieces, strict=True)]
        lines = prefixed("2026-04-08T07:48:33.5Z ", [tagged[0], "stdout F ready", *tagged[1:]])
    else:
        pieces[-1] += "\n"
        lines = [json.dumps({"log": p, "stream": "stderr"}, separators=(",", ":")) for p in pieces]
    report = read(tmp_path, lines)
    assert gist(report) == ["root KeyError model.py:7"]
    assert report.findings[0].evidence[0].line == 1


def test_a_death_is_not_forgotten_among_many_kinds_of_warning(tmp_path):
    def warnings(first):
        places = [("/job/load.py", line, "load", "read()") for line in range(first, first + 300)]
        return [t for at in places for t in ("WARNING skipped", *traceback("OSError: gone", at))]

    report = read(tmp_path, warnings(1), fault(), warnings(1000))
    assert gist(report)[0] == "root KeyError model.py:7"
