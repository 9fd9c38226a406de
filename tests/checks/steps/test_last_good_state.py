"""After a failure the scan goes on exactly as if the bad batch had not been there."""

import dataclasses
import functools
import gc
import random
from collections import OrderedDict, defaultdict, deque, namedtuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from checks.steps.jax_training import training
from checks.steps.stepping import batches, scan
from flax import nnx
from flax.training.train_state import TrainState

from errdiag._checks.steps.rollback import large_arrays, timeline
from errdiag._checks.steps.rollback.snapshot import Snapshot
from errdiag._values.objects import Walk, leaves_of


@pytest.fixture(params=["a copy before each step", "one copy, and the batches since"])
def copying(request, monkeypatch):
    if "since" in request.param:
        monkeypatch.setattr(timeline, "COPY_EVERY_STEP_BELOW", 0)
        monkeypatch.setattr(timeline, "_STEP_TIME_PER_COPY_TIME", float("inf"))


def log_error(out, batch):
    return jnp.mean((out - jnp.log(batch["y"])) ** 2)  # born


def donated():
    donate = functools.partial(jax.jit, donate_argnums=0)
    return training(lambda w, b: log_error(b["x"] @ w, b), optax.adam(0.1), donate)


def linen():
    def init():
        model = nn.Dense(1)
        params = {"params": {"kernel": jnp.full((3, 1), 0.1), "bias": jnp.zeros(1)}}
        state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.1))
        return state, jax.random.key(0)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(both, batch):
        state, (key, noise) = both[0], jax.random.split(both[1])
        x = batch["x"] + jax.random.normal(noise)
        loss, grads = jax.value_and_grad(lambda p: log_error(state.apply_fn(p, x)[:, 0], batch))(
            state.params
        )
        return (state.apply_gradients(grads=grads), key), loss

    return step, init


def nnx_at_module_level():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 1, rngs=rngs), nnx.Dropout(0.2, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def update(model, optimizer, batch):
        loss, grads = nnx.value_and_grad(lambda m: log_error(m(batch["x"])[:, 0], batch))(model)
        optimizer.update(model, grads)
        return loss

    return lambda batch: update(model, optimizer, batch), None


def rebound_variables():
    update, init = donated()
    state = init()

    def step(batch):
        nonlocal state
        state, loss = update(state, batch)
        return loss

    return step, None


def a_bound_method():
    class Trainer:
        def __init__(self):
            self.model = torch.nn.Linear(3, 1)
            torch.nn.init.constant_(self.model.weight, 0.1)
            torch.nn.init.zeros_(self.model.bias)
            self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)

        def step(self, batch):
            out = self.model(torch.as_tensor(batch.pop("x")))[:, 0]
            loss = (out - torch.as_tensor(batch["y"]).log()).square().mean()  # born
            loss.backward()  # never zeroed, so the gradients are state too
            self.optimizer.step()
            self.scheduler.step()
            return loss

    return Trainer().step, None


def numpy_in_place():
    weights, bias, plain = np.full(3, 0.1), 0.0, {"offset": 0.0}

    def step(batch):
        nonlocal bias
        error = batch["x"] @ weights + bias + plain["offset"] - np.log(batch["y"])  # born
        bias -= 0.1 * error.mean()
        plain["offset"] -= 0.1 * float(error.mean())
        weights[:] -= 0.1 * error @ batch["x"]
        return (error**2).mean()

    return step, None


@pytest.mark.usefixtures("copying")
@pytest.mark.parametrize(
    "make", [donated, linen, nnx_at_module_level, rebound_variables, a_bound_method, numpy_in_place]
)
def test_the_losses_are_those_of_a_run_without_the_bad_batch(make):
    def data():
        made = batches(6, y=0)
        return [made[0], made[2], made[3], made[1], *made[4:]]

    scanned = scan(*make(), data())
    scanned.assert_born("forward", at=3)
    without = scan(*make(), [batch for batch in data() if batch["y"].all()])
    assert scanned.losses == without.losses


