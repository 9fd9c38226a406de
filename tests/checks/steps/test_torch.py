"""PyTorch steps: the line and the pass to blame, and healthy look-alikes."""

import numpy as np
import pytest
import torch
from checks.steps import stepping
from checks.steps.stepping import scan
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def batches(count=3, **faults):
    made = stepping.batches(count, **faults)
    return [{key: torch.from_numpy(value) for key, value in batch.items()} for batch in made]


def training(loss_fn, optimizer=torch.optim.SGD, **options):
    def init():
        model = nn.Linear(3, 1)
        nn.init.constant_(model.weight, 0.2)
        nn.init.zeros_(model.bias)
        return model, optimizer(model.parameters(), **{"lr": 0.01, **options})

    def step(state, batch):
        model, optimizer = state
        loss = loss_fn(model(batch["x"])[:, 0], batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return state, loss

    return step, init


def squared_error(out, b):
    return functional.mse_loss(out, b["y"])


def log_of_zero(out, b):
    target = torch.log(b["y"])  # born
    return functional.mse_loss(out, target)


def after_a_masked_nan(out, b):
    harmless = torch.log(torch.tensor([-1.0, 1, 1, 1]))
    real = torch.sqrt(b["y"] - 0.1)  # born
    both = torch.cat([harmless[:, None], real[:, None]], 1).t().contiguous().sum(0)
    return (out + both.masked_fill(torch.arange(4) == 0, 0)).sum()


def written_through_a_view(out, b):
    table = torch.empty(2, 4)
    table[0] = torch.log(-b["y"])
    table[1].copy_(torch.ones(4)).div_(b["y"])  # born
    table[0].zero_()
    return (table.view(-1)[4:] * out).sum() + table[0].sum()


def in_half_precision(out, b):
    loud = (1 / (b["y"] + 1e-3)).half()
    scores = loud[:, None] @ loud[None, :]  # born
    return (scores.float().softmax(-1) @ out).sum()


def under_autocast(out, b):
    with torch.autocast("cpu", torch.bfloat16):
        hidden = b["x"] @ b["x"].T
        return (hidden[0] * out / b["y"].bfloat16()).sum()  # born


def a_row_that_is_all_masked(out, b):
    scores = (b["x"] * out[:, None]).masked_fill(b["y"][:, None] == 0, -torch.inf)
    return scores.softmax(-1)[:, 0].sum()  # born


def every_label_ignored(out, b):
    labels = torch.where(b["y"].min() > 0, b["ids"].long(), -100)
    return functional.cross_entropy(b["x"] * out[:, None], labels)  # born


def through_a_python_float(out, b):
    scale = torch.sqrt(b["y"].min() - 0.1).item()  # born
    return (out * scale).sum()


def root_at_zero(out, b):
    return torch.sqrt(out * b["y"]).sum()  # born


def masked_too_late(out, b):
    rate = out / b["y"]  # born
    return torch.where(b["y"] > 0, rate, 0.0).sum()


def arccos_at_one(out, b):
    return torch.acos(1 - out * b["y"] / 4).sum()  # born


def recomputed(out, b):
    def block(v):
        return (v * b["y"]).pow(0.5)  # born

    return checkpoint(block, out, use_reentrant=False).sum()


def in_a_custom_backward(out, b):
    class Same(torch.autograd.Function):
        @staticmethod
        def forward(context, v):
            context.save_for_backward(v)
            return v.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient / context.saved_tensors[0]  # born

    return Same.apply(out * b["y"]).sum()


@pytest.mark.parametrize(
    ("loss", "phase"),
    [
        (log_of_zero, "forward"),
        (after_a_masked_nan, "forward"),
        (written_through_a_view, "forward"),
        (in_half_precision, "forward"),
        (under_autocast, "forward"),
        (a_row_that_is_all_masked, "forward"),
        (every_label_ignored, "forward"),
        (through_a_python_float, "forward"),
        (root_at_zero, "backward"),
        (masked_too_late, "backward"),
        (arccos_at_one, "backward"),
        (recomputed, "backward"),
        (in_a_custom_backward, "backward"),
    ],
)
def test_the_line_and_the_pass(loss, phase):
    scan(*training(loss), batches(y=0)).assert_born(phase)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_through_each_form_of_the_optimizer(options):
    scanned = scan(*training(root_at_zero, torch.optim.AdamW, **options), batches(y=0))
    poisoned = scanned.assert_born("backward").context["poisoned"]
    assert {"state[0].weight", "state[1].state[state[0].weight].exp_avg"} <= set(poisoned)

    arguments = training(lambda out, b: (out * 0).sum(), torch.optim.Adam, eps=0, **options)
    failure = scan(*arguments, batches()[:1]).only_failure(0)
    assert (failure.phase, failure.locations[0].source) == ("update", "optimizer.step()")
    assert failure.context["inside"].startswith("torch/optim/adam.py")


def test_a_value_from_the_batch_is_named_by_its_key():
    failure = scan(*training(squared_error), batches(y=np.nan)).only_failure()
    assert (failure.field, failure.phase) == ("y", "input")


def test_a_batch_that_the_step_converts_and_takes_apart():
    step, init = training(squared_error)

    def outer(state, batch):
        return step(state, {key: torch.as_tensor(batch.pop(key)) for key in list(batch)})

    assert scan(outer, init, stepping.batches(x=np.inf)).only_failure().field == "x"


def test_running_statistics_alone():
    norm = nn.BatchNorm1d(3)

    def step(batch):
        norm(batch["x"])  # born
        return batch["y"].mean()

    failure = scan(step, None, batches(x=3e38)).assert_born("forward")
    assert failure.context["poisoned"] == ["norm.running_var"]
    assert norm.running_var.isfinite().all()


def test_a_gradient_that_was_spoiled_some_steps_before_the_update():
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(count, batch):
        loss = (model(batch["x"])[:, 0] ** 2 * batch["y"]).sqrt().sum()  # born
        loss.backward()
        if count % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
        return count + 1, loss.item()

    failure = scan(step, lambda: 0, batches(7, y=0)).assert_born("backward", at=2)
    assert failure.context["born_in_step"] == 1


def test_dropout_is_replayed_with_the_same_mask():
    def loss(out, b):
        kept = functional.dropout(torch.ones(1), 0.5)
        return (out / kept).sum()  # born

    torch.manual_seed(0)
    dropped = [at for at in range(8) if not functional.dropout(torch.ones(1), 0.5).item()]
    step, init = training(loss)
    state = init()
    torch.manual_seed(0)
    failures = scan(step, lambda: state, batches(8)).failures
    assert list(failures) == dropped != []
    assert all(found.locations[0].source.endswith("# born") for [found] in failures.values())


def test_a_compiled_model_is_replayed_eagerly():
    compiled = torch.compile(log_of_zero, backend="eager")
    scan(*training(compiled), batches(y=0)).assert_born("forward")


def test_a_function_that_torch_compiles_again_and_again():
    def scaled(out, name):
        return out.sum() * len(name)

    compiled = torch.compile(scaled, backend="eager")
    step, init = training(lambda out, b: compiled(out, b["name"]))
    data = [batch | {"name": f"batch {at}"} for at, batch in enumerate(batches(5))]
    failures = scan(step, init, data).failures
    assert list(failures) == [3, 4]
    assert failures[3][0].rule == "recompile"
    assert "name == " in failures[3][0].message


def test_a_scaler_that_skips_overflows_is_healthy_and_hides_no_real_fault():
    model = nn.Linear(3, 1)
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)

    def step(batch):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            out = model(batch["x"])[:, 0]
        loss = (out.float() - batch["y"].log()).square().mean()  # born
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return {"loss": loss.item(), "grad_norm": norm.item()}

    scan(step, None, batches(10)).assert_healthy()
    assert scaler.get_scale() < 2**20
    scan(step, None, batches(y=0)).assert_born("forward")


