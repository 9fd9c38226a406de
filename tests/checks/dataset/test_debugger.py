import json

from scan_kit import map_source, write


def debug(errdiag, body, commands, top=""):
    write(map_source(body, top=top))
    process = errdiag("scan", "data.py", "--pdb", "--format", "json", input=commands)
    assert process.returncode == 1, process.stderr
    return process.stderr, json.loads(process.stdout)


def test_the_debugger_opens_in_the_users_frame_of_the_first_failure(errdiag):
    body = "record = f'row {index}'\njson.loads('{' if index in (4, 9) else '1')"
    screen, report = debug(errdiag, body, "p record.upper()\nq\n", top="import json")
    assert "'ROW 4'" in screen
    assert (report["findings"][0]["indices"], report["complete"]) == ([4], False)


def test_a_silent_fault_offers_the_sample(errdiag):
    body = "return {'x': float('nan') if index == 3 else 0.0, 'id': index}"
    screen, _ = debug(errdiag, body, "p sample['id'] * 1111\nq\n")
    assert "3333" in screen


def test_a_crash_stops_just_before_its_fetch(errdiag):
    screen, report = debug(errdiag, "if index == 6: os.abort()", "p index * 1111\nq\n")
    assert "6666" in screen
    assert report["findings"][0]["rule"] == "crash"
