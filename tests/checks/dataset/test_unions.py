"""Fields that have two forms by design, and slips that look like them."""

import pytest
from scan_kit import found, scan

TOP = """
polygons = {"segmentation": [[1.0, 2.0, 5.0, 2.0]], "iscrowd": 0}
crowd = {"segmentation": {"counts": [3, 5], "size": [2, 4]}, "iscrowd": 1}
packed = {"segmentation": {"counts": "PPYo0", "size": [2, 4]}, "iscrowd": 1}
plain = {"role": "user", "content": "hi"}
text, image = {"type": "text", "text": "hi"}, {"type": "image_url", "image_url": {"url": "a"}}
def turn(*parts): return {"role": "user", "content": list(parts)}
"""


def with_odd(usual, odd):
    return scan(f"{TOP}dataset = [({odd}) if n in (5, 9) else ({usual}) for n in range(40)]")


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ("1, [polygons]", "1, [polygons, crowd]"),
        ("{'annotations': [polygons, crowd]}", "{'annotations': [packed]}"),
        ("polygons", "crowd"),
        (
            "{'segmentation': [polygons['segmentation']]}",
            "{'segmentation': [crowd['segmentation']]}",
        ),
        ("{'messages': [plain] * 2}", "{'messages': [turn(text, image), plain]}"),
        ("[turn(text)]", "[plain, turn(image)]"),
        ("[plain] * 20", "[turn(text, image)] * 2"),
        ("{'messages': [plain]}", "{'messages': [turn('hi', image)]}"),
    ],
)
def test_alternatives_by_design_are_no_drift(usual, odd):
    report = with_odd(usual, odd)
    assert (report.findings, report.checked) == ([], 40)


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ("{'a': [polygons, crowd]}", "{'a': [{**crowd, 'segmentation': 'none'}]}"),
        ("{'m': [plain, turn(text)]}", "{'m': [{**plain, 'content': 7}]}"),
        ("{'m': [turn(text)]}", "{'m': [{**plain, 'content': text}]}"),
        ("{'m': [turn(text)]}", "{'m': [turn({'text': 'hi'})]}"),
        ("{'m': [plain]}", "{'m': '[{\"role\": \"user\"}]'}"),
        ("{'a': [{'box': [1, 2]}]}", "{'a': [{'box': '1,2'}]}"),
        ("{'m': [{'calls': [{'type': 'function'}]}]}", "{'m': [{'calls': '[]'}]}"),
        ("{'a': [{'box': [1, 2]}]}", "{'a': [{'box': {'x': 1, 'y': 2}}]}"),
    ],
)
def test_a_slip_beside_them_still_is(usual, odd):
    assert found(with_odd(usual, odd)) == [("schema-drift", [5, 9])]
