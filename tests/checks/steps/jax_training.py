"""A train step around a loss function of three weights and a batch."""

import jax
import jax.numpy as jnp
import optax


def training(loss_fn, tx=None, wrap=jax.jit, has_aux=False):
    """The step and its init function."""
    tx = tx or optax.sgd(0.01)

    def init():
        weights = jnp.array([0.1, 0.2, 0.3])
        return weights, tx.init(weights)

    def step(state, batch):
        weights, optimizer = state
        value, grads = jax.value_and_grad(loss_fn, has_aux=has_aux)(weights, batch)
        updates, optimizer = tx.update(grads, optimizer, weights)
        metrics = {"loss": value[0], **value[1]} if has_aux else value
        return (optax.apply_updates(weights, updates), optimizer), metrics

    return wrap(step), init


def as_written(step):
    return step


def donating(step):
    return jax.jit(step, donate_argnums=(0, 1))
