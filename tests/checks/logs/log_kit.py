"""Writes logs in the formats of Python, torch and the launchers, and sums up their reports."""

import itertools
from pathlib import Path

import errdiag

SAMPLES = Path(__file__).parents[3] / "sample_logs"
SITE = "/env/lib/python3.12/site-packages"

PEER_GONE = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.2]:1"
WAITED = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 9000ms for recv operation to complete"  # noqa: E501
CUDA_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
NCCL_REMOTE = (
    "torch.distributed.DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:3356, remote process "
    "exited or there was a network error, NCCL version 2.21.5"
)

TOP = ("/job/train.py", 90, "<module>", "main()")
LOOP = ("/job/train.py", 40, "main", "step(batch)")
MODEL = ("/job/model.py", 7, "step", "return table[key]")
SYNC = ("/job/model.py", 9, "step", "dist.all_reduce(grad)")
C10D = (f"{SITE}/torch/distributed/distributed_c10d.py", 3252, "all_reduce", "work.wait()")
UPLOAD = ("/job/upload.py", 3, "upload", "post(metrics)")


def stack(*frames):
    lines = [(f'  File "{f}", line {n}, in {name}', f"    {code}") for f, n, name, code in frames]
    return list(itertools.chain(*lines))


def traceback(error, *frames):
    return ["Traceback (most recent call last):", *stack(*frames), *error.split("\n")]


def fault(error="KeyError: 'label'"):
    """Uncaught, at model.py:7."""
    return traceback(error, TOP, LOOP, MODEL)


def echo(error=PEER_GONE):
    return traceback(error, TOP, LOOP, SYNC, C10D)


def caught(error="TimeoutError: timed out", intro="ERROR could not upload"):
    """Handled, at upload.py:3."""
    return [intro, *traceback(error, UPLOAD)]


def prefixed(prefix, lines):
    return [prefix + line for line in lines]


def on(rank, lines):
    return prefixed(f"[rank{rank}]: ", lines)


def steps(first=0, count=5, loss="1.5"):
    return [f"step {step} loss {loss} lr 0.001" for step in range(first, first + count)]


def hello(size, ranks=None):
    return [f"rank {rank} of {size} ready" for rank in ranks or range(size)]


def shuffled(random, *outputs):
    """The lines of `outputs` mixed, with each one's kept in order."""
    turns = [number for number, lines in enumerate(outputs) for _ in lines]
    random.shuffle(turns)
    remaining = list(map(iter, outputs))
    return [next(remaining[number]) for number in turns]


def watchdog(rank, number=77, operation="ALLREDUCE"):
    lead = f"[rank{rank}]:[E304 02:21:41.42036 ProcessGroupNCCL.cpp:629]"
    timeout = (
        f"[Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, "
        f"OpType={operation}, Timeout(ms)=600000) ran for 600029 milliseconds before timing out."
    )
    return [
        f"{lead} {timeout}",
        f"{lead} [PG ID 0 Rank {rank}] Process group watchdog thread terminated with exception: "
        + timeout,
        "terminate called after throwing an instance of 'c10::DistBackendError'",
        f"  what():  [PG ID 0 Rank {rank}] Process group watchdog thread terminated with "
        f"exception: {timeout}",
    ]


def torchrun_saw(code, local_rank, ended=(), time="02:22:00", agent=500):
    """The agent's own lines. The pid of a worker is the agent's, plus one, plus its local rank."""
    lead = f"0304 {time}.211000 {agent} torch/distributed/elastic/multiprocessing/api.py:897]"
    return [
        *(f"W{lead} Sending process {agent + 1 + n} closing signal SIGTERM" for n in ended),
        f"E{lead} failed (exitcode: {code}) local_rank: {local_rank} "
        f"(pid: {agent + 1 + local_rank}) of binary: /env/bin/python",
    ]


def torchrun_gave_up(code, local_rank, ended=(), first_rank=0, time="02:22:00", agent=500):
    def entry(number, local, code):
        return [
            f"[{number}]:",
            f"  time      : 2026-03-04_{time}",
            f"  host      : gpu-{agent}",
            f"  rank      : {first_rank + local} (local_rank: {local})",
            f"  exitcode  : {code} (pid: {agent + 1 + local})",
            "  error_file: <N/A>",
            "  traceback : To enable traceback see: the documentation",
        ]

    return [
        *torchrun_saw(code, local_rank, ended, time, agent),
        *traceback(
            "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ",
            ("/env/bin/torchrun", 8, "<module>", "sys.exit(main())"),
            (f"{SITE}/torch/distributed/launcher/api.py", 269, "launch_agent", "raise Child("),
        ),
        "=" * 60,
        "train.py FAILED",
        "-" * 60,
        "Failures:",
        *itertools.chain(*(entry(n + 1, local, -15) for n, local in enumerate(ended))),
        "-" * 60,
        "Root Cause (first observed failure):",
        *entry(0, local_rank, code),
        "=" * 60,
    ]


def slurm_cancelled(reason, time="02:30:00"):
    due = f"DUE TO {reason} " if reason else ""
    return [f"slurmstepd: error: *** JOB 7 ON gpu-1 CANCELLED AT 2026-03-04T{time} {due}***"]


def read(folder, *parts, running=False, **files):
    """The report of one log made of `parts`, or of a folder with a log for each of `files`."""
    for name, lines in (files or {"job": itertools.chain(*parts)}).items():
        path = folder / (name if "." in name else f"{name}.log")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return errdiag.read_logs(folder if files else path, running=running)


def gist(report):
    """A line for each finding: `root KeyError model.py:7 2`, `error peer-failure 0,1`."""
    lines = []
    for finding in report.findings:
        where = (
            finding.locations
            and f"{Path(finding.locations[0].file).name}:{finding.locations[0].line}"
        )
        words = (
            "root" if finding.root_cause else finding.severity,
            finding.exception_type or finding.rule,
            where,
            ",".join(map(str, finding.ranks or ())),
        )
        lines.append(" ".join(filter(None, words)))
    return lines
