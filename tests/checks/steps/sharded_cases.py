"""Steps on a mesh of four devices. The count is fixed when JAX starts, so test_jax_meshes.py runs
this file's tests in a process of their own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks.steps.jax_training import as_written, training
from checks.steps.stepping import batches, scan
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from errdiag._checks.steps.jax_indices.disturb import Disturber
from errdiag._nan.for_jax.interpreter import Interpreter

jax.config.update("jax_num_cpu_devices", 4)
GRID = Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
BOTH = ("b", "a")
use_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh


@pytest.mark.parametrize(
    "collective",
    [
        lambda x: jax.lax.psum(x, "a") + jax.lax.pmax(x, BOTH) * jax.lax.pmin(x, "b"),
        lambda x: jax.lax.psum(x, BOTH, axis_index_groups=[[0, 3], [1, 2]]),
        lambda x: jax.lax.all_gather(x, BOTH, axis=1, tiled=True),
        lambda x: jax.lax.all_gather(x, "b")[0],
        lambda x: jax.lax.psum_scatter(x, "a", scatter_dimension=1, tiled=True),
        lambda x: jax.lax.psum_scatter(x, "a"),
        lambda x: jax.lax.ppermute(x, "b", [(0, 1)]),
        lambda x: jax.lax.all_to_all(x, "a", 1, 0, tiled=True),
        lambda x: jax.lax.all_to_all(x, "b", 0, 1),
        jax.vmap(lambda x: x + jax.lax.psum(x, ("v", "a")) * jax.lax.pmin(x, "v"), axis_name="v"),
        lambda x: jax.lax.cond(jax.lax.axis_index(BOTH) == 1, jnp.negative, jnp.abs, x),
    ],
)
def test_collectives_by_hand_agree_with_the_real_ones(collective):
    mapped = jax.shard_map(
        collective, mesh=GRID, in_specs=P(BOTH), out_specs=P(("a", "b")), check_vma=False
    )
    x = np.arange(32, dtype=np.float32).reshape(8, 4)
    with Interpreter(Disturber(), lambda: None).active():
        by_hand = jax.jit(mapped)(x)
    np.testing.assert_array_equal(by_hand, jax.jit(mapped)(x))


def over_the_grid(local):
    def mean(w, b):
        return jax.lax.pmean(local(w, b), BOTH)

    return jax.shard_map(mean, mesh=GRID, in_specs=(P(), P(BOTH)), out_specs=P())


def root(w, b):
    return jnp.sqrt(b["x"] @ w * b["y"]).sum()  # born


def lookup(w, b):
    return w[b["ids"]].sum()  # born


@pytest.mark.parametrize("wrap", [jax.jit, as_written])
def test_a_gradient_inside_shard_map(wrap):
    scan(*training(over_the_grid(root), wrap=wrap), batches(y=0)).assert_born("backward")


def test_an_index_inside_shard_map():
    scanned = scan(*training(over_the_grid(lookup)), batches(ids=3))
    assert scanned.caveats == []
    scanned.assert_born("forward", "out-of-bounds")


def test_pmap():
    def update(w, b):
        loss, grads = jax.value_and_grad(root)(w, b)
        return w - 0.01 * jax.lax.pmean(grads, "i"), loss

    step = jax.pmap(update, "i", donate_argnums=0)
    scan(step, lambda: jnp.full((4, 3), 0.2), batches(y=0)).assert_born("backward")


def test_an_index_inside_pmap_with_an_operand_that_is_not_mapped():
    mean = jax.pmap(lambda w, b: jax.lax.pmean(lookup(w, b), "i"), "i", in_axes=(None, 0))
    scanned = scan(lambda w, b: (w, mean(w, b).mean()), lambda: jnp.arange(3.0), batches(ids=3))
    assert scanned.caveats == []
    scanned.assert_born("forward", "out-of-bounds")


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_state_comes_back_sharded(kind):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(kind,))
    rows = NamedSharding(mesh, P("data"))
    shardings = []

    @functools.partial(jax.jit, donate_argnums=0)
    def update(w, y):
        loss, grads = jax.value_and_grad(lambda w: jnp.sqrt(w * y).sum())(w)  # born
        return w - 0.01 * grads, loss

    def step(w, batch):
        shardings.append(w.sharding)
        with use_mesh(mesh):
            w, loss = update(w, jax.device_put(batch["y"], rows))
            return w * 1, loss

    scan(step, lambda: jax.device_put(jnp.ones(4), rows), batches(5, y=0)).assert_born("backward")
    assert set(shardings) == {rows}
