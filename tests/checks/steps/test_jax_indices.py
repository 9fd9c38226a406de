"""Indices out of range, which JAX clamps or fills without a word."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checks.steps.jax_training import as_written, donating, training
from checks.steps.stepping import batches, scan

from errdiag._checks.steps.investigator import MOST_CLEARINGS


def plain_indexing(w, b):
    return w[b["ids"]].sum()  # born


def one_index(w, b):
    return w[b["ids"][1]] ** 2  # born


def in_a_function_named_as_jax_names_its_own(w, b):
    def get(at):
        return w[at]  # born

    return get(b["ids"][1]) ** 2


def under_vmap(w, b):
    return jax.vmap(lambda at: w[at])(b["ids"]).sum()  # born


def two_axes(w, b):
    return -jax.nn.log_softmax(b["x"] * w)[jnp.arange(4), b["ids"]].mean()  # born


def in_a_scan(w, b):
    def cell(total, at):
        return total * w[at], None  # born

    return jax.lax.scan(jax.checkpoint(cell), 1.0, b["ids"])[0]


def in_a_while_loop(w, b):
    def body(carry):
        return carry[0] + 1, carry[1] + b["x"][0][b["ids"][carry[0]]]  # born

    return jax.lax.while_loop(lambda carry: carry[0] < 4, body, (0, 0.0))[1] * w.sum()


def in_a_cond(w, b):
    def lookup(ids):
        return w[ids].sum()  # born

    return jax.lax.cond(b["y"].sum() > 0, lookup, lambda ids: w[ids + 9].sum(), b["ids"])


def a_window_that_does_not_fit(w, b):
    return jax.lax.dynamic_slice(jnp.tile(w, 2)[:4], [b["ids"][1]], [2]).prod()  # born


def a_write_that_does_not_fit(w, b):
    written = jax.lax.dynamic_update_slice(jnp.zeros(3), w[:1], [b["ids"][1]])  # born
    return written @ b["x"][0]


def filled_with_nan(w, b):
    return jnp.take(w, b["ids"]).sum()  # born


def a_label_past_the_classes(w, b):
    return optax.softmax_cross_entropy_with_integer_labels(b["x"] * w, b["ids"]).mean()  # born


def filled_with_an_integer(w, b):
    classes = jnp.take(jnp.arange(3), b["ids"])  # born
    return (jax.nn.one_hot(classes, 3) @ w).sum()


def before_a_normalisation(w, b):
    rows = (b["x"][:3] * w)[b["ids"]]  # born
    return (jax.nn.standardize(rows) * b["x"]).sum()


@pytest.mark.parametrize(
    "loss",
    [
        plain_indexing,
        one_index,
        in_a_function_named_as_jax_names_its_own,
        under_vmap,
        two_axes,
        in_a_scan,
        in_a_while_loop,
        in_a_cond,
        a_window_that_does_not_fit,
        a_write_that_does_not_fit,
        filled_with_nan,
        a_label_past_the_classes,
        filled_with_an_integer,
        before_a_normalisation,
    ],
)
def test_an_index_past_the_end(loss):
    scanned = scan(*training(loss), batches(ids=3))
    assert "index 3 is out of range" in scanned.assert_born("forward", "out-of-bounds").message
    assert scanned.caveats == []


@pytest.mark.parametrize("wrap", [as_written, donating])
def test_without_jit_and_with_donation(wrap):
    data = jax.device_put(batches(ids=-100))
    scanned = scan(*training(plain_indexing, wrap=wrap), data)
    assert scanned.assert_born("forward", "out-of-bounds").message == (
        "index -100 is out of range for axis 0 of float32[3] (1 of 4 indices); JAX silently "
        "clamped it, and that changed the step's results"
    )


def test_a_step_that_was_warmed_up_while_its_file_loaded():
    step, init = training(plain_indexing)
    scan(step, init, [])
    step(init(), batches()[0])
    scan(step, init, batches(ids=3)).assert_born("forward", "out-of-bounds")


def selected_away(w, b):
    return jnp.where(b["ids"] < 3, w[b["ids"]], 0).sum()


def multiplied_away(w, b):
    return ((w[b["ids"]] - b["y"]) * (b["ids"] < 3)).sum()


def clipped_on_purpose(w, b):
    ids = b["ids"]
    return w.at[ids].get(mode="clip").sum() + w.at[ids[1]].get(mode="clip")


def filled_on_purpose(w, b):
    return jnp.take(w, b["ids"], fill_value=0).sum()


def dropped_on_purpose(w, b):
    return jax.ops.segment_sum(b["x"] @ w, b["ids"], num_segments=3).sum()


def one_write_dropped(w, b):
    return w.at[b["ids"][1]].set(0.0, mode="drop").sum()


def padding_that_attention_ignores(w, b):
    rows = (b["x"][:3] * w)[b["ids"]]
    real = b["ids"] < 3
    mixed = jax.nn.softmax(jnp.where(real, rows @ rows.T, -1e9)) @ rows
    return (jnp.log(mixed**2).sum(-1) * real).sum()


def counted_from_the_end(w, b):
    return w[-jnp.minimum(b["ids"], 2) - 1].sum()


def inside_jax_numpy(w, b):
    found = jnp.searchsorted(jnp.arange(3.0), b["ids"]) + jnp.median(b["y"])
    bent = jnp.interp(b["ids"] * 2.0, jnp.arange(3.0), w)
    return (found + bent + jnp.roll(b["y"], b["ids"][1]) + jnp.sort(b["x"] @ w)).sum()


@pytest.mark.parametrize(
    "loss",
    [
        selected_away,
        multiplied_away,
        clipped_on_purpose,
        filled_on_purpose,
        dropped_on_purpose,
        one_write_dropped,
        padding_that_attention_ignores,
        counted_from_the_end,
        inside_jax_numpy,
    ],
)
def test_an_index_that_does_no_harm(loss):
    step, init = training(loss)
    scanned = scan(step, init, batches(ids=3))
    scanned.assert_healthy()
    state = init()
    for batch in batches(ids=3):
        state, last = step(state, batch)
    assert scanned.losses[-1] == float(last)


def test_ignored_labels_are_cleared_a_few_times_and_a_new_value_is_tested_again():
    def loss(w, b):
        return jnp.where(b["ids"] != -100, w[b["ids"]], 0).sum()  # born

    data = batches(MOST_CLEARINGS + 3)
    for batch in data:
        batch["ids"][0] = -100
    data[-1]["ids"][2] = 7
    scanned = scan(*training(loss), data)
    scanned.assert_born("forward", "out-of-bounds", at=len(data) - 1)
    assert len(scanned.watchdog.investigations) <= MOST_CLEARINGS + 1
    assert "masked in every step" in scanned.caveats[0]


@pytest.mark.parametrize(("index", "severity"), [(3, "error"), (-100, "warning")])
def test_without_a_replay_the_index_is_still_reported(index, severity):
    scanned = scan(*training(plain_indexing), batches(ids=index), replay_timeout=0)
    assert scanned.assert_born("forward", "out-of-bounds").severity == severity


def test_indices_that_a_large_model_computes_are_named_as_not_checked():
    def loss(w, b):
        scores = b["x"] @ np.ones((3, 10_000), np.float32)
        return w[scores.argmax(-1)].sum()

    [caveat] = scan(*training(loss), batches()).caveats
    assert caveat.endswith(f"test_jax_indices.py:{loss.__code__.co_firstlineno + 2}.")
