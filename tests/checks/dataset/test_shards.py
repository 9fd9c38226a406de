"""The scan of a sharded stream. WebDataset stands for all libraries where they do not differ."""

import json
import os
import shlex
import shutil
import signal
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from scan_kit import found, listed, scan, wait_until, write
from shard_kit import WEBDATASET, cut_tar, places, repairs, write_tars

import errdiag as library
from errdiag.errors import ConfigError

SHARDS = WEBDATASET + "shards = wds.WebDataset('{0..3}.tar', shardshuffle=4).shuffle(20)\n"
DECODED = SHARDS + "dataset = shards.decode().to_tuple('json', 'cls')"


def test_every_bad_row_and_file_is_named_and_each_command_reproduces(errdiag):
    write_tars(bad={3, 35}, nan={4, 24})
    cut_tar("1.tar", 6)
    cut_tar("2.tar", 7, inside=True)
    report = scan(DECODED, bad_indices="bad")
    assert (report.checked, report.failed, report.complete) == (34, 5, True)
    assert places(report, "non-finite") == [(4, "0.tar", 4, "s0_4"), (20, "2.tar", 4, "s2_4")]
    assert places(report, "short-shard") == [(None, "1.tar"), (None, "2.tar")]
    bad = [(3, "0.tar", 3, "s0_3"), (23, "2.tar", 7), (29, "3.tar", 5, "s3_5")]
    assert (places(report, "exception"), listed()) == (bad, [3, 4, 20, 23, 29])
    for finding in report.findings:
        again = errdiag.report(*shlex.split(finding.reproduce)[1:], exit=1)
        assert finding.fingerprint in [f["fingerprint"] for f in again["findings"]]
    write(
        f"import errdiag\n{DECODED}\ndataset = errdiag.error_handling_dataset(dataset, skip='bad')",
        "skips.py",
    )
    assert places(library.scan("skips.py"), "exception") == [(23, "2.tar", 7)]
    assert report.details["shard_maps"][0]["states"] == {"damaged": "0-3"}
    assert "29: 3.tar, row 5, key s3_5" in errdiag("scan", "data.py").stdout


@pytest.mark.parametrize("damage", ["a blank header", "a damaged header", "a second archive"])
def test_a_tar_whose_later_members_are_out_of_reach(damage):
    write_tars()
    data = bytearray(Path("2.tar").read_bytes())
    if damage == "a second archive":
        data *= 2
    else:
        data[4096:4608] = bytes(512) if "blank" in damage else b"x" * 512
    Path("2.tar").write_bytes(data)
    assert places(scan(DECODED)) == [(None, "2.tar")]


@pytest.mark.parametrize(
    "tail",
    [
        ".to_tuple('json', 'cls').batched(4, partial=False)",
        ".map(lambda s: (s['json']['x'],)).batched(4, partial=0).map(lambda b: b[0].reshape(4))",
        ".select(lambda s: s['cls'] % 2).to_tuple('json').batched(3).unbatched().shuffle(9)",
        ".compose(lambda samples: reversed(list(samples)))",
    ],
)
def test_a_fault_is_pinned_to_its_row_through_batches_filters_and_buffers(tail):
    write_tars(bad={13}, nan={1, 29})
    report = scan(f"{SHARDS}dataset = shards.decode(){tail}")
    assert found(report) == [("non-finite", [1, 29]), ("exception", [13])]
    assert report.checked == 40


def test_a_stage_is_not_left_out_for_its_name():
    write_tars(bad={13})
    stage = "def parse_and_shuffle(rows): return (json.loads(row['json']) for row in rows)"
    report = scan(f"{SHARDS}import json\n{stage}\ndataset = shards.compose(parse_and_shuffle)")
    assert found(report) == [("exception", [13])]


@pytest.mark.parametrize(
    ("handler", "rule"), [("reraise_exception", "exception"), ("warn_and_continue", "swallowed")]
)
def test_a_key_that_comes_twice_costs_one_row(handler, rule):
    wds = pytest.importorskip("webdataset")
    with wds.TarWriter("0.tar") as writer:
        for n, key in enumerate("abbcdd"):
            writer.write({"__key__": key, "cls": n, "json": [float("nan") if n == 3 else 0.5]})
    stream = f"wds.WebDataset('0.tar', wds.{handler}, shardshuffle=False).decode()"
    report = scan(f"{WEBDATASET}dataset = {stream}", repair_list="repairs.csv")
    assert places(report, rule) == [(2, "0.tar", 2), (5, "0.tar", 5)]
    assert (places(report, "non-finite"), places(report, "short-shard")) == (
        [(3, "0.tar", 3, "c")],
        [],
    )
    wrapped = library.error_handling_dataset(eval(stream), skip="repairs.csv")
    assert [sample["cls"] for sample in wrapped] == [0, 1, 4]


