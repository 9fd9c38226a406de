"""Small jobs for `errdiag run`, and ways to look at what they leave."""

import json
import sys
import textwrap
import time
from pathlib import Path

import psutil
from command import Command

PYTHON = sys.executable
TORCHRUN = [PYTHON, "-m", "torch.distributed.run"]

#: The head of a script. `train(loader)` runs a plain loop, and `each(step)` runs in every step.
HEAD = """\
import os, signal, sys, time
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

class Numbers(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, i):
        return torch.full((4,), i / 64)

torch.manual_seed(0)
torch.set_num_threads(1)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

def train(batches, each=lambda step: None):
    for step, x in enumerate(batches):
        optimizer.zero_grad()
        loss = model(x).pow(2).mean()
        loss.backward()
        optimizer.step()
        each(step)
"""

#: A job that imports no framework, for what needs none: it tells errdiag's hooks of its own steps.
BARE = """\
import gc, os, signal, sys, time
step = next(x for x in gc.get_objects() if type(x).__name__ == "Steps").complete
"""


def script(errdiag, body, head=HEAD, name="train.py"):
    errdiag.write(name, head + textwrap.dedent(body))
    return name


def line_of(errdiag, text, name="train.py"):
    """The number of the only line of the script that has `text`."""
    lines = (errdiag.folder / name).read_text().splitlines()
    [number] = [n for n, line in enumerate(lines, 1) if text in line]
    return number


def findings_of(folder, file, names):
    """Runs those jobs of `file`, as loop_jobs.py does. Gives a job's faults and `not_checked`."""
    Command(folder)("run", "--", PYTHON, Path(__file__).with_name(file), *names)
    return lambda name: json.loads((folder / f"{name}.json").read_text())


def root_of(report):
    [root] = [finding for finding in report["findings"] if finding["root_cause"]]
    return root


def place(finding):
    return finding["locations"][0]["file"], finding["locations"][0]["line"]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.05)
    return result


def processes_in(folder):
    """Those that are still running with `folder` as their working directory."""
    found = psutil.process_iter(["cwd", "status"])
    return [p for p in found if p.info["cwd"] == str(folder) and p.info["status"] != "zombie"]
