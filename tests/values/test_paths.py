"""One pattern names a field in a sample and in a step."""

import numpy as np
import pytest
from checks.steps.stepping import batches, scan

from errdiag._values.paths import is_exempt


@pytest.mark.parametrize(
    ("pattern", "covered", "others"),
    [
        ("boxes[]", ["boxes[]", "boxes[0]", "boxes[12].x"], ["boxes", "boxes.x", "boxes2[0]"]),
        ("boxes[1]", ["boxes[1]", "boxes[1][0]"], ["boxes[]", "boxes[0]", "boxes[10]"]),
        ("a[].b[]", ["a[].b[]", "a[3].b[0]"], ["a[3].c[0]", "a[0].c[1].b[2]"]),
        ("boxes[*]", ["boxes[]", "boxes[0]"], ["boxes"]),
        ("boxes", ["boxes", "boxes[]", "boxes[0]"], ["boxes2"]),
    ],
)
def test_what_a_pattern_covers(pattern, covered, others):
    assert [name for name in covered + others if is_exempt(name, [pattern])] == covered


def test_empty_brackets_exempt_each_item_of_a_steps_list():
    def step(state, batch):
        return state, {"loss": batch["x"].mean(), "boxes": [np.ones(2), np.log(batch["y"])]}

    arguments = step, lambda: np.zeros(3), batches(y=0)
    scan(*arguments, exempt={"non-finite": ["boxes[]"]}).assert_healthy()
    failure = scan(*arguments, exempt={"non-finite": ["boxes[0]"]}).only_failure(1)
    assert failure.context["metrics"] == ["boxes[1]"]
