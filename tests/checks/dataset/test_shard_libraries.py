"""One scan for each library's way of storing and reading shards."""

import os
from pathlib import Path

import pytest
from scan_kit import found, scan
from shard_kit import HUGGING_FACE, MOSAIC, need, places, write_json_lines, write_parquet

from errdiag.errors import ConfigError


def load(kind, files, streaming=True):
    options = f"data_files={files}, split='train', streaming={streaming}, cache_dir='cache'"
    return f"{HUGGING_FACE}dataset = datasets.load_dataset({kind!r}, {options})"


@pytest.mark.parametrize(
    "words",
    [
        "lambda row: {'words': len(row['text'])}",
        "lambda rows: {'words': [len(text) for text in rows['text']]}, batched=True",
    ],
)
def test_hugging_face_json_lines(words):
    paths, _ = write_json_lines()
    report = scan(f"{load('json', paths)}.shuffle(buffer_size=9).map({words})")
    assert places(report) == [
        (23, "day-1.jsonl.gz", 3),
        (37, "day-1.jsonl.gz", 17),
        (45, "day-2.jsonl.gz", 5),
        (67, "day-3.jsonl.gz", 7),
        (None, "day-5.jsonl.gz"),
    ]
    messages = {item.index: item.message for f in report.findings for item in f.items}
    starts = [messages[index].split(":")[0] for index in (23, 37, 67)]
    assert starts == ["line 4 is not JSON", "line 19 is not JSON", "line 8"]
    assert (report.checked, report.complete) == (100, True)


@pytest.mark.parametrize(("start", "end"), [(b"", b"\n"), (b"\xef\xbb\xbf", b"\r\n")])
def test_hugging_face_csv(start, end):
    rows = [b'%d,"row, %d"' % (n, n) for n in range(30)]
    Path("0.csv").write_bytes(start + end.join([b"n,text", *rows]))
    rows[2] = b'2,"two' + end + b'lines"'
    rows[5], rows[6], rows[7] = b"5,a,b", b"6,007", b"7,caf\xe9"
    rows[11], rows[20], rows[29] = b"many,row", end + b"20,", b'29,"never closed'
    Path("1.csv").write_bytes(start + end.join([b"n,text", *rows]))
    features = "datasets.Features(n=datasets.Value('int64'), text=datasets.Value('string'))"
    source = load("csv", ["0.csv", "1.csv"]).replace("split=", f"features={features}, split=")
    report = scan(f"{source}.map(lambda row: {{'words': len(row['text'])}})")
    assert places(report) == [(30 + row, "1.csv", row) for row in (5, 7, 11, 20, 29)]
    messages = {item.row: item.message for f in report.findings for item in f.items}
    assert messages[5] == "line 8 has 3 fields in place of 2"
    assert [f.category for f in report.findings if "3 fields" in f.message] == ["data"]
    assert [messages[row].split(":")[0] for row in (7, 11, 29)] == ["line 10", "line 14", "line 33"]
    assert (report.checked, report.complete) == (60, True)


def test_hugging_face_text():
    Path("0.txt").write_bytes(b"one\ntwo\n")
    Path("1.txt").write_bytes(b"one\n\ncaf\xe9\rfour\r\n\xff\nsix")
    report = scan(load("text", ["0.txt", "1.txt"]))
    assert places(report, "exception") == [(4, "1.txt", 2), (6, "1.txt", 4)]
    assert (report.checked, report.complete) == (8, True)
    with pytest.raises(ConfigError, match=r"1\.txt, line 3: 'utf-8' codec"):
        scan(load("text", ["0.txt", "1.txt"], streaming=False))


def test_hugging_face_parquet_and_a_file_that_the_library_would_skip():
    paths = write_parquet(nan={2, 30})
    os.truncate("1.parquet", 300)
    source = load("parquet", paths).replace("split=", "on_bad_files='skip', split=")
    report = scan(f"{source}.with_format('numpy').skip(3)")
    assert places(report, "non-finite") == [(18, "2.parquet", 6)]
    assert (places(report, "swallowed"), report.checked) == ([(None, "1.parquet")], 21)


