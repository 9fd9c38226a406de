"""A watched job beside the plain command, and the verdict on the records of a large job."""

from __future__ import annotations

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from harness import ERRDIAG, Growth, Job, Row, Run

_RANKS_OF_A_NODE = 8
_STALLS = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(50):
    time.sleep(1000 * (step == 40 and dist.get_rank() == 1))
    optimizer.zero_grad()
    model(torch.randn(4)).pow(2).mean().backward()
    optimizer.step()
"""


def rows(scratch: Path, scale: float) -> Iterator[Row]:
    steps = max(round(1000 * scale), 2)
    for name, file in (("PyTorch", "torch_job.py"), ("JAX", "jax_job.py")):
        yield _overhead(f"run, {steps:,} steps of {name}", shutil.copy(_here(file), scratch), steps)


def _here(name: str) -> Path:
    return Path(__file__).with_name(name)


def _overhead(name: str, script: str, steps: int) -> Row:
    digests: set[str] = set()

    def has_the_same_weights(run: Run) -> bool:
        digests.add(run.stdout.partition("\n")[0])
        return run.exit_code == 0 and len(digests) == 1

    def saw_all(run: Run) -> bool:
        return has_the_same_weights(run) and f"PASSED: {steps:,} steps checked" in run.stdout

    plain = [sys.executable, script, str(steps)]
    ours = Job(name, [ERRDIAG, "run", "--", *plain], saw_all)
    peer = Job("the plain command", plain, has_the_same_weights)
    return Row(ours, [(peer, 1.05)], repeats=9, takes_turns=True)


def growth(scratch: Path, scale: float) -> Iterator[Growth]:
    """The records are those of a real stall of two ranks, with the one that waits multiplied."""
    (scratch / "stalls.py").write_text(_STALLS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command = [ERRDIAG, "run", "--timeout", "5", "--dir", "real", "--", *torchrun, "stalls.py"]
    Job("the stalled job", command, lambda run: run.exit_code == 1).run(scratch)
    nodes = max(round(512 * scale), 10)
    jobs = [_judging(scratch, count) for count in (nodes // 10, nodes)]
    name = f"logs, the records of {nodes // 10 * _RANKS_OF_A_NODE:,} stalled ranks"
    yield Growth(name, *jobs, peak_limit_bytes=300_000_000)


def _judging(scratch: Path, nodes: int) -> Job:
    [path] = (scratch / "real").glob("*.json")
    real, size = json.loads(path.read_text()), nodes * _RANKS_OF_A_NODE
    by_rank = {record["rank"]: record for record in real["processes"] if record["is_trainer"]}
    folder = scratch / f"nodes{nodes}"
    folder.mkdir()
    for node in range(nodes):
        ranks = range(node * _RANKS_OF_A_NODE, (node + 1) * _RANKS_OF_A_NODE)
        records = [by_rank[rank == 1] | {"rank": rank, "world_size": size} for rank in ranks]
        record = real | {"name": f"node{node}", "host": f"node{node}", "processes": records}
        (folder / f"node{node}.errdiag-run.json").write_text(json.dumps(record))

    def blames_rank_one(run: Run) -> bool:
        report = run.report()
        return report["findings"][0]["ranks"] == [1] and report["details"]["run"]["ranks"] == size

    return Job("the verdict", [ERRDIAG, "logs", folder, "--format", "json"], blames_rank_one)