def test_drift_in_a_batch_and_rows_that_fail_only_together():
    write_tars()
    odd = "lambda s: (np.zeros(2 + (s['cls'] == 33), 'f8' if s['cls'] == 12 else 'f4'),)"
    report = scan(f"{SHARDS}import numpy as np\ndataset = shards.decode().map({odd}).batched(5)")
    assert places(report, "schema-drift") == [(12, "1.tar", 2, "s1_2")]
    assert places(report, "collate") == [(None, "3.tar", 0)]


def test_handlers_that_hide_samples_or_end_the_epoch():
    write_tars(bad={3, 35})
    os.remove("1.tar")
    source = WEBDATASET + (
        "dataset = wds.DataPipeline(wds.ResampledShards('{0..3}.tar'),"
        " wds.tarfile_to_samples(handler=wds.warn_and_continue),"
        " wds.decode(handler=lambda error: True),"
        " wds.map(lambda s: 1 / (s['cls'] - 21), wds.ignore_and_stop)).with_epoch(7)"
    )
    report = scan(source)
    assert found(report, "warning") == [("swallowed", [3, 25]), ("swallowed", [])]
    assert (found(report), report.checked) == ([("swallowed", [11])], 30)


@pytest.mark.parametrize("tail", ["", ".batched(4)"])
def test_the_scan_goes_on_after_a_crash_and_a_hang(tail):
    write_tars(nan={16})
    fate = "lambda s: os.abort() if s['cls'] == 13 else time.sleep(99) if s['cls'] == 14 else s"
    report = scan(f"{SHARDS}dataset = shards.decode().map({fate}){tail}", timeout=2)
    assert found(report) == [("crash", [13]), ("hang", [14]), ("non-finite", [16])]
    assert places(report, "crash") == [(13, "1.tar", 3, "s1_3")]
    assert (report.checked, report.complete) == (40, True)


def test_choosing_rows_and_files():
    write_tars(bad={3, 25, 35})
    assert found(report := scan(DECODED, limit=26)) == [("exception", [3, 25])]
    assert (report.checked, report.complete) == (26, True)
    assert found(report := scan(DECODED, only="4,35")) == [("exception", [35])]
    assert report.checked == 2
    report = scan(DECODED, only_files=["[23].tar"], bad_indices="bad")
    assert places(report) == [(None, "2.tar", 5, "s2_5"), (None, "3.tar", 5, "s3_5")]
    assert (listed(), report.findings[0].reproduce[-26:]) == ([], "--only-file 2.tar --only 5")
    assert "never came" in scan(DECODED, only="4,40").error.message
    for options, message in (
        ({"only_files": ["9.tar"]}, "names no file"),
        ({"shard": "1/5"}, "too few"),
        ({"shard": "1/2", "limit": 5}, "deals out whole files"),
    ):
        with pytest.raises(ConfigError, match=message):
            scan(DECODED, **options)


def test_the_first_failure_ends_the_scan_where_one_worker_would():
    write_tars(bad={18, 21})
    write("error_handling: {enabled: false}", "strict.yaml")
    report = scan(DECODED, config="strict.yaml", workers=2)
    assert (found(report), report.checked, report.complete) == ([("exception", [18])], 19, False)


def test_a_pipeline_that_no_stage_splits_and_a_wrong_length():
    write_tars()
    stream = "wds.WebDataset('{0..3}.tar', shardshuffle=False, workersplitter=None)"
    report = scan(f"{WEBDATASET}dataset = {stream}.with_length(44, silent=True)", workers=2)
    assert found(report) == [("duplicate-samples", []), ("length-mismatch", [])]


