"""The frames that Python prints are read back as they were."""

import faulthandler
import traceback

import pytest

from errdiag._core.failure import Location
from errdiag._diagnose.stack_text import Dump, frame_in


@pytest.mark.parametrize("file", ["/job/train.py", '/job/the "new" one.py', "/job/übung.py"])
def test_a_frame_is_read_from_a_traceback_and_from_a_dump(tmp_path, file):
    with open(tmp_path / "dump", "w") as output:
        names = {"dump": faulthandler.dump_traceback, "stack": traceback.format_stack, "to": output}
        exec(compile("\ndump(to); printed = stack()[-1]", file, "exec"), names)
    frame = Location(file, 2, "<module>")
    assert frame_in(names["printed"].split("\n")[0], at_start=True) == frame
    assert Dump.of((tmp_path / "dump").read_text()).current[0] == frame


def test_a_line_that_was_cut_into_gives_the_whole_frame():
    line = '  File "/job/tra  File "/job/b.py", line 3, in step'
    assert frame_in(line) == Location("/job/b.py", 3, "step")
    assert frame_in(line, at_start=True) is None
