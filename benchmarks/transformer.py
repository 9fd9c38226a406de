"""A small decoder in Flax linen with a donating AdamW step, for bench_steps.py.

Its size and its number of steps come from `settings.json` in the working directory. Run as a
script, it is the plain loop; with the argument `checkify`, the same loop under JAX's own checks.
"""

import json
import sys
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

SETTINGS = json.loads(Path("settings.json").read_text())
VOCABULARY, WIDTH, LAYERS = SETTINGS["vocabulary"], SETTINGS["width"], SETTINGS["layers"]
SHAPE = (SETTINGS["steps"], SETTINGS["batch"], SETTINGS["length"] + 1)

tokens = np.random.default_rng(0).integers(0, VOCABULARY, SHAPE, dtype=np.int32)
gains = np.ones(SHAPE[:2], np.float32)
gains[SETTINGS.get("bad_steps", []), 0] = 0
dataset = [{"tokens": t, "gain": g} for t, g in zip(tokens, gains, strict=True)]
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        x = x + nn.MultiHeadDotProductAttention(num_heads=4)(nn.LayerNorm()(x), mask=mask)
        return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, tokens, gain):
        table = self.param("table", nn.initializers.normal(0.02), (VOCABULARY, WIDTH))
        x = table[tokens]  # plain indexing, which the scan has to check in every step
        for _ in range(LAYERS):
            x = Block()(x, nn.make_causal_mask(tokens))
        x = x * gain[:, None, None]
        x = x / (jnp.linalg.norm(x, axis=-1, keepdims=True) + 1e-6)  # no slope if a gain is 0
        return x @ table.T


@jax.jit
def init_state():
    params = Decoder().init(jax.random.key(0), tokens[0, :, :-1], gains[0])
    return params, optimizer.init(params)


def loss_fn(params, batch):
    logits = Decoder().apply(params, batch["tokens"][:, :-1], batch["gain"])
    targets = jax.nn.one_hot(batch["tokens"][:, 1:], VOCABULARY)
    return optax.softmax_cross_entropy(logits, targets).mean()


@partial(jax.jit, donate_argnums=0)
def train_step(state, batch):
    params, moments = state
    loss, grads = jax.value_and_grad(loss_fn)(params, batch)
    updates, moments = optimizer.update(grads, moments, params)
    return (optax.apply_updates(params, updates), moments), loss


if __name__ == "__main__":
    state, step = init_state(), train_step
    if sys.argv[1:] == ["checkify"]:
        from jax.experimental import checkify

        checks = checkify.float_checks | checkify.index_checks
        checked = jax.jit(checkify.checkify(train_step, checks), donate_argnums=0)

        def step(state, batch):
            error, results = checked(state, batch)
            error.get()
            return results

    for batch in dataset:
        state, loss = step(state, batch)
    print(float(loss))