@pytest.mark.usefixtures("copying")
def test_an_exception_after_a_donation_and_a_loader_that_reuses_its_buffer():
    update, init = donated()

    def step(state, batch):
        state, loss = update(state, batch)
        if batch["ids"][1] == 9:
            raise KeyError("late")
        return state, loss

    def loader(data):
        buffers = batches()[0]
        for batch in data:
            for key, value in batch.items():
                buffers[key][...] = value
            yield buffers

    data = batches(5, ids=9)[::-1]
    scanned = scan(step, init, loader(data))
    assert scanned.only_failure(3).exception_type == "KeyError"
    assert scanned.losses == scan(step, init, data[:3] + data[4:]).losses


@pytest.mark.usefixtures("copying")
def test_counters_and_generators_go_on_but_a_replay_sees_them_as_they_were():
    count, drawn, generator, weights = 0, [], np.random.default_rng(0), np.zeros(1)

    def step(batch):
        nonlocal count
        count += 1
        drawn.append((generator.random(), random.random()))
        weights[0] += 1
        return (torch.ones(1) / (count - 3)).sum()  # born

    random.seed(0)
    scan(step, None, batches(5)).assert_born("forward", at=2)
    random.seed(0)
    expected = [(value, random.random()) for value in np.random.default_rng(0).random(5)]
    assert (count, drawn, weights[0]) == (5, expected, 4)


@pytest.mark.usefixtures("copying")
def test_no_second_copy_stays_on_the_device():
    gc.collect()
    live = []

    def data():
        for batch in batches(5, y=0):
            yield batch
            live.append(sum(array.shape == (7, 5) for array in jax.live_arrays()))

    @jax.jit
    def step(state, batch):
        return {"w": [state["w"][0] / batch["y"].min()]}, 0.0

    assert list(scan(step, lambda: {"w": [jnp.ones((7, 5))]}, data()).failures) == [1]
    assert live == [1] * 5


def test_a_large_array_beside_the_step_is_left_alone_and_named(monkeypatch):
    monkeypatch.setattr(large_arrays, "LARGEST_COPIED", 100)
    table = np.ones(100)
    caveats = scan(lambda batch: table[batch["ids"]].sum(), None, batches()).caveats
    assert caveats[-1].startswith("Changes to table (800 B)")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    inner: object


def test_a_snapshot_rebuilds_every_kind_of_holder():
    def make():
        shared = np.arange(3.0)
        cycle = {"shared": shared}
        cycle["again"] = cycle
        pair = namedtuple("Pair", "left right")(jnp.full(2, 0.5), torch.ones(2).expand(2, 2))
        return [Frozen(pair), OrderedDict(a=shared), defaultdict(list, b=cycle), deque([shared], 2)]

    frozen, ordered, default, queue = Snapshot([make()]).restore({})[0]
    assert frozen.inner.left.weak_type
    assert frozen.inner.right.tolist() == [[1, 1], [1, 1]]
    assert ordered["a"] is default["b"]["again"]["shared"] is queue[0]
    assert (default["new"], queue.maxlen) == ([], 2)


def test_a_snapshot_restores_in_place_what_others_may_refer_to():
    inner = {"w": np.zeros(2)}
    snapshot = Snapshot([[inner]])
    inner["w"] += 1
    inner["added"] = 1
    walk = Walk()
    walk.visit([inner], "")
    [[restored]] = snapshot.restore(walk.holders)
    assert restored is inner
    assert list(inner) == ["w"] and not inner["w"].any()


def test_paths_read_as_the_user_would_write_them():
    state = {"torch": torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))}
    state["nnx"] = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
    assert [leaf.path for leaf in leaves_of(state)] == ["torch.0.weight", "nnx.kernel"]


def test_a_model_that_nnx_has_bound_to_the_step():
    model = nnx.Sequential(nnx.Embed(3, 1, rngs=nnx.Rngs(0)))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def update(model, optimizer, batch):
        loss, grads = nnx.value_and_grad(lambda m: (m(batch["ids"]) ** 2).sum())(model)  # born
        optimizer.update(model, grads)
        return loss

    scanned = scan(nnx.cached_partial(update, model, optimizer), None, batches(ids=3))
    scanned.assert_born("forward", "out-of-bounds")


def test_a_mutable_jax_array():
    total = jax.new_ref(jnp.ones(4))

    @jax.jit
    def step(batch):
        total[...] = total[...] / batch["y"]  # born
        return 1.0

    scan(step, None, batches(y=0)).assert_born("update")
