import subprocess
import sys
from pathlib import Path

from command import ROOT


def test_steps_on_a_mesh():
    cases = Path(__file__).with_name("sharded_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(cases)]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stdout[-6000:] + process.stderr[-2000:]
