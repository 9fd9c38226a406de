"""A tiny data-parallel job that fails as --fault says, on --rank at --step."""

import argparse
import ctypes
import datetime
import json
import logging
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record

BATCH = 4
log = logging.getLogger("train")


class Captions(torch.utils.data.Dataset):
    def __init__(self, fault, bad_index):
        self.fault, self.bad_index = fault, bad_index

    def __len__(self):
        return 10 * BATCH

    def __getitem__(self, index):
        fault = self.fault if index == self.bad_index else None
        if fault == "worker-segfault":
            ctypes.string_at(0)
        row = json.loads('{"label": 1, "text": "a ca' if fault == "bad-record" else '{"label": 1}')
        return torch.full([8], torch.nan if fault == "nan" else index / 40), row["label"]


def post_metrics(step):
    try:
        raise ConnectionRefusedError(111, "Connection refused")
    except OSError:
        log.exception("could not post the metrics of step %d", step)


def misbehave(fault, model):
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "stall":
        time.sleep(600)
    elif fault == "segfault":
        ctypes.string_at(0)
    elif fault == "exit":
        os._exit(3)
    elif fault == "shape":
        model(torch.ones(BATCH, 7))
    elif fault == "disk-full":
        with open("/dev/full", "wb", buffering=0) as file:
            file.write(b"weights")
    elif fault == "once" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        torch.empty(1 << 46)


def join_group(rank, options):
    """Each attempt meets in a file of its own, so that a restart finds no stale addresses."""
    attempt = os.getenv("TORCHELASTIC_RESTART_COUNT", "0")
    size = int(os.getenv("WORLD_SIZE", options.spawn))
    store = dist.FileStore(f"{options.store}.{attempt}", size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    log.info("rank %d of %d is up", rank, size)
    return dist.new_group(timeout=datetime.timedelta(seconds=options.timeout))


def train(rank, options):
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    torch.manual_seed(0)
    fault = options.fault if rank == options.rank else None
    model = torch.nn.Linear(8, 2)
    group = join_group(rank, options)
    dataset = Captions(fault, options.step * BATCH)
    loader = torch.utils.data.DataLoader(dataset, BATCH, num_workers=options.workers)
    for step, (features, labels) in enumerate(loader):
        if step == options.step:
            misbehave(fault, model)
        loss = torch.nn.functional.cross_entropy(model(features), labels)
        loss.backward()
        for weight in model.parameters():
            dist.all_reduce(weight.grad, group=group)
            weight.data -= 0.05 * weight.grad
            weight.grad = None
        if rank == 0:
            log.info("step %d loss %.4f best_loss=inf error_rate=0.25", step, loss.item())
            if step == 1 and options.flaky_metrics:
                post_metrics(step)
    dist.destroy_process_group()
    if rank == 0:
        log.info("training finished")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault")
    parser.add_argument("--rank", type=int, default=1)
    parser.add_argument("--step", type=int, default=5)
    parser.add_argument("--store", default="store", help="the file in which the ranks meet")
    parser.add_argument("--timeout", type=float, default=120)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--spawn", type=int, default=0, help="start this many ranks by mp.spawn")
    parser.add_argument("--flaky-metrics", action="store_true")
    parser.add_argument("--record", action="store_true", help="write torchrun's error file")
    options = parser.parse_args()
    if options.spawn:
        torch.multiprocessing.spawn(train, (options,), options.spawn)
        sys.exit()
    (record(train) if options.record else train)(int(os.environ["RANK"]), options)
