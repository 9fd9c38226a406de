"""Steps that are compiled again and again, or into more than memory holds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks.steps.stepping import scan

from errdiag._diagnose.grouping import to_finding


def test_running_out_of_memory_in_jax_names_the_step():
    @jax.jit
    def step(batch):
        return jnp.sort(jnp.arange(2**30)[:, None] * jnp.ones((1, 2**18)) * batch, axis=0)[5, 5]

    finding = to_finding(scan(step, None, [1.0]).only_failure(0))
    assert finding.category == "out_of_memory"
    assert finding.locations[0].function == "step"


def ragged(count):
    return [{"tokens": np.ones(length + 1, np.float32)} for length in range(count)]


def recompilation(step, data):
    failures = scan(step, None, data).failures
    assert list(failures) == list(range(3, len(data)))
    assert {failure.rule for [failure] in failures.values()} == {"recompile"}
    return failures[3][0]


def test_a_shape_that_changes_is_named():
    @jax.jit
    def step(batch):
        return batch["tokens"].sum()

    failure = recompilation(step, ragged(5))
    assert failure.message == (
        "step was compiled more than 3 times: batch['tokens'] went from float32[3] to float32[4]"
    )
    assert failure.locations[0].function == "step"


def test_a_static_argument_that_changes_is_named():
    @functools.partial(jax.jit, static_argnames="rate")
    def scaled(x, rate):
        return x * rate

    failure = recompilation(lambda batch: scaled(1.0, batch), [1, 2, 3, 4])
    assert "rate went from the static value 3 to the static value 4" in failure.message


@pytest.mark.parametrize(
    "step",
    [
        lambda batch: jax.jit(lambda x: x + batch)(1.0),
        lambda batch: jax.lax.scan(lambda total, _: (total + batch, None), 0.0, length=2)[0],
    ],
)
def test_a_function_that_is_made_anew_in_each_step(step):
    assert "made anew" in recompilation(step, [1.0, 2.0, 3.0, 4.0]).hint


def test_an_nnx_function_that_is_compiled_again():
    # Flax lags behind the newest JAX at times.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    @nnx.jit
    def forward(model, tokens):
        return model(tokens[:, None]).sum()

    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    failure = recompilation(lambda batch: forward(model, batch["tokens"]), ragged(4))
    assert "forward was" in failure.message and "float32[3] to float32[4]" in failure.message


def test_three_buckets_and_a_helper_for_many_shapes_are_no_recompilation():
    total = jax.jit(lambda x: x.sum())

    def step(batch):
        return total(batch["tokens"]) + sum(total(np.ones((2, n))) for n in range(4))

    scan(step, None, ragged(3) * 3).assert_healthy()
