import dataclasses
import re

import pytest
from command import ROOT

from errdiag._settings import Config, load_config

PAGE = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(Config)])
def test_the_manual_lists_every_key_with_its_default(name):
    table = PAGE.partition(f"## `{name}`")[2].partition("\n## ")[0]
    listed = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", table, re.M))
    defaults = dataclasses.asdict(getattr(Config(), name))
    assert list(listed) == list(defaults)
    for key, value in defaults.items():
        if isinstance(value, int | float | str):
            assert listed[key].strip("`") in (str(value).lower(), str(value).removesuffix(".0"))


def test_the_manuals_example_is_a_valid_config(tmp_path):
    (tmp_path / "errdiag.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.S)[1])
    assert load_config(tmp_path / "errdiag.yaml").scan.checks == ["checks.py:label_in_range"]
