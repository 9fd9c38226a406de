"""Imports go one way: see docs/architecture.md."""

import ast
from pathlib import Path

import pytest
from command import ROOT

LAYERS = [
    {"errors", "_ranges", "_text", "_files", "_index_list", "_redaction", "_version"},
    {"_rules", "_config", "_failure", "_report", "_monitor", "_stacks"},
    {"_classify", "_grouping", "_capture", "_gate", "_stored_report", "_cluster"},
    {"_wrappers", "_scan", "_checkpoints", "_logs", "_render"},
    {"_api", "_cli", "__init__", "__main__"},
]
ENGINES = 3
LAYER_OF = {name: number for number, names in enumerate(LAYERS) for name in names}
PACKAGE = ROOT / "errdiag"


def imports_of(file):
    """The top-level parts of errdiag that `file` imports, also inside functions."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for name in names:
            package, _, rest = name.partition(".")
            if package == "errdiag":
                part = rest.partition(".")[0]
                yield part if part in LAYER_OF else "__init__"


@pytest.mark.parametrize(
    "part", sorted({Path(p).stem for p in PACKAGE.glob("[_e]*")} - {"__pycache__"})
)
def test_a_part_imports_only_from_the_layers_before_its_own(part):
    layer = LAYER_OF[part]
    for file in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for other in set(imports_of(file)) - {part}:
            allowed = LAYER_OF[other] < layer or LAYER_OF[other] == layer != ENGINES
            assert allowed, f"{file.relative_to(ROOT)} imports {other}"
