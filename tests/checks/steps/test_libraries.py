"""A model inside a library's objects: the step that made a NaN is blamed, and no other."""

import importlib.util

import pytest

TORCH = """
import torch
from torch import nn
torch.manual_seed(0)
dataset = [{"x": torch.rand(4, 3), "weight": torch.ones(4)} for _ in range(6)]
dataset[3]["weight"][1] = 0
def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
def loss_of(model, batch):
    return ((model(batch["x"])[:, 0] ** 2 + 1) * batch["weight"]).sqrt().mean()  # born
"""

TRAINER = """
from transformers import Trainer, TrainingArguments
class Mine(Trainer):
    def compute_loss(self, model, inputs, **options):
        return loss_of(model, inputs)
trainer = Mine(network(), TrainingArguments("out", use_cpu=True, report_to="none"))
trainer.create_optimizer_and_scheduler(10)
trainer.current_gradient_accumulation_steps = 1
def train_step(batch):
    loss = trainer.training_step(trainer.model, batch)
    trainer.optimizer.step()
    trainer.lr_scheduler.step()
    trainer.optimizer.zero_grad()
    return loss
"""

ACCELERATOR = """
from accelerate import Accelerator
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = network()
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
def train_step(batch):
    with accelerator.accumulate(model):
        loss = loss_of(model, batch)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    return loss
"""

FABRIC = """
import lightning
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()
    def training_step(self, batch):
        return loss_of(self.network, batch)
fabric = lightning.Fabric(accelerator="cpu")
module = Module()
module, optimizer = fabric.setup(module, torch.optim.Adam(module.parameters()))
def train_step(batch):
    loss = module.training_step(batch)
    optimizer.zero_grad()
    fabric.backward(loss)
    optimizer.step()
    return loss
"""

LIGHTNING_TRAINER = """
import lightning, warnings
warnings.simplefilter("ignore")
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()
    def training_step(self, batch):
        self.log("loss", loss := loss_of(self.network, batch))
        return loss
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
module = Module()
trainer = lightning.Trainer(
    accelerator="cpu", logger=False, enable_checkpointing=False, max_epochs=0
)
def train_step(batch):
    trainer.fit_loop.max_epochs += 1
    trainer.fit(module, torch.utils.data.DataLoader([batch], batch_size=None))
    return trainer.callback_metrics["loss"]
"""

SHARDED = """
import os
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
store = torch.distributed.HashStore()
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
model, mesh = network(), init_device_mesh("cpu", (1,))
for part in (model[0], model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.Adam(model.parameters())
def train_step(batch):
    loss = loss_of(model, batch)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss
"""

KERAS = """
import os
os.environ.update(KERAS_BACKEND="BACKEND", KERAS_HOME=".")
import keras, numpy as np
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
dataset = [(rng.random((4, 3), np.float32), np.ones((4, 1), np.float32)) for _ in range(6)]
dataset[3][1][1] = 0
def loss_of(weight, out):
    return keras.ops.sqrt((out**2 + 1) * weight)  # born
layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)]
model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1)])
model.compile(loss=loss_of, optimizer="adam")
def train_step(batch):
    return model.train_on_batch(*batch, return_dict=True)
"""

SCRIPTS = {
    "Trainer": ("accelerate", TORCH + TRAINER),
    "Accelerator": ("accelerate", TORCH + ACCELERATOR),
    "Fabric": ("lightning", TORCH + FABRIC),
    "Lightning": ("lightning", TORCH + LIGHTNING_TRAINER),
    "FSDP, which frees the memory of tensors": ("torch", TORCH + SHARDED),
    "Keras on JAX": ("keras", KERAS.replace('BACKEND", ', 'jax", ')),
    "Keras on torch": ("keras", KERAS.replace('BACKEND", ', 'torch", ')),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_one_step_is_blamed_and_the_next_are_healthy(errdiag, name):
    needed, source = SCRIPTS[name]
    if not importlib.util.find_spec(needed):
        pytest.skip(f"needs {needed}")
    errdiag.write("train.py", source)
    report = errdiag.report("scan", "train.py", exit=1)
    [finding] = report["findings"]
    assert (finding["indices"], finding["phase"]) == ([3], "backward"), finding
    assert finding["locations"][0]["source"].endswith("# born"), finding
    assert (report["not_checked"], report["notes"]) == ([], [])
