"""A NaN that is born in the backward pass: `errdiag scan examples/train_step.py`.

The model learns to place an anchor nearer to its positive than to its negative. In one batch an
anchor and its positive are the same point. Their distance is 0, and the loss is fine, but a norm
has no slope at 0, so the update fills the weights with NaN. A plain loop shows that one step
later, in the loss of a healthy batch.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(0)
anchors, noise, negatives = rng.normal(size=(3, 40, 64, 8)).astype(np.float32)
positives = anchors + noise * np.array([0.1] * 4 + [3.0] * 4, np.float32)
positives[23, 5] = anchors[23, 5]  # a duplicate in the data

dataset = [
    {"anchor": anchor, "positive": positive, "negative": negative}
    for anchor, positive, negative in zip(anchors, positives, negatives, strict=True)
]
optimizer = optax.adam(0.03)


def init_state():
    params = {"projection": 0.3 * jax.random.normal(jax.random.key(0), (8, 4))}
    return {"params": params, "optimizer": optimizer.init(params)}


def triplet_loss(params, batch):
    anchor = batch["anchor"] @ params["projection"]
    positive = batch["positive"] @ params["projection"]
    negative = batch["negative"] @ params["projection"]
    far = jnp.linalg.norm(anchor - negative, axis=-1)
    near = jnp.linalg.norm(anchor - positive, axis=-1)
    return jax.nn.softplus(near - far).mean()


@jax.jit
def train_step(state, batch):
    loss, grads = jax.value_and_grad(triplet_loss)(state["params"], batch)
    updates, moments = optimizer.update(grads, state["optimizer"])
    return {"params": optax.apply_updates(state["params"], updates), "optimizer": moments}, loss
