"""An index that JAX clamps is found in a plain run, unless the step masks it."""

import pytest
from checks.run.run_kit import PYTHON, line_of, place, script

pytest.importorskip("jax")
pytest.importorskip("grain")

HEAD = """\
import functools, grain, jax, jax.numpy as jnp, numpy as np

def plain(table, ids):
    return (table[ids] ** 2).mean()

def masked(table, ids):
    return jnp.where(((ids >= 0) & (ids < 63))[..., None], table[ids] ** 2, 0).mean()

def labelled(table, ids):
    return -(jax.nn.one_hot(ids, 63) * jax.nn.log_softmax(table[:, 0])).mean()

def train(loss_of, bad, batches=lambda batches: batches, donated=0):
    @functools.partial(jax.jit, donate_argnums=donated)
    def step(table, batch):
        loss, slope = jax.value_and_grad(loss_of)(table, batch["ids"])
        return table - slope, loss

    ids = np.arange(800, dtype="int32").reshape(160, 5) % 63
    ids[94, 2] = ids[130, 0] = bad
    table = jnp.arange(126.0).reshape(63, 2) / 100
    for batch in batches(grain.MapDataset.source([{"ids": row} for row in ids]).batch(4)):
        table, loss = step(table, batch)
    print(table.sum())
"""


def run(errdiag, body, *flags, exit):
    return errdiag.report("run", *flags, "--", PYTHON, script(errdiag, body, HEAD), exit=exit)


@pytest.mark.parametrize(
    ("body", "line", "words"),
    [
        ("train(plain, 63)", "(table[ids] ** 2).mean", "index 63 is out of range for axis 0 of"),
        ("train(labelled, 63)", "one_hot", "label 63 is out of range for one_hot with 63 classes"),
        (
            "cut = lambda n, b: {'ids': jnp.asarray(b['ids'][:, : 5 - (n >= 23)])}\n"
            "train(plain, 70, lambda all: (cut(*each) for each in enumerate(all)), (0, 1))",
            "(table[ids] ** 2).mean",
            "index 70 is out of range",
        ),
    ],
)
def test_the_step_the_line_the_field_and_the_sample(errdiag, body, line, words):
    report = run(errdiag, body, exit=1)
    [found] = report["findings"]
    assert (found["rule"], found["count"], found["field"]) == ("out-of-bounds", 2, "batch.ids")
    assert (found["indices"], found["sample_indices"]) == ([23], [94])
    assert place(found) == ("train.py", line_of(errdiag, line))
    assert words in found["message"]
    assert (report["checked"], report["not_checked"]) == (40, [])


def test_a_masked_index_is_no_fault(errdiag):
    report = run(errdiag, "train(masked, 63)", exit=0)
    assert report["findings"] == []
    assert "were in each step that was tested" in report["not_checked"][0]


def test_only_a_trial_waits_to_test_a_negative_index(errdiag):
    assert "--steps" in run(errdiag, "train(plain, -100)", exit=0)["not_checked"][0]
    [found] = run(errdiag, "train(plain, -100)", "--steps", "30", exit=1)["findings"]
    assert (found["indices"], found["sample_indices"]) == ([23], [94])