def test_a_mask_that_is_cached_on_first_use_is_healthy():
    class Attention(nn.Module):
        def forward(self, x):
            if not hasattr(self, "mask"):
                self.mask = torch.full((4, 4), -torch.inf).triu(1)
            return (x @ x.T + self.mask).softmax(-1)[:, 0].sum()

    attention = Attention()
    scan(lambda batch: attention(batch["x"]), None, batches()).assert_healthy()


def test_a_plateau_scheduler_and_a_sparse_gradient_are_healthy():
    def init():
        table = nn.Embedding(3, 2, sparse=True)
        optimizer = torch.optim.SparseAdam(table.parameters())
        return table, optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)

    def step(state, batch):
        table, optimizer, scheduler = state
        optimizer.zero_grad()
        loss = (table(batch["ids"]).sum(-1) / batch["y"]).sum()  # born
        loss.backward()
        optimizer.step()
        scheduler.step(loss.item())
        return state, loss.item()

    scan(step, init, batches()).assert_healthy()
    scan(step, init, batches(y=0)).assert_born("forward")


def test_a_transformer_layer_names_the_library_line():
    layer = nn.TransformerEncoderLayer(3, 1, 4, batch_first=True)

    def step(batch):
        return layer(batch["x"][None]).sum()  # born

    failure = scan(step, None, batches(x=3e38)).assert_born("forward")
    assert failure.context["inside"].startswith("torch/nn/modules/")


def test_a_model_of_the_transformers_library_and_a_batch_with_no_label():
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=10)
    model = transformers.GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 2, 10)

    def step(batch):
        output = model(**batch)  # born
        output.loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        return output

    ids = torch.ones(2, 5).long()
    data = [transformers.BatchEncoding({"input_ids": ids, "labels": ids * n}) for n in (1, -100, 1)]
    failure = scan(step, None, data).assert_born("forward")
    assert failure.context["inside"].startswith("transformers/")
    assert schedule.last_epoch == 2


@pytest.mark.parametrize(
    "convert", [torch.Tensor.tolist, lambda loss: loss.detach().numpy(), lambda loss: -loss.item()]
)
def test_a_loss_that_has_left_torch(convert):
    step, init = training(log_of_zero)

    def outer(state, batch):
        return state, convert(step(state, batch)[1])

    scan(outer, init, batches(y=0)).assert_born("forward")
