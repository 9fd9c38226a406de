"""One process of a jax.distributed job: train_jax.py PORT PROCESS COUNT FAULT."""

import os
import signal
import sys

import jax
import numpy as np
from jax.experimental import multihost_utils

port, process, count = map(int, sys.argv[1:4])
fault = sys.argv[4] if process == count - 1 else None
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address,
    count,
    process,
    coordinator_bind_address=address,
    cluster_detection_method="deactivate",
    heartbeat_timeout_seconds=10,
    shutdown_timeout_seconds=10,
)
print(f"process {process} of {count} is up")
vocabulary = {"cat": 0, "dog": 1}
for step in range(8):
    if step == 4 and fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    token = vocabulary["emu" if step == 4 and fault == "unknown-word" else "cat"]
    losses = multihost_utils.process_allgather(np.float32(token + 1 / (step + 1)))
    print(f"step {step} loss {losses.mean():.4f}")
print("training finished")
