"""A JAX training script for the benchmark of `run`. It prints a digest of its last weights."""

import hashlib
import sys
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(500, 96)(tokens)
        for _ in range(3):
            x += nn.SelfAttention(4)(nn.LayerNorm()(x))
            x += nn.Dense(96)(nn.relu(nn.Dense(384)(nn.LayerNorm()(x))))
        return nn.Dense(500)(x)


@partial(jax.jit, donate_argnums=0)
def train_step(state, tokens):
    def loss_of(params):
        logits = state.apply_fn(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


batches = np.random.default_rng(0).integers(500, size=(int(sys.argv[1]), 8, 33), dtype=np.int32)
model = Transformer()
params = jax.jit(model.init)(jax.random.key(0), batches[0, :, :-1])
state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-3))
for batch in batches:
    state, loss = train_step(state, batch)
print(
    hashlib.sha256(b"".join(map(bytes, jax.device_get(jax.tree.leaves(state.params))))).hexdigest()
)
