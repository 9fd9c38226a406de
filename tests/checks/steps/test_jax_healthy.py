"""Steps that make or hold non-finite values on purpose."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checks.steps.jax_training import as_written, training
from checks.steps.stepping import batches, scan
from flax.training.dynamic_scale import DynamicScale


def plain(w, b):
    return jnp.mean((b["x"] @ w - b["y"]) ** 2)


def masked_before_and_after(w, b):
    valid = b["y"] > 0
    rate = (b["x"] @ w) / jnp.where(valid, b["y"], 1)
    return jnp.where(valid, rate + jnp.where(valid, jnp.log(b["y"]), 0), 0).sum()


def saturating(w, b):
    return (jnp.tanh(1 / b["y"]) * jnp.exp(jnp.log(b["y"])) * w.sum()).sum()


def in_the_branch_not_taken(w, b):
    return w.sum() * jax.lax.cond(b["y"].min() > 0, jnp.log, jnp.sin, b["y"]).sum()


@pytest.mark.parametrize("wrap", [jax.jit, as_written])
@pytest.mark.parametrize("loss", [masked_before_and_after, saturating, in_the_branch_not_taken])
def test_a_value_that_reaches_no_result_is_not_even_replayed(loss, wrap):
    scanned = scan(*training(loss, wrap=wrap), batches(y=0))
    scanned.assert_healthy()
    assert scanned.watchdog.investigations == []


def test_gradients_that_the_optimizer_cleans():
    def loss(w, b):
        return jnp.sqrt(b["y"] * w.sum()).sum()

    tx = optax.chain(optax.zero_nans(), optax.sgd(0.001))
    scan(*training(loss, tx), batches(y=0)).assert_healthy()


def test_the_norm_of_a_gradient_that_loss_scaling_skips():
    def loss(w, x):
        return ((x.astype(jnp.float16) @ w.astype(jnp.float16)).astype(jnp.float32) ** 2).mean()

    @jax.jit
    def step(state, batch):
        weights, scale = state
        scale, finite, value, grads = scale.value_and_grad(loss)(weights, batch["x"])
        weights = jnp.where(finite, weights - 0.01 * grads, weights)
        return (weights, scale), {"loss": value, "grad_norm": jnp.linalg.norm(grads)}

    scanned = scan(step, lambda: (jnp.ones(3), DynamicScale()), batches(8))
    scanned.assert_healthy()
    assert scanned.losses[-1] < scanned.losses[0]


def test_a_best_loss_that_is_reported_and_set_back_to_infinity():
    @jax.jit
    def step(state, batch):
        loss = batch["y"].mean()
        best = jnp.where(state["count"] % 2, jnp.inf, jnp.minimum(state["best"], loss))
        return {"best": best, "count": state["count"] + 1}, {"loss": loss, "was": state["best"]}

    scanned = scan(step, lambda: {"best": jnp.float32(jnp.inf), "count": 0}, batches(6))
    scanned.assert_healthy()
    assert len(scanned.watchdog.investigations) == 2


def test_masked_logits_among_the_metrics():
    def loss(w, b):
        logits = b["x"] * w + jnp.where(b["ids"][:, None] == jnp.arange(3), -jnp.inf, 0)
        return jax.nn.logsumexp(logits), {"logits": logits}

    scanned = scan(*training(loss, has_aux=True), batches())
    scanned.assert_healthy()
    assert scanned.caveats == ["Infinities in logits: the step puts constant ones there."]


def test_a_history_that_starts_as_nan():
    def step(history, batch):
        return jnp.roll(history, 1).at[0].set(batch["y"].mean()), batch["y"].mean()

    scan(jax.jit(step), lambda: jnp.full(5, jnp.nan), batches()).assert_healthy()


def test_a_batch_with_gaps_that_the_step_fills():
    def loss(w, b):
        return plain(w, {**b, "y": jnp.nan_to_num(b["y"])})

    scan(*training(loss), batches(y=np.nan)).assert_healthy()


def test_the_losses_are_those_of_a_plain_loop():
    step, init = training(plain, optax.adam(0.1))
    state, expected = init(), []
    for batch in batches(5):
        state, loss = step(state, batch)
        expected.append(float(loss))
    assert scan(step, init, batches(5)).losses == expected