def test_the_repair_list_is_the_same_however_the_work_is_spread(errdiag, ray_cluster):
    write_tars(bad={3, 35}, nan={4, 24})
    cut_tar("1.tar", 6)
    write(
        SHARDS
        + """
def prepare(sample):
    n = sample["cls"]
    while n == 27 and os.path.exists("hold"): time.sleep(0.05)
    if n == 31: os.abort()
    return {"x": sample["json"]["x"], "n": str(n) if n == 22 else n}
dataset = shards.decode().map(prepare)
"""
    )

    def listing(*arguments):
        report = errdiag.report(*arguments, "--repair-list", "repairs.csv", exit=1)
        assert (report["checked"], report["complete"]) == (36, True)
        return Path("repairs.csv").read_text()

    alone = listing("scan", "data.py", "--workers", 1)
    assert [(row["index"], row["file"], row["key"], row["rule"]) for row in repairs()] == [
        ("", "1.tar", "", "short-shard"),
        ("3", "0.tar", "s0_3", "exception"),
        ("4", "0.tar", "s0_4", "non-finite"),
        ("18", "2.tar", "s2_2", "schema-drift"),
        ("20", "2.tar", "s2_4", "non-finite"),
        ("27", "3.tar", "s3_1", "crash"),
        ("31", "3.tar", "s3_5", "exception"),
    ]
    assert listing("scan", "data.py", "--workers", 2) == alone

    for part in (1, 2, 3):
        errdiag("scan", "data.py", "--shard", f"{part}/3", "--report", f"json={part}.json")
    assert listing("merge", "3.json", "1.json", "2.json") == alone

    Path("hold").touch()
    killed = errdiag.start("scan", "data.py", "--resume", "saved", "--workers", 1)
    wait_until(lambda: Path("saved").exists() and str(2 << 40) in Path("saved").read_text())
    killed.send_signal(signal.SIGKILL)
    killed.communicate()
    os.remove("hold")
    assert json.loads(Path("saved").read_text())["tally"]["shard_lengths"] == {"0": 10, "1": 6}
    assert listing("scan", "data.py", "--resume", "saved") == alone

    assert listing("scan", "data.py", "--ray", ray_cluster.address) == alone


def test_a_scan_sees_through_the_wrapper_but_for_its_list():
    write_tars(bad={3, 35})
    cut_tar("1.tar", 6)
    scan(DECODED, limit=20, repair_list="repairs.csv")
    wrapping = (
        "\nimport errdiag\ndataset = errdiag.error_handling_dataset(dataset, skip='repairs.csv')"
    )
    report = scan(DECODED + wrapping)
    assert places(report) == [(31, "3.tar", 5, "s3_5")]
    assert "1 sample that the dataset's own skip= passes over." in report.not_checked


@pytest.mark.parametrize(
    "source",
    [
        "import itertools\ndataset = itertools.cycle([1, 2])",
        "def get_dataset():\n    while True:\n        yield 1",
    ],
)
def test_an_endless_stream_says_to_use_a_limit(errdiag, source):
    report = errdiag.report("scan", write(source), exit=2)
    assert "--limit" in report["error"]["hint"]
    assert scan(source, limit=2000).checked == 2000


@pytest.mark.parametrize("ending", ["exit 3", "exec >&-; sleep 0.2; exit 3"])
def test_a_command_fails_after_its_last_byte_whenever_it_exits(ending):
    write_tars(bad={8})
    cut_tar("1.tar", 4, inside=True)
    cut_tar("2.tar", 6)
    os.truncate("3.tar", 0)
    scan(
        DECODED.replace("{0..3}.tar", f"pipe:cat {{0..3}}.tar; {ending}"), repair_list="repairs.csv"
    )
    failed = "the command that fetches it exited with status 3"
    assert sorted(
        (row["file"].split()[1], row["row"], row["message"] == failed)
        for row in repairs()
        if row["rule"] == "exception"
    ) == [
        ("0.tar;", "8", False),
        ("0.tar;", "9", True),
        ("1.tar;", "4", True),
        ("2.tar;", "5", True),
        ("3.tar;", "", True),
    ]


def test_a_cut_tar_has_the_readers_own_words():
    write_tars()
    cut_tar("1.tar", 4, inside=True)
    (finding,) = [f for f in scan(DECODED).findings if f.rule == "exception"]
    assert finding.message == "unexpected end of data"


def test_a_remote_file_is_opened_again(monkeypatch):
    if not shutil.which("curl"):
        pytest.skip("WebDataset fetches with curl")
    write_tars(bad={18})
    asked = Counter()

    class Faltering(BaseHTTPRequestHandler):
        def do_GET(self):
            asked[self.path] += 1
            data = Path(self.path[1:]).read_bytes()
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            is_cut = self.path == "/2.tar" or (self.path, asked[self.path]) == ("/1.tar", 1)
            self.wfile.write(data[: 4 * 2048 + 1537] if is_cut else data)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Faltering) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        report = scan(DECODED.replace("{0..3}", f"http://127.0.0.1:{server.server_port}/{{0..3}}"))
        server.shutdown()
    assert places(report, "flaky") == [(None, "1.tar")]
    assert places(report, "exception") == [(18, "1.tar", 8, "s1_8"), (24, "2.tar", 4)]
    assert (report.checked, asked) == (35, {"/0.tar": 1, "/1.tar": 2, "/2.tar": 2, "/3.tar": 1})
