"""What only a real GPU shows. Each test runs the command, whose workers alone use the device."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

ON_THE_GPU = {"JAX_PLATFORMS": "cuda"}
BAD_STEP = 3

TORCH = """
import torch
from torch import nn
from torch.nn import functional
torch.manual_seed(0)
dataset = [{"ids": torch.randint(50, (16,)), "label": torch.randint(4, (16,)),
            "y": torch.rand(16) + 0.5, "weight": torch.ones(16)} for _ in range(8)]
model = nn.Sequential(nn.Embedding(50, 512), nn.Linear(512, 512), nn.Linear(512, 4)).cuda()
make_optimizer = lambda: torch.optim.AdamW(model.parameters(), 1e-3)
precision, scaling, wrap = None, False, lambda function: function
SETUP
optimizer = make_optimizer()
scaler = torch.amp.GradScaler("cuda", init_scale=2.0**20, enabled=scaling)
@wrap
def loss_of(batch):
    with torch.autocast("cuda", precision, enabled=precision is not None):
        hidden = model[0](batch["ids"])  # ids
        out = model[2](model[1](hidden)).float()
    loss = functional.cross_entropy(out, batch["label"])  # label
    target = batch["y"].log()  # y
    size = ((out.square().sum(-1) + 1) * batch["weight"]).sqrt()  # weight
    return loss + (out[:, 0] - target).square().mean() + size.mean()
def train_step(batch):
    loss = loss_of({key: value.cuda() for key, value in batch.items()})
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    return {"loss": loss.detach(), "grad_norm": norm}
"""
TORCH_SETUPS = {
    "foreach": "",
    "fused": "make_optimizer = lambda: torch.optim.AdamW(model.parameters(), 1e-3, fused=True)",
    "autocast": "precision = torch.bfloat16",
    "bfloat16": "model.bfloat16()",
    "scaler": "precision, scaling = torch.float16, True",
    "fused scaler": "precision, scaling = torch.float16, True\n"
    "make_optimizer = lambda: torch.optim.AdamW(model.parameters(), 1e-3, fused=True)",
    "compiled": "wrap = torch.compile",
    "graphs": "wrap = torch.compile(mode='reduce-overhead')",
}

JAX = """
import functools
import jax, jax.numpy as jnp, numpy as np, optax
assert jax.default_backend() == "gpu"
rng = np.random.default_rng(0)
dataset = [{"ids": rng.integers(0, 50, 16), "y": rng.uniform(0.5, 1.5, 16), "weight": np.ones(16)}
           for _ in range(8)]
optimizer, dtype = optax.adamw(1e-3), jnp.float32
SETUP
def init_state():
    params = {"table": jax.random.normal(jax.random.key(0), (50, 4096), dtype),
              "head": jax.random.normal(jax.random.key(1), (4096, 4), dtype) / 64}
    return params, optimizer.init(params)
def loss_of(params, batch):
    hidden = params["table"][batch["ids"]]  # ids
    out = (hidden @ params["head"]).astype(jnp.float32)
    target = jnp.log(batch["y"])  # y
    size = jnp.sqrt(((out**2).sum(-1) + 1) * batch["weight"])  # weight
    return ((out[:, 0] - target) ** 2).mean() + size.mean()
@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, batch):
    loss, grads = jax.value_and_grad(loss_of)(state[0], batch)
    updates, moments = optimizer.update(grads, state[1], state[0])
    return (optax.apply_updates(state[0], updates), moments), loss
