"""Runs the jobs on loopback and saves their logs: capture.py FOLDER [NAME...]."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

JOBS = Path(__file__).resolve().parent
ENVIRONMENT = {
    **os.environ,
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "JAX_PLATFORMS": "cpu",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, job_flags, launcher_flags=""):
    launcher = f"-m torch.distributed.run --nproc-per-node {ranks} {launcher_flags}"
    address = f"--master-addr 127.0.0.1 --master-port {free_port()}"
    return [*launcher.split(), *address.split(), JOBS / "train.py", *job_flags.split()]


def spawn(ranks, job_flags):
    return [JOBS / "train.py", "--spawn", ranks, *job_flags.split()]


def jax_processes(count, fault):
    port = free_port()
    return {
        f"process_{n}.log": [JOBS / "train_jax.py", port, n, count, fault] for n in range(count)
    }


#: One command writes one log; a dict of them, run together, writes a folder of logs.
SAMPLES = {
    "bad-record.log": lambda: torchrun(
        3, "--fault bad-record --rank 2 --workers 1 --flaky-metrics"
    ),
    "killed-rank.log": lambda: torchrun(3, "--fault killed --rank 1"),
    "silent-rank.log": lambda: torchrun(
        4, "--fault stall --rank 2 --timeout 8", "--monitor-interval 4"
    ),
    "disk-full.log": lambda: torchrun(2, "--fault disk-full --rank 0 --record", "--tee 3"),
    "spawn-segfault.log": lambda: spawn(2, "--fault worker-segfault --workers 1"),
    "nan-loss.log": lambda: spawn(2, "--fault nan"),
    "restarted.log": lambda: torchrun(2, "--fault once --flaky-metrics", "--max-restarts 1"),
    "jax-unknown-word": lambda: jax_processes(2, "unknown-word"),
}


def capture(commands, target):
    """Run `commands` in a scratch folder, and write what they print to `target`."""
    if isinstance(commands, dict):
        target.mkdir(exist_ok=True)
        logs = {target / name: command for name, command in commands.items()}
    else:
        logs = {target: commands}
    scratch = tempfile.mkdtemp()
    processes = []
    try:
        for path, command in logs.items():
            with path.open("wb") as log:
                arguments = [sys.executable, *map(str, command)]
                environment = {**ENVIRONMENT, "TMPDIR": scratch}
                processes.append(
                    subprocess.Popen(
                        arguments, cwd=scratch, env=environment, stdout=log, stderr=log
                    )
                )
        for process in processes:
            process.wait(timeout=280)
    finally:
        for process in processes:
            process.terminate()
        shutil.rmtree(scratch, ignore_errors=True)
    for path in logs:
        path.write_bytes(neutral(path.read_bytes(), scratch))


def neutral(log, scratch):
    for ours, theirs in (
        (JOBS, "/home/user/job"),
        (scratch, "/tmp"),
        (sys.prefix, "/home/user/venv"),
        (sysconfig.get_path("stdlib"), "/usr/lib/python{}.{}".format(*sys.version_info)),
        (f"host      : {socket.getfqdn()}", "host      : node-1"),
    ):
        log = log.replace(str(ours).encode(), theirs.encode())
    return log


if __name__ == "__main__":
    for name in sys.argv[2:] or SAMPLES:
        capture(SAMPLES[name](), Path(sys.argv[1]) / name)