def test_a_stream_that_must_be_read_in_order_goes_on_too():
    paths, _ = write_json_lines()
    words = "lambda row, index: {'words': len(row['text'])}, with_indices=True"
    report = scan(f"{load('json', paths)}.map({words})")
    assert places(report) == [
        (23, "day-1.jsonl.gz", 3),
        (37, "day-1.jsonl.gz", 17),
        (45, "day-2.jsonl.gz", 5),
        (67, "day-3.jsonl.gz", 7),
        (None, "day-5.jsonl.gz"),
    ]
    assert (report.checked, report.complete) == (100, True)
    report = scan(f"{load('json', paths)}\ndataset = (row for row in dataset)")
    assert places(report, "exception") == [(20, "day-1.jsonl.gz")]
    assert "line 4 is not JSON" in " ".join(finding.message for finding in report.findings)


def test_a_load_that_is_not_streamed_names_its_files():
    paths, _ = write_json_lines()
    with pytest.raises(ConfigError, match=r"day-1\.jsonl\.gz, line 4 is not JSON"):
        scan(load("json", paths, streaming=False))
    source = load("parquet", write_parquet(nan={30}), streaming=False) + ".select([5, 30, 7])"
    assert places(scan(source)) == [(1, "parquet-train.arrow", 30)]


RECORDS = """
import json, grain
source = grain.sources.ArrayRecordDataSource(["0.records", "1.records"])
records = grain.MapDataset.source(source).seed(1).shuffle().repeat().map(json.loads)
"""


@pytest.mark.parametrize(
    "pipeline",
    [
        "records",
        "records.to_iter_dataset().batch(4).mp_prefetch(grain.MultiprocessingOptions(2))",
        "records[:20].batch(16, drop_remainder=1).map(lambda b: b.reshape(16)).to_iter_dataset()",
        "grain.load(source, shuffle=True, seed=1, transformations=[Parse()], batch_size=4)",
    ],
)
def test_grain_is_scanned_for_one_pass(pipeline):
    writer = pytest.importorskip("array_record.python.array_record_module").ArrayRecordWriter
    for shard in range(2):
        file = writer(f"{shard}.records", "group_size:1")
        for row in range(10):
            file.write({(0, 3): b"{", (1, 6): b"NaN"}.get((shard, row), b"0.5"))
        file.close()
    parse = "class Parse(grain.transforms.Map):\n    def map(self, text): return json.loads(text)"
    report = scan(f"{RECORDS}{parse}\ndataset = {pipeline}")
    assert sorted(place[1:] for place in places(report)) == [("0.records", 3), ("1.records", 6)]
    assert (report.checked, report.complete) == (20, True)


def test_mosaic():
    need("streaming")
    source = f"""{MOSAIC}
import os
if not os.path.exists("mds"):
    with streaming.MDSWriter(out="mds", columns={{"x": "json"}}, size_limit=400) as writer:
        for n in range(60):
            writer.write({{"x": [float("nan") if n == 50 else 0.5, n]}})
    os.remove("mds/shard.00001.mds")
class Rows(streaming.StreamingDataset):
    def __getitem__(self, index):
        return [1 / (value - 7) for value in super().__getitem__(index)["x"]]
dataset = Rows(remote="mds", local="copy", download_retry=1, batch_size=4, shuffle=True)
"""
    report = scan(source, workers=2)
    raised, missing, silent = found(report)
    assert (raised, missing[0], silent) == (("exception", [7]), "exception", ("non-finite", [50]))
    files = [f"shard.0000{number}.mds" for number in (0, *[1] * len(missing[1]), 3)]
    assert ([place[1] for place in places(report)], report.checked) == (files, 60)


def test_litdata():
    pytest.importorskip("litdata")
    from litdata.streaming import Cache

    cache = Cache("chunks", chunk_size=10)
    for n in range(40):
        cache[n] = {"x": float("nan") if n == 34 else 0.5}
    cache.done()
    cache.merge()
    Path("chunks/chunk-0-1.bin").unlink()
    report = scan("import litdata\ndataset = litdata.StreamingDataset('chunks', shuffle=True)")
    assert found(report) == [("exception", list(range(10, 20))), ("non-finite", [34])]
    assert places(report)[-2:] == [(19, "chunk-0-1.bin", 9), (34, "chunk-0-3.bin", 4)]