"""


def scan(errdiag, source, *setup, exit):
    errdiag.write("train.py", source.replace("SETUP", "\n".join(setup)))
    return errdiag.report("scan", "train.py", exit=exit, env=ON_THE_GPU)


def planted(key, value):
    return f"dataset[{BAD_STEP}][{key!r}][5] = {value}"


def losses(report):
    curve = report["details"]["steps"]["curve"]
    return [point["loss"] for point in curve if not point["failed"]]


def only_error(report, key=None):
    [finding] = [found for found in report["findings"] if found["severity"] == "error"]
    assert (finding["indices"], report["complete"]) == ([BAD_STEP], True), finding
    if key:
        assert finding["locations"][0]["source"].endswith(f"# {key}"), finding
    return finding


def assert_as_if_left_out(errdiag, source, setup, key, phase):
    report = scan(errdiag, source, setup, planted(key, 0), exit=1)
    finding = only_error(report, key)
    assert (finding["rule"], finding["phase"]) == ("non-finite", phase)
    healthy = scan(errdiag, source, setup, f"del dataset[{BAD_STEP}]", exit=0)
    assert (healthy["findings"], healthy["not_checked"]) == ([], [])
    assert losses(report) == pytest.approx(losses(healthy), rel=1e-3)


@pytest.mark.parametrize("setup", TORCH_SETUPS)
def test_torch_forward(errdiag, setup):
    assert_as_if_left_out(errdiag, TORCH, TORCH_SETUPS[setup], "y", "forward")


@pytest.mark.parametrize("setup", [name for name in TORCH_SETUPS if "scaler" not in name])
def test_torch_backward(errdiag, setup):
    assert_as_if_left_out(errdiag, TORCH, TORCH_SETUPS[setup], "weight", "backward")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("key", "phase"), [("y", "forward"), ("weight", "backward")])
def test_jax(errdiag, dtype, key, phase):
    assert_as_if_left_out(errdiag, JAX, f"dtype = jnp.{dtype}", key, phase)


def test_an_index_that_jax_clamps(errdiag):
    finding = only_error(scan(errdiag, JAX, planted("ids", 50), exit=1), "ids")
    assert finding["rule"] == "out-of-bounds"


@pytest.mark.parametrize(
    ("source", "in_use"),
    [
        (TORCH, "torch.cuda.memory_allocated()"),
        (JAX, "sum(array.nbytes for array in jax.live_arrays())"),
    ],
    ids=["torch", "jax"],
)
def test_no_copy_of_the_state_stays_on_the_device(errdiag, source, in_use):
    measured = f"""
        class Measured(list):
            def __getitem__(self, index):
                print({in_use}, file=open("in_use", "a"))
                return super().__getitem__(index)
        dataset = Measured(dataset)
    """
    only_error(scan(errdiag, source, planted("y", 0), textwrap.dedent(measured), exit=1), "y")
    in_use = list(map(int, (errdiag.folder / "in_use").read_text().split()))
    assert max(in_use) < in_use[-7] + 100_000, in_use  # a weight is eight times that


@pytest.mark.parametrize("setup", ["foreach", "compiled"])
@pytest.mark.parametrize("key", ["ids", "label"])
def test_a_device_side_assert(errdiag, key, setup):
    report = scan(errdiag, TORCH, TORCH_SETUPS[setup], planted(key, 50), exit=1)
    finding = only_error(report, key)
    assert "device-side assert" in finding["message"] and finding["context"]["assertion"]
    assert len(losses(report)) == 7


def test_torch_out_of_memory(errdiag):
    greedy = """
        def wrap(function):
            def greedy(batch):
                torch.empty(int(batch["y"].max()) << 20, device="cuda")  # memory
                return function(batch)
            return greedy
    """
    report = scan(errdiag, TORCH, planted("y", 1 << 20), textwrap.dedent(greedy), exit=1)
    assert only_error(report, "memory")["category"] == "out_of_memory"
    assert len(losses(report)) == 7 and not report["notes"]


def test_jax_out_of_memory(errdiag):
    source = f"""
        import jax.numpy as jnp
        dataset = [1 << 20 if index == {BAD_STEP} else 8 for index in range(8)]
        def init_state():
            return jnp.ones(3)
        def train_step(state, size):
            return state, jnp.ones((size, size >> 2)).sum()  # memory
    """
    assert only_error(scan(errdiag, source, exit=1), "memory")["category"] == "out_of_memory"


@pytest.mark.parametrize(
    "sample",
    [
        "import torch; return torch.tensor([1.0, value], device='cuda')",
        "import torch; return torch.tensor([1.0, value], device='cuda').bfloat16()",
        "import jax; assert jax.default_backend() == 'gpu'; return jax.numpy.array([1.0, value])",
    ],
    ids=["torch", "bfloat16", "jax"],
)
def test_samples_on_the_device_in_several_workers(errdiag, sample):
    source = f"""
        import os, time
        class Samples:
            def __len__(self):
                return 400
            def __getitem__(self, index):
                time.sleep(0.1)
                open(f"worker-{{os.getpid()}}", "w").close()
                value = float("nan") if index == {BAD_STEP} else 0.0
                {sample}
        dataset = Samples()
    """
    errdiag.write("data.py", source)
    report = errdiag.report("scan", "data.py", "--workers", "4", exit=1, env=ON_THE_GPU)
    assert only_error(report)["rule"] == "non-finite"
    assert len(list(errdiag.folder.glob("worker-*"))) == 4


def run_job(errdiag, source, *launcher):
    errdiag.write("job.py", source)
    sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "NCCL_SOCKET_IFNAME": "lo"}
    with open(errdiag.folder / "job.log", "w") as log:
        return subprocess.run(
            [sys.executable, *launcher, "job.py"],
            cwd=errdiag.folder,
            env={**os.environ, **ON_THE_GPU, **sharing},
            stdout=log,
            stderr=log,
            timeout=200,
        ).returncode


def test_a_save_of_tensors_on_the_device(errdiag):
    source = """
        import torch
        weights = torch.nn.Linear(8, 8).cuda().bfloat16().state_dict()
        torch.save(weights, "good.pt")
        weights["bias"][2] = torch.nan
        torch.save(weights, "bad.pt")
    """
    assert run_job(errdiag, source) == 0
    errdiag.report("check-ckpt", "good.pt", "--deep", exit=0)
    [finding] = errdiag.report("check-ckpt", "bad.pt", "--deep", exit=1)["findings"]
    assert (finding["rule"], finding["tensor"]) == ("non-finite", "bias")


def root_cause(errdiag):
    findings = errdiag.report("logs", "job.log", exit=1)["findings"]
    [cause] = [finding for finding in findings if finding.get("root_cause")]
    return cause


@pytest.mark.parametrize(
    ("source", "category", "words"),
    [
        (
            "import torch\nprint(torch.ones(4).cuda()[torch.tensor([9]).cuda()])",
            "compute",
            "assert",
        ),
        ("import torch\ntorch.empty(1 << 40, device='cuda')", "out_of_memory", "CUDA out of"),
        ("import jax\nprint(jax.numpy.ones((1 << 20, 1 << 18)))", "out_of_memory", "RESOURCE_EX"),
    ],
    ids=["assert", "torch memory", "jax memory"],
)
def test_the_log_of_a_job_that_died_on_the_device(errdiag, source, category, words):
    assert run_job(errdiag, source) != 0
    cause = root_cause(errdiag)
    assert (cause["category"], cause["locations"][0]["line"]) == (category, 2), cause
    assert words in cause["message"]


def test_the_log_of_two_ranks_on_one_device(errdiag):
    source = """
        import torch
        torch.distributed.init_process_group("nccl")
        torch.distributed.all_reduce(torch.ones(1, device="cuda:0"))
    """
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1".split()  # noqa: SIM905
    assert run_job(errdiag, source, *torchrun) != 0
    cause = root_cause(errdiag)
    assert "Duplicate GPU" in cause["message"] and cause["locations"][0]["line"] == 3, cause
    assert "GPU" in cause["hint"], cause
