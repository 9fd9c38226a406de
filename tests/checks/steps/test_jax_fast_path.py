"""A function whose indices are watched keeps JAX's fast path, and no call of it goes unseen."""

import pytest

HEAD = """
import functools, sys
import jax, jax.numpy as jnp, numpy as np

pjit = sys.modules["jax._src.pjit"]
infer, slow_calls = pjit._get_fastpath_data, []
pjit._get_fastpath_data = lambda *a, **k: slow_calls.append(1) or infer(*a, **k)

def init_state():
    return jnp.arange(1.0, 5.0)

def update(w, ids, double=False):
    loss, slope = jax.value_and_grad(lambda w: (w[ids * 2 if double else ids] ** 2).sum())(w)
    return w - 0.01 * slope, loss

jitted = jax.jit(update, static_argnames="double")
dataset = [np.array([0, 1], np.int32) for _ in range(12)]
"""


def test_later_steps_are_not_dispatched_in_python(errdiag):
    step = """
def train_step(w, ids):
    before = len(slow_calls)
    result = jitted(w, ids)
    open("slow.txt", "a").write(str(min(len(slow_calls) - before, 1)))
    return result
"""
    errdiag.write("train.py", HEAD + step)
    assert errdiag.report("scan", "train.py", exit=0)["not_checked"] == []
    assert (errdiag.folder / "slow.txt").read_text()[3:] == "0" * 9


@pytest.mark.parametrize(
    ("bad", "call"),
    [
        ("np.array([0, 9], np.int32)", "jitted(w, ids)"),
        ("np.array([0, 9], np.int64)", "jitted(w, ids)"),  # which is all the same to C++
        ("jnp.array([0, 9])", "jitted(w, ids)"),
        ("np.array([0, 1, 9], np.int32)", "jitted(w, ids)"),
        ("np.array([0, 9], np.int32)", "jitted(ids=ids, w=w)"),
        ("np.array([0, 9], np.int32)", "jax.jit(update)(w, ids)"),
        ("np.array([0, 3], np.int32)", "jitted(w, ids, double=bool(ids[1] == 3))"),
    ],
)
def test_a_bad_index_in_a_late_step(errdiag, bad, call):
    step = f"dataset[7] = dataset[10] = {bad}\ndef train_step(w, ids):\n    return {call}\n"
    errdiag.write("train.py", HEAD + step)
    findings = errdiag.report("scan", "train.py", exit=1)["findings"]
    assert [f["indices"] for f in findings if f["rule"] == "out-of-bounds"] == [[7, 10]]
